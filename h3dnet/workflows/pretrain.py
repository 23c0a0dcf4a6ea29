"""Train a head prior, Pixel2Mesh or the dense predictor, resuming from the output directory's checkpoint."""

import hashlib
import shutil
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

from h3dnet.datasets.collections import list_meshes
from h3dnet.errors import InputError
from h3dnet.prior.prior import get_builtin_prior_path
from h3dnet.runs.devices import choose_device, use_device
from h3dnet.runs.files import hash_file
from h3dnet.runs.logger import RunLogger
from h3dnet.runs.records import serialise_job
from h3dnet.runs.run import Run
from h3dnet.runs.settings import validate_positive, validate_weights
from h3dnet.synthetic.facekit import load_facekit
from h3dnet.training.context import PretrainJob, TrainingContext
from h3dnet.training.learning import train_prior
from h3dnet.training.loop import Checkpoint, init_distributed
from h3dnet.training.pixel2mesh import objective as pixel2mesh_objective
from h3dnet.training.pixel2mesh.learning import train_pixel2mesh
from h3dnet.training.predictor import objective as predictor_objective
from h3dnet.training.predictor.learning import train_predictor

PRIOR_FILE, CHECKPOINT_FILE = "prior.safetensors", "checkpoint.safetensors"
CACHE_DIRECTORY, EVENT_DIRECTORY = "samples", "tensorboard"
PATH_OPTIONS = ("facekit", "scans", "meshes")
TRAINERS = {
    "pixel2mesh": (train_pixel2mesh, pixel2mesh_objective.LOSS_NAMES),
    "predictor": (train_predictor, predictor_objective.LOSS_NAMES),
}
"""The training function and the loss names of each kind of network that is not a prior."""


def run_pretrain(job: PretrainJob) -> str:
    start_time, kind = time.perf_counter(), job.network["kind"]
    train_model, loss_names = TRAINERS.get(kind, (train_prior, ()))
    options = {"pixel2mesh": ["facekit", "meshes"], "predictor": ["facekit"]}.get(kind, ["facekit", "scans"])
    if [option for option in PATH_OPTIONS if getattr(job, option)] not in [[option] for option in options]:
        raise InputError(f"Set exactly one training data source for this model: {'=DIR or '.join(options)}=DIR.")
    directory = job.scans or job.meshes
    sizes = {f"network.{name}": value for name, value in job.network.items() if type(value) in (int, float)}
    validate_positive({"steps": job.steps, "data": job.data, "train": job.train, **sizes})
    validate_weights(job.weights, loss_names, "weights")
    init = get_builtin_prior_path(job.builtin_prior) if job.init == "shipped" else Path(job.init) if job.init else None
    facekit = load_facekit(job.facekit) if job.facekit else None
    files = list_meshes(directory) if directory else []
    shapes = np.r_[facekit.identities, facekit.expressions] if facekit else None
    content = shapes.tobytes() if shapes is not None else "".join(map(_get_file_signature, files)).encode()
    inputs = {"heads": hashlib.sha256(content).hexdigest()} | ({"init": hash_file(init)} if init else {})
    run = Run(job.out, "pretrain", serialise_job(job), inputs, [PRIOR_FILE, CHECKPOINT_FILE, f"{EVENT_DIRECTORY}/"])
    # Runs may share a cache, so every sample set has a separate subdirectory.
    sample_kind = kind if kind in TRAINERS else inputs.get("init") if files else None
    cache_key = repr([inputs["heads"], sample_kind, job.data, job.seed])
    cache = (job.cache or job.out / CACHE_DIRECTORY) / hashlib.sha256(cache_key.encode()).hexdigest()[:16]

    with init_distributed(choose_device(job.device)) as process, use_device(process.device):
        is_main = process.rank == 0
        with run.acquire_lock(job.overwrite, [*files, *filter(None, [init])]) if is_main else nullcontext():
            run.restore_checkpoint(CHECKPOINT_FILE)
            if process.broadcast_flag(run.is_finished):
                return f"Already trained: {job.out / PRIOR_FILE}" if is_main else ""
            with run.stage_outputs() if is_main else nullcontext(job.out) as staged:
                # Event files go directly to job.out for live monitoring, and are added to the outputs at the end.
                with RunLogger(job.out / EVENT_DIRECTORY if is_main else None, is_main, f".{run.key}") as logger:
                    checkpoint = Checkpoint(run.checkpoint, partial(run.publish_checkpoint, CHECKPOINT_FILE))
                    context = TrainingContext(job, init, facekit, files, cache, checkpoint, process, logger)
                    if not (outcome := train_model(context)):
                        return ""
                    hparams = serialise_job(job) | dict.fromkeys(PATH_OPTIONS)
                    logger.log_hparams(hparams, {"final": outcome.metadata["held_out"]})
                outcome.save_model(staged / PRIOR_FILE)
                shutil.copyfile(run.checkpoint, staged / CHECKPOINT_FILE)
                seconds = {"total": round(time.perf_counter() - start_time)}
                event_files = list(job.out.glob(f"{EVENT_DIRECTORY}/*.{run.key}"))
                run.commit_outputs(staged, event_files, **outcome.metadata, warnings=logger.warnings, seconds=seconds)
    return f"{outcome.summary}: {job.out / PRIOR_FILE}"


def _get_file_signature(path: Path) -> str:
    """Return name, size and mtime instead of a content hash: hashing 10,000 scans would take an hour."""
    return f"{path.name} {path.stat().st_size} {path.stat().st_mtime_ns}\n" if path.exists() else path.name
