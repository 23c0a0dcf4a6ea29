"""The training dataset of synthetic subjects."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from h3dnet.fields.head import Layers
from h3dnet.geometry.arrays import Array
from h3dnet.geometry.box import Box
from h3dnet.geometry.head_frame import BOUNDS, FLOOR_MM
from h3dnet.geometry.surface import Surface, SurfacePoints
from h3dnet.prior.prior import Anchors
from h3dnet.synthetic.facekit import EXPRESSIONS, LANDMARKS, FaceKit
from h3dnet.synthetic.hair import STYLES
from h3dnet.synthetic.population import Population, Skin, Subject, make_population, subdivide_surface
from h3dnet.training.anchor_calibration import calibrate_anchors
from h3dnet.training.context import TrainingContext
from h3dnet.training.recipes import Losses, Recipe
from h3dnet.training.store import VALIDATION_POINTS, compute_pca_latents, write_array

PROBE_COUNT, VALIDATION_CELL_MM = 1024, 2.5
BODY_FRACTION, EXPRESSION_FRACTION, COVER_FRACTION = 0.075, 0.072, 0.39  # Of the latent; the remainder is identity.
EXPRESSION_SIGMA = 0.25  # Blendshape weight per unit of an expression latent.
HAIR_BOUNDS = Box((-150.0, -260.0, -225.0), (150.0, 235.0, 130.0))
HAIR_SAMPLE_FRACTION, HAIR_BAND_MM = 0.1, 10.0


def compute_group_sizes(latent_size: int) -> dict[str, int]:
    expression_size = min(int(EXPRESSION_FRACTION * latent_size), len(EXPRESSIONS))
    return {"expression": expression_size, "cover": int(COVER_FRACTION * latent_size)}


class SyntheticDataset:
    learns_canonical = False

    def __init__(self, facekit: FaceKit, context: TrainingContext) -> None:
        self.skipped: dict[str, str] = {}
        self._config, self._seed = config, seed = context.job.data, context.job.seed
        self._population = make_population(facekit, config.people, seed)
        self._extractor = FeatureExtractor(self._population)
        self.paths = [context.cache / f"{index}.npy" for index in range(config.people)]
        self._feature_paths = [context.cache / f"{index}-traits.npy" for index in range(config.people)]
        indices = context.process.get_shard(range(config.people))
        for index in context.logger.track_progress(indices, "Generating subjects"):
            if not self._feature_paths[index].exists():
                subject, rng = self._population[index], np.random.default_rng([seed, index, 1])
                write_array(self.paths[index], sample_subject(subject, config.samples, rng))
                write_array(self._feature_paths[index], self._extractor.extract_features(subject))
        context.process.wait_for_all()

    @cached_property
    def _canonical_skin(self) -> Skin:
        """The mean skin, subdivided to remove faceting."""
        skin = self._population.canonical
        return Skin(subdivide_surface(skin.head), subdivide_surface(skin.body))

    @cached_property
    def _features(self) -> list[Array]:
        return np.split(np.stack([np.load(path) for path in self._feature_paths]), self._extractor.offsets, axis=1)

    def compute_losses(self, recipe: Recipe, latents: Tensor, samples: Tensor) -> Losses:
        target = Layers(samples[..., 3:6], samples[..., 6], samples[..., 7])
        return recipe.compute_sdf_losses(latents, samples[..., :3], target)

    def compute_canonical_sdf(self, points: Tensor) -> Tensor:
        return points.new_tensor(self._canonical_skin(points.cpu().double().numpy())[0])

    def compute_initial_latents(self, latent_size: int) -> Tensor:
        """Concatenate identity, body, expression and cover latents. A neutral expression's latent is zero."""
        identity, expression, body, cover, _ = self._features
        sizes = compute_group_sizes(latent_size)
        shape_size = latent_size - sum(sizes.values())
        identity_latents = torch.tensor(identity[:, : shape_size - int(BODY_FRACTION * latent_size)])
        body_latents = compute_pca_latents(body, shape_size - identity_latents.shape[1])
        expression_latents = torch.tensor(expression[:, : sizes["expression"]]) / EXPRESSION_SIGMA
        cover_latents = compute_pca_latents(cover, sizes["cover"])
        return torch.cat([identity_latents, body_latents, expression_latents, cover_latents], dim=1)

    def get_hairstyle_indices(self) -> Tensor:
        return torch.tensor(self._features[-1][:, 0]).long()

    def load_surface_points(self, index: int) -> Array:
        rows = np.load(self.paths[index])
        return rows[np.abs(rows[:, 6:].min(axis=1)) < 1, :3]

    def load_validation_points(self) -> list[Array]:
        point_sets, rng = [], np.random.default_rng(self._seed)
        for index in range(self._config.people, self._config.people + self._config.held_out):
            vertices = self._population[index].build_mesh(VALIDATION_CELL_MM).vertices
            in_bounds = (BOUNDS.compute_inner_distance(torch.tensor(vertices)) > 10).numpy()
            in_bounds &= vertices[:, 1] > FLOOR_MM + 3
            point_sets.append(rng.permutation(vertices[in_bounds])[:VALIDATION_POINTS])
        return point_sets

    def compute_landmarks(self) -> tuple[dict[str, Array], Anchors]:
        canonical = self._population.canonical.head
        points = canonical.vertices[self._population.facekit.landmarks]
        heads = (self._population[index].skin.head for index in range(self._config.anchor_heads))
        anchors = calibrate_anchors(heads, canonical, points, np.random.default_rng(self._seed))
        return {name: points[index] for name, index in LANDMARKS.items()}, anchors


def _sample_surface(surface: Surface, count: int, rng: np.random.Generator, by_area: bool = True) -> SurfacePoints:
    """Sample within the head bounds. If not `by_area`, sample per triangle, which is denser on facial features."""
    in_bounds = surface.vertices[surface.faces[:, 0], 1] > BOUNDS.low[1] - 30
    return surface.sample_points(count, rng, in_bounds * (surface.areas if by_area else 1.0))


def _sample_hair_region(count: int, rng: np.random.Generator) -> Array:
    """Sample a Gaussian behind the head and neck that covers ponytails and buns."""
    return rng.normal([0, -10, -95], [55, 110, 60], (count, 3)).clip(BOUNDS.low, BOUNDS.high)


def sample_subject(subject: Subject, count: int, rng: np.random.Generator) -> Array:
    """Return `count` shuffled rows of point, canonical point, skin distance and cover distance."""
    head, body, chunks = subject.skin.head, subject.skin.body, list[Array]()
    strata = [(head, 0.29, False, 0.7), (head, 0.08, False, 4), (head, 0.13, True, 3), (body, 0.13, True, 8)]
    for surface, fraction, by_area, sigma_mm in strata:
        points = _sample_surface(surface, int(fraction * count), rng, by_area).interpolate_values(surface.vertices)
        chunks.append(points + rng.normal(0, sigma_mm, points.shape))
    scalp = _sample_surface(head, int(0.14 * count), rng)
    normal_offsets = rng.exponential(22, (len(scalp.corners), 1))
    chunks.append(scalp.interpolate_values(head.vertices) + normal_offsets * scalp.interpolate_values(head.normals))
    points = rng.uniform(HAIR_BOUNDS.low, HAIR_BOUNDS.high, (2 * count, 3))
    chunks.append(points[np.abs(subject.hair.compute_sdf(points)) < HAIR_BAND_MM][: int(HAIR_SAMPLE_FRACTION * count)])
    chunks.append(_sample_hair_region(int(0.96 * count) - sum(map(len, chunks)), rng))
    chunks.append(rng.uniform(BOUNDS.low, BOUNDS.high, (count - sum(map(len, chunks)), 3)))
    points = rng.permutation(np.concatenate(chunks))
    return np.column_stack([points, *subject.compute_layers(points)])


class FeatureExtractor:
    """Computes a subject's feature vector: identity, expression, body, cover and hairstyle, split at `offsets`."""

    def __init__(self, population: Population) -> None:
        rng, facekit = np.random.default_rng(0), population.facekit
        self._probes = _sample_surface(population.canonical.head, PROBE_COUNT, rng)
        self._body_probes = _sample_surface(population.canonical.body, PROBE_COUNT // 4, rng)
        self._heights = rng.exponential(12, (PROBE_COUNT, 1))
        self._hair_probes = _sample_hair_region(PROBE_COUNT // 4, rng)
        sizes = len(facekit.identities), len(facekit.expressions), 3 * PROBE_COUNT // 4, 3 * PROBE_COUNT // 2
        self.offsets = np.cumsum(sizes)

    def extract_features(self, subject: Subject) -> Array:
        head, body_points = subject.skin.head, self._body_probes.interpolate_values(subject.skin.body.vertices)
        normals = self._probes.interpolate_values(head.normals)
        points = self._probes.interpolate_values(head.vertices) + self._heights * normals
        _, skin, cover = subject.compute_layers(np.concatenate([points, body_points, self._hair_probes]))
        style_index = list(STYLES).index(subject.hair.style)
        return np.concatenate([subject.identity, subject.expression, body_points.ravel(), cover - skin, [style_index]])
