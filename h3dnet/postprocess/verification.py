"""Checks that a mesh is a plausible head, and is consistent with the input masks and images."""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
import trimesh
from jaxtyping import Float
from torch import Tensor

from h3dnet.fitting.filters import sample_stack
from h3dnet.fitting.patches import Matches
from h3dnet.fitting.posed_views import MAX_UNCOVERED_FRACTION, PosedViews
from h3dnet.geometry.arrays import Array, BoolMask
from h3dnet.geometry.handles import compute_genus
from h3dnet.geometry.head_frame import make_skull_core_points
from h3dnet.geometry.landmarks import CORE_LANDMARKS, fit_head_frame, match_landmarks
from h3dnet.geometry.surface import Surface, build_kd_tree
from h3dnet.geometry.transforms import get_scale, transform_points
from h3dnet.postprocess.appearance import Appearance
from h3dnet.postprocess.face_similarity import compare_faces, compare_features
from h3dnet.rendering.rasteriser import rasterise_silhouette

HEAD_CENTRE, HEAD_RADIUS_MM, CELL_MM = (0.0, 45.0, 20.0), 135.0, 4.0
MIN_IOU, MAX_IOU_BELOW_MEDIAN, POOR_IOU = 0.75, 0.08, 0.95
MAX_SWAP_CANDIDATES, MIN_MASK_DENSITY = 6, 0.6
POOR_SIMILARITY, MIN_SIMILARITY = 0.72, 0.62
MIN_OCCLUDER_MM2 = 600.0
MAX_LANDMARK_ERROR_MM, FACE_SCALE_RANGE = 14.0, (0.7, 1.4)
"""Limits on a landmark's distance from the mean face, and on the face's scale relative to the image-based estimate."""


class ViewDiagnostics(NamedTuple):
    iou: float
    """The intersection over union of the mesh's silhouette and the mask, around the head."""
    is_mask_ignored: bool
    has_low_similarity: bool
    """Whether comparable views exist, and the face similarity to all of them is below `POOR_SIMILARITY`."""
    is_identity_outlier: bool
    """Whether the view is outside the largest connected component of similar views."""
    is_mask_outlier: bool
    is_swapped: bool
    """Whether exchanging cameras with another view increases the IoU of both."""
    is_occluded: bool


def diagnose_views(appearance: Appearance, matches: Matches | None, check_silhouettes: bool) -> list[ViewDiagnostics]:
    """If `matches` is None, faces are not compared, because the views may be misaligned."""
    views, count = appearance.views, len(appearance.views)
    outliers = low_similarity = np.zeros(count, bool)
    if matches:
        scores, pairs, unmirrored = compare_faces(appearance, matches.shared_tracks)
        low_similarity = pairs.any(axis=1) & (~pairs | (scores.astype(float) < POOR_SIMILARITY)).all(axis=1)
        has_same_texture = pairs & (scores > MIN_SIMILARITY)
        tracks = np.array([record.track for record in views.observations.scene.records])
        # A mirrored photo has the same features, so photos must also pass the mirror test if their texture is resolved.
        tests_mirroring = has_same_texture.any() and not tracks.any()
        similar = (has_same_texture | (compare_features(views) > 0)) & (unmirrored | (not tests_mirroring))
        is_tracked = (tracks[:, None] == tracks) & (tracks > 0)
        outliers = find_identity_outliers(pairs | is_tracked, (pairs & similar) | is_tracked)
        low_similarity &= tracks == 0
    views.batch.pyramid.clear_cache()
    ious = np.array([_compute_iou(views.select_view(view), appearance.points) for view in range(count)])
    ignored = ~views.batch.valid_masks.cpu().numpy()
    mask_outliers = check_silhouettes & ~ignored & (ious < max(MIN_IOU, float(np.median(ious)) - MAX_IOU_BELOW_MEDIAN))
    swapped = np.isin(np.arange(count), _find_swapped_pair(appearance, ious) if check_silhouettes else ())
    occluded = [_compute_occluded_area(views.select_view(view)) > MIN_OCCLUDER_MM2 for view in range(count)]
    return list(map(ViewDiagnostics, ious, ignored, low_similarity, outliers, mask_outliers, swapped, occluded))


def _compute_occluded_area(view: PosedViews) -> float:
    """Return the area of the occluders within HEAD_RADIUS_MM of the head's centre, in square mm."""
    maps, pixel_mm = view.batch.predictions, float(view.batch.pixel_mm[0])
    centre = view.cameras.project_points(view.to_tensor([HEAD_CENTRE]))[0][0]
    distances_mm = pixel_mm * (maps.cell_size * maps.occluded[0, 0].nonzero().flip(1) - centre).norm(dim=1)
    return int((distances_mm < HEAD_RADIUS_MM).sum()) * (maps.cell_size * pixel_mm) ** 2


def _find_swapped_pair(appearance: Appearance, ious: Array) -> tuple[int, ...]:
    def compute_iou_gain(view: int, camera_index: int) -> float:
        return _compute_iou(appearance.views.select_view(view, camera_index), appearance.points) - ious[view]

    if ious.min() < POOR_IOU and appearance.views.observations.is_calibrated:
        for first, second in combinations(np.argsort(ious)[:MAX_SWAP_CANDIDATES].tolist(), 2):
            if ious[first] < POOR_IOU and compute_iou_gain(first, second) > 0 and compute_iou_gain(second, first) > 0:
                return first, second
    return ()


def find_identity_outliers(comparable: BoolMask, similar: BoolMask) -> BoolMask:
    """Flag the views whose component in `similar` is not strictly the largest in their component of `comparable`."""
    groups, clusters = (scipy.sparse.csgraph.connected_components(graph)[1] for graph in (comparable, similar))
    sizes = np.bincount(clusters)[clusters]
    return ((groups[:, None] == groups) & (clusters[:, None] != clusters) & (sizes[:, None] <= sizes)).any(axis=1)


def _compute_iou(view: PosedViews, points: Float[Tensor, "n 3"]) -> float:
    size, step = 2 * int(HEAD_RADIUS_MM / CELL_MM), CELL_MM / view.batch.pixel_mm[0]
    centre = view.cameras.project_points(points.new_tensor([HEAD_CENTRE]))[0][0]
    cells = (view.project_points(points)[0][0] - centre) / step + (size - 1) / 2
    silhouette = rasterise_silhouette(cells, size, size, radius=1).T.flatten()
    offsets = torch.cartesian_prod(*[torch.arange(size).to(points) - size / 2 + 0.5] * 2)
    pixels, view_indices = centre + step * offsets, view.batch.sizes.new_zeros(1, len(offsets))
    mask = sample_stack(view.batch.pyramid.mask_distances, view_indices, pixels[None, :, None])[0, :, 0] < CELL_MM / 2
    valid = (offsets.norm(dim=1) < size / 2) & ((pixels >= 0) & (pixels <= view.batch.sizes - 1)).all(dim=1)
    if view.batch.ignored is not None:
        valid &= sample_stack(view.batch.ignored, view_indices, pixels[None, :, None])[0, :, 0] < 0.5
    maps = view.batch.predictions  # Sparse hair strands may be in the mask but not in the mesh.
    valid &= silhouette | ~mask | (maps.sample_maps(maps.density, view_indices, pixels[None])[0, 0] > MIN_MASK_DENSITY)
    return float((silhouette & mask & valid).sum() / ((silhouette | mask) & valid).sum().clamp(min=1))


def find_mesh_defect(surface: Surface, landmarks: Mapping[str, Array] | None) -> str:
    """Return a description of the first defect, or an empty string. `surface` and `landmarks` are in the head frame."""
    if handles := compute_genus(trimesh.Trimesh(surface.vertices, surface.faces, process=False)):
        return f"the mesh has {handles} holes or handles"
    stride, core = len(surface.vertices) // 20_000 + 1, make_skull_core_points()
    if landmarks is not None:
        mean_from_head = fit_head_frame(landmarks)
        actual, expected = match_landmarks(landmarks, {name: np.array(point) for name, point in CORE_LANDMARKS.items()})
        max_error = np.linalg.norm(transform_points(mean_from_head, actual) - expected, axis=1).max()
        has_valid_size = FACE_SCALE_RANGE[0] < get_scale(mean_from_head) < FACE_SCALE_RANGE[1]
        if not (max_error < MAX_LANDMARK_ERROR_MM and has_valid_size):
            return "the face has implausible proportions"
        # The head and its cameras can drift together during a fit, so the skull is located relative to the face.
        core = transform_points(np.linalg.inv(mean_from_head), core)
    vertices, normals = surface.vertices[::stride], surface.normals[::stride]
    nearest = build_kd_tree(vertices).query(core)[1]
    is_outside = ((core - vertices[nearest]) * normals[nearest]).sum(axis=1) > 0
    return "part of the skull is missing" if is_outside.mean() > MAX_UNCOVERED_FRACTION else ""
