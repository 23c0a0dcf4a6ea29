"""Training of the dense predictor's decoder."""

from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from h3dnet.predictors.backbone import load_backbone
from h3dnet.predictors.decoder import DecoderSize, DenseDecoder
from h3dnet.runs.devices import CPU
from h3dnet.runs.settings import parse_config
from h3dnet.runs.threads import get_worker_count, parallel_map, use_thread_pool
from h3dnet.synthetic.bodies import sample_bodies
from h3dnet.synthetic.portraits.faces import FaceModel
from h3dnet.synthetic.portraits.sampler import sample_portraits
from h3dnet.training.context import TrainingContext, TrainingResult
from h3dnet.training.loop import Trainer
from h3dnet.training.predictor.examples import Example, load_batch, sample_batch
from h3dnet.training.predictor.objective import Objective, build_optimisers, compute_validation_errors

MAX_BODIES = 128


def train_predictor(context: TrainingContext) -> TrainingResult | None:
    """Return the result on rank 0, and None on other ranks."""
    job, process, logger = context.job, context.process, context.logger
    torch.manual_seed(job.seed)
    if context.init:
        network = DenseDecoder.from_file(context.init).requires_grad_()
    else:
        size = {name: value for name, value in job.network.items() if name != "kind"}
        network = DenseDecoder(parse_config(DecoderSize, size))
    paths, validation_count = _cache_examples(context), job.data.held_out * job.data.samples
    validation_set = [load_batch(batch) for batch in batched(paths[:validation_count], job.train.heads, strict=False)]

    def log_validation(step: int) -> None:
        logger.log_scalars("held_out", compute_validation_errors(network, validation_set), step)

    objective = Objective(network, job.weights).to(process.device).to(memory_format=torch.channels_last)
    sampler = partial(sample_batch, paths[validation_count:], job.train.heads)
    trainer = Trainer(
        objective, build_optimisers(network, job.train.rate), sampler, context.checkpoint, process, logger
    )
    trainer.run_steps(job.steps, job.seed, job.train.checkpoint_every, log_validation)
    if process.rank:
        return None
    errors, image_count = compute_validation_errors(network, validation_set), len(paths) - validation_count
    metadata = {"subjects": job.data.people, "images": image_count, "steps": job.steps, "held_out": errors}
    summary = f"Trained on {image_count} images; held-out correspondence error {errors['canonical_mm']:.1f} mm"
    return TrainingResult(metadata, summary, partial(network.to_file, metadata=metadata))


def _cache_examples(context: TrainingContext) -> list[Path]:
    """Render the examples that are missing from the cache, and return all paths, the held-out subjects' first."""
    job, device = context.job, context.process.device
    subjects = range(job.data.held_out + job.data.people)
    paths = [
        [context.cache / f"{subject}_{image}.safetensors" for image in range(job.data.samples)] for subject in subjects
    ]
    if missing := [subject for subject in context.process.get_shard(subjects) if not paths[subject][-1].exists()]:
        assert job.facekit
        bodies = sample_bodies(min(len(subjects), MAX_BODIES), np.random.default_rng(job.seed))
        model, backbone = FaceModel(job.facekit, bodies), load_backbone(device)

        def render_subject(subject: int) -> None:
            portraits = sample_portraits(model, job.data.samples, np.random.default_rng([job.seed, subject]))
            for path, portrait in zip(paths[subject], portraits, strict=True):
                Example.from_portrait(portrait, backbone, device).to_file(path)

        with use_thread_pool(CPU):
            batches = list(batched(missing, 8 * get_worker_count(), strict=False))
            for batch in context.logger.track_progress(batches, "Rendering examples"):
                parallel_map(render_subject, batch)
    context.process.wait_for_all()
    return [path for subject_paths in paths for path in subject_paths]
