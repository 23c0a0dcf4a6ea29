"""Training of a head prior on synthetic subjects or a directory of scans."""

from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from h3dnet.errors import InputError
from h3dnet.fields.head import HeadNetwork
from h3dnet.fields.mlp import SdfMlp
from h3dnet.fields.sdf import Decoder
from h3dnet.geometry.arrays import ImageArray
from h3dnet.geometry.head_frame import BOUNDS, clip_below_shoulders
from h3dnet.prior.hairstyles import Hairstyles
from h3dnet.prior.prior import Prior, build_network, load_prior
from h3dnet.rendering.images import build_orbit_cameras, draw_field, tile_images
from h3dnet.training.context import TrainingContext, TrainingResult
from h3dnet.training.loop import Trainer
from h3dnet.training.recipes import RECIPES, AutoDecoder, ExpandedMlpRecipe, Recipe
from h3dnet.training.scans import ScanDataset
from h3dnet.training.store import sample_batch
from h3dnet.training.synthetic_dataset import SyntheticDataset, compute_group_sizes
from h3dnet.training.validation import compute_validation_errors, fit_latent

FINE_TUNING_LR_SCALE, SAMPLE_PIXELS = 0.15, 112
HeadDataset = SyntheticDataset | ScanDataset  # Each constructor populates the disk cache, sharded across processes.


def train_prior(context: TrainingContext) -> TrainingResult | None:
    """Return the result on rank 0, and None on other ranks."""
    job, init_path, facekit, *_, process, logger = context
    torch.manual_seed(job.seed)
    pretrained = load_prior(init_path) if init_path else None
    has_groups = facekit and job.network["kind"] == HeadNetwork.kind  # Scans have no hair or expression labels.
    config = job.network | (compute_group_sizes(job.network["code"]) if has_groups else {})
    recipe = _build_recipe(config, pretrained.network if pretrained else None)
    dataset = SyntheticDataset(facekit, context) if facekit else ScanDataset(context)
    logger.log_warnings(*(f"Skipped {name}: {reason}" for name, reason in dataset.skipped.items()))
    errors, latents = train_decoder(recipe, dataset, context)
    if process.rank:
        return None
    metadata = {"heads": len(dataset.paths), "skipped": len(dataset.skipped), "steps": job.steps, "held_out": errors}
    hairstyles = pretrained.hairstyles if pretrained else None
    if isinstance(dataset, SyntheticDataset) and has_groups and recipe.network.size.cover:
        hairstyles = Hairstyles(latents[:, recipe.network.size.cover_code], dataset.get_hairstyle_indices())
    prior = Prior(recipe.network, *dataset.compute_landmarks(), metadata | {"train": asdict(job.train)}, hairstyles)
    summary = (
        f"Trained on {len(dataset.paths)} heads ({len(dataset.skipped)} skipped); held-out face error "
        f"{errors['fitted_face_mm']:.2f} mm (mean head: {errors['mean_head_face_mm']:.2f} mm)"
    )
    return TrainingResult(metadata, summary, prior.save)


def _build_recipe(config: dict[str, Any], pretrained: Decoder | None) -> Recipe:
    if config["kind"] != "grown":
        network = pretrained or build_network(config)
        return RECIPES[network.kind](network, pretrained)
    if not isinstance(pretrained, SdfMlp):
        raise InputError("network.kind=grown requires init= to be a prior trained with model=h3dnet.")
    size, old_size = build_network(config | {"kind": "plain"}).size, pretrained.size
    has_same_inputs = (size.code, size.frequencies) == (old_size.code, old_size.frequencies)
    if not (has_same_inputs and size.width >= old_size.width and size.depth >= old_size.depth > 1):
        raise InputError("kind=grown needs the code and frequencies of init= and at least its width and depth.")
    return ExpandedMlpRecipe(pretrained.expand_network(size), pretrained)


def train_decoder(recipe: Recipe, dataset: HeadDataset, context: TrainingContext) -> tuple[dict[str, float], Tensor]:
    """Train `recipe.network` in place. Return the validation errors (empty except on rank 0) and per-head latents."""
    job, process, logger, pretrained = context.job, context.process, context.logger, recipe.pretrained
    network = recipe.network.requires_grad_().to(process.device)
    needs_init = process.rank == 0 and not context.checkpoint.path.exists()  # DDP broadcasts the weights of rank 0.
    canonical_sdf = dataset.compute_canonical_sdf if needs_init and not pretrained else None
    recipe.initialise_network(canonical_sdf, dataset.learns_canonical)
    latents = torch.zeros(len(dataset.paths), network.size.code)
    if needs_init and pretrained:
        indices = logger.track_progress(range(len(dataset.paths)), "Fitting latents")
        point_sets = map(dataset.load_surface_points, indices)
        latents = torch.stack([fit_latent(pretrained.to(process.device), points) for points in point_sets])
    elif needs_init:
        latents = dataset.compute_initial_latents(network.size.code)
    decoder = AutoDecoder(network, latents, partial(dataset.compute_losses, recipe)).to(process.device)
    validation_points = dataset.load_validation_points() if process.rank == 0 else []

    def log_validation(step: int) -> None:
        logger.log_scalars("held_out", compute_validation_errors(network, validation_points), step)
        logger.log_image("samples", lambda: render_samples(network), step)

    optimisers = recipe.build_optimisers(decoder.codes, job.train.rate * (FINE_TUNING_LR_SCALE if pretrained else 1))
    sampler = partial(sample_batch, dataset.paths, job.train.heads, job.train.points)
    trainer = Trainer(decoder, optimisers, sampler, context.checkpoint, process, logger, recipe.apply_constraints)
    trainer.run_steps(job.steps, job.seed, job.train.checkpoint_every, log_validation)
    recipe.finalise_network()
    return compute_validation_errors(network, validation_points), decoder.codes.detach().cpu()


def render_samples(network: Decoder) -> ImageArray:
    """Render the mean head and seven latents sampled with a fixed seed."""
    latents = np.random.default_rng(0).normal(size=(8, network.size.code)) * (np.arange(8) > 0)[:, None]
    parameter = next(network.parameters())
    cameras = build_orbit_cameras([30.0], SAMPLE_PIXELS).to(parameter.device, torch.float32)
    sdfs = (clip_below_shoulders(network.make_sdf(parameter.new_tensor(latent))) for latent in latents)
    return tile_images([draw_field(sdf, BOUNDS, cameras, 0, (SAMPLE_PIXELS,) * 2) for sdf in sdfs], 4)
