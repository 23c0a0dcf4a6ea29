"""Training of Pixel2Mesh on renders of synthetic subjects or of a directory of meshes."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from h3dnet.datasets.collections import MIN_MESH_COUNT
from h3dnet.errors import InputError
from h3dnet.fields.marching_cubes import extract_mesh
from h3dnet.geometry.head_frame import BOUNDS, clip_below_shoulders
from h3dnet.geometry.surface import Surface
from h3dnet.io.meshes import read_mesh
from h3dnet.methods.pixel2mesh.method import Pixel2MeshModel
from h3dnet.methods.pixel2mesh.network import Pixel2Mesh, Pixel2MeshSize
from h3dnet.methods.pixel2mesh.shapes import build_initial_mesh
from h3dnet.prior.prior import load_prior
from h3dnet.runs.batches import BatchFailures
from h3dnet.runs.settings import parse_config
from h3dnet.synthetic.population import Population, make_population
from h3dnet.training.context import TrainingContext, TrainingResult
from h3dnet.training.loop import Trainer
from h3dnet.training.pixel2mesh.examples import CELL_MM, Example, build_head_example, build_object_example
from h3dnet.training.pixel2mesh.objective import Objective, build_optimisers, sample_batch
from h3dnet.training.pixel2mesh.validation import compute_validation_errors, render_predictions
from h3dnet.training.store import split_validation


def train_pixel2mesh(context: TrainingContext) -> TrainingResult | None:
    """Return the result on rank 0, and None on other ranks."""
    job, process, logger, decoder = context.job, context.process, context.logger, load_prior().network
    mean_head = extract_mesh(clip_below_shoulders(decoder.make_sdf(torch.zeros(decoder.size.code))), BOUNDS, CELL_MM)
    config = parse_config(Pixel2MeshSize, {name: value for name, value in job.network.items() if name != "kind"})
    torch.manual_seed(job.seed)
    if context.init:
        network = Pixel2MeshModel.from_file(context.init).network.requires_grad_()
    else:
        network = Pixel2Mesh(config, *build_initial_mesh(config.initial, config.vertices, mean_head))
    validation_paths, train_paths = split_validation(_cache_examples(context), job.data.held_out, job.seed)
    validation_set = [Example.from_file(path) for path in validation_paths]

    def log_validation(step: int) -> None:
        logger.log_scalars("held_out", compute_validation_errors(network, validation_set, None), step)
        logger.log_image("samples", lambda: render_predictions(network, validation_set), step)

    objective = Objective(network, job.weights).to(process.device)
    optimisers = build_optimisers(network, job.train.rate)
    sampler = partial(sample_batch, train_paths, job.train.points)
    trainer = Trainer(objective, optimisers, sampler, context.checkpoint, process, logger)
    trainer.run_steps(job.steps, job.seed, job.train.checkpoint_every, log_validation)
    if process.rank:
        return None
    baseline = Surface(mean_head.vertices, mean_head.faces) if context.facekit else None
    errors = compute_validation_errors(network, validation_set, baseline)
    metadata = {"subjects": len(train_paths), "steps": job.steps, "held_out": errors}
    summary = f"Trained on {len(train_paths)} subjects; held-out F-score {errors['f_score_tau']:.1f}"
    return TrainingResult(metadata, summary, Pixel2MeshModel(network, bool(context.facekit), metadata).to_file)


def _cache_examples(context: TrainingContext) -> list[Path]:
    """Render the examples that are missing from the cache, and return the paths of all valid examples."""
    config, seed, mesh_paths = context.job.data, context.job.seed, context.files
    indices = range(len(mesh_paths) or config.people + config.held_out)
    paths = [context.cache / f"{index}.safetensors" for index in indices]
    population: Population | None = None
    for index in context.logger.track_progress(context.process.get_shard(indices), "Rendering examples"):
        if paths[index].exists():
            continue
        rng = np.random.default_rng([seed, index, 2])
        if context.facekit:
            population = population or make_population(context.facekit, config.people, seed)
            build_head_example(population, index, config.samples, rng).to_file(paths[index])
        else:
            with BatchFailures().catch_errors(mesh_paths[index].name):
                mesh = read_mesh(mesh_paths[index], textured=True)
                build_object_example(mesh, config.samples, rng).to_file(paths[index])
    context.process.wait_for_all()
    skipped = [mesh_path for mesh_path, path in zip(mesh_paths, paths, strict=False) if not path.exists()]
    if skipped and len(mesh_paths) - len(skipped) < MIN_MESH_COUNT:
        raise InputError(f"Too few valid meshes: {len(skipped)} of {len(mesh_paths)} failed, including {skipped[0]}.")
    context.logger.log_warnings(*(f"{path} is invalid and was skipped." for path in skipped))
    return [path for path in paths if path.exists()]
