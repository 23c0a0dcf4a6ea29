"""Validation of Pixel2Mesh on the first three views of held-out subjects."""

from collections.abc import Sequence

import numpy as np

from h3dnet.evaluation.alignment import align_points
from h3dnet.evaluation.shape_metrics import METRIC_SAMPLE_COUNT, compute_object_metrics
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.landmarks import is_on_face
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import get_scale, transform_points
from h3dnet.methods.pixel2mesh.crops import FRAME_FROM_OBJECT
from h3dnet.methods.pixel2mesh.method import predict_mesh
from h3dnet.methods.pixel2mesh.network import Pixel2Mesh
from h3dnet.methods.pixel2mesh.shapes import compute_face_proximity
from h3dnet.rendering.images import build_orbit_cameras, draw_mesh, tile_images
from h3dnet.training.pixel2mesh.examples import FACE_DENSITY, Example

TILE_SIZE = 176


def compute_validation_errors(
    network: Pixel2Mesh, examples: Sequence[Example], mean_head: Surface | None
) -> dict[str, float]:
    """Compute the paper's metrics at unit scale and, if `mean_head` is set, errors in mm with two baselines.

    The baselines are `mean_head` after similarity ICP, and the prediction from the next example's images.
    """
    rows, rng, scale = [], np.random.default_rng(0), get_scale(FRAME_FROM_OBJECT)
    for example, next_example in zip(examples, [*examples[1:], examples[0]], strict=True):
        prediction, points = _predict_surface(network, example), example.target[:, :3].double().numpy()
        density = 1 + (FACE_DENSITY - 1) * compute_face_proximity(points) * bool(mean_head)
        uniform_points = points[rng.random(len(points)) * density < 1][:METRIC_SAMPLE_COUNT]
        predicted_points = prediction.sample_points(len(uniform_points), rng).interpolate_values(prediction.vertices)
        rows.append(compute_object_metrics(predicted_points / scale, uniform_points / scale))
        if mean_head:
            face_points, swapped = points[is_on_face(points)], _predict_surface(network, next_example)
            for prefix, surface in (("", prediction), ("swapped_", swapped), ("mean_head_", mean_head)):
                rows[-1][f"{prefix}face_mm"] = _compute_aligned_error(face_points, surface, surface is mean_head)
                rows[-1][f"{prefix}head_mm"] = _compute_aligned_error(uniform_points, surface, surface is mean_head)
    return {name: round(float(np.mean([row[name] for row in rows])), 4) for name in rows[0]}


def render_predictions(network: Pixel2Mesh, examples: Sequence[Example]) -> ImageArray:
    cameras, size = build_orbit_cameras([30.0], TILE_SIZE), (TILE_SIZE, TILE_SIZE)
    return tile_images([draw_mesh(_predict_surface(network, example), cameras, 0, size) for example in examples[:8]], 4)


def _predict_surface(network: Pixel2Mesh, example: Example) -> Surface:
    return predict_mesh(network, example.select_views([0, 1, 2]).crops)


def _compute_aligned_error(points: Array, surface: Surface, with_scale: bool) -> float:
    transform = align_points(points[:400], surface, with_scale)
    return float(surface.compute_distances(transform_points(transform, points[:2000])).mean()) / get_scale(transform)
