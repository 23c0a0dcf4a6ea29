"""Pairwise similarity between views: of the skin's texture on the fitted surface, and of the backbone's features."""

from itertools import combinations

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from h3dnet.fitting.filters import PyramidLevel, sample_stack
from h3dnet.fitting.ncc import compute_ncc_matrix
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.geometry.arrays import Array, BoolMask
from h3dnet.geometry.head_frame import compute_face_radii, compute_skin_weight
from h3dnet.io.colour import BLACK_LEVEL
from h3dnet.postprocess.appearance import Appearance

SKIN_BAND_MM, FEATURE_BAND_MM, FEATURE_CONTRAST = (0.5, 1.0), (1.0, 2.0), 0.05
MIN_OVERLAP, FULL_WEIGHT_OVERLAP = 0.04, 0.2
"""The fraction of the face visible in both views: to compare them, and to give the skin NCC its full weight."""
MAX_ANGLE_DEG = 65.0
"""A view beyond this angle from the front is a profile, and is compared only with views within this angle of it."""
SKIN_WEIGHT, TINT_WEIGHT, MAX_TINT, TRACK_WEIGHT, MAX_TRACKS = 4.0, 8.0, 0.025, 0.015, 27
"""No single cue suffices: highlights mask pores on dark skin, expressions move features, white balance shifts tint."""
MIN_SKIN_SCORE, MIRROR_TRACK_WEIGHT = 0.27, 5.0
"""Frontal views need this skin NCC plus weighted track count, both relative to the best pair. Mirrored views fail."""
MIN_FEATURE_SIMILARITY, SIMILARITY_PER_DEG = 0.845, 0.0009
"""The features of one person are this similar in equal or mirrored poses, and less so per degree between the poses."""


def compare_features(views: PosedViews) -> Array:
    """Return view x view margins, positive if a pair shows one person. Unlike pores, they survive low resolution.

    The similarity is the mean cosine between each patch of one head and its nearest neighbour in the other.
    """
    predictions = views.observations.predict_views(views.device)
    directions = normalize(views.cameras.centres, dim=1).cpu().numpy()
    mirrored = np.c_[np.abs(directions[:, 0]), directions[:, 1:]]
    angles_deg = np.degrees(np.arccos((mirrored @ mirrored.T).clip(-1, 1)))
    similarities = np.zeros_like(angles_deg)
    for first, second in combinations(range(len(views)), 2):
        window = min(len(predictions[first]), len(predictions[second])) - 1  # The finest that both have.
        if window < 0:
            continue
        if (cosines := predictions[first][window].descriptors @ predictions[second][window].descriptors.T).numel():
            similarities[first, second] = (cosines.amax(dim=0).mean() + cosines.amax(dim=1).mean()) / 2
    return similarities + similarities.T - MIN_FEATURE_SIMILARITY + SIMILARITY_PER_DEG * angles_deg


def compare_faces(appearance: Appearance, shared_tracks: Array) -> tuple[Array, BoolMask, BoolMask]:
    """Return view x view matrices: the similarity, whether a pair is comparable, and whether it is not mirrored."""
    views, face_indices = appearance.views, (compute_face_radii(appearance.points) < 1).nonzero()[:, 0]
    points, visible = appearance.points[face_indices], appearance.visibility[:, face_indices]
    pixels, is_skin = views.project_points(points)[0][:, :, None], compute_skin_weight(points) > 0.5
    view_indices = torch.arange(len(views), device=points.device)[:, None].expand_as(visible)

    def sample_images(images: Tensor | PyramidLevel) -> Float[Tensor, "view n"]:
        return sample_stack(images, view_indices, pixels)[..., 0]

    def sample_band(blurs_mm: tuple[float, float]) -> Float[Tensor, "view n"]:
        fine, coarse = map(views.batch.pyramid.get_brightness, blurs_mm)
        return sample_images(fine) - sample_images(coarse)

    # Using signs prevents a few moles or wrinkles from dominating the correlation.
    skin_ncc = compute_ncc_matrix(sample_band(SKIN_BAND_MM).sign(), visible * is_skin)
    feature_ncc = compute_ncc_matrix((sample_band(FEATURE_BAND_MM) / FEATURE_CONTRAST).tanh(), visible * ~is_skin)
    overlap = visible @ visible.T
    colours = torch.stack([*map(sample_images, views.batch.colours.unbind(1))])
    means = (visible * (colours + BLACK_LEVEL).log()) @ visible.T / overlap.clamp(min=1e-9)
    tint = (means - means.mT).std(dim=0, correction=0).clamp(max=MAX_TINT)
    confidence = (overlap / (FULL_WEIGHT_OVERLAP * len(points))).clamp(max=1).sqrt()
    scores = (SKIN_WEIGHT * confidence * skin_ncc + feature_ncc - TINT_WEIGHT * tint).cpu().numpy()
    axes = views.cameras.rotations[:, 2].cpu().numpy()
    adjacent, frontal = (cosines > np.cos(np.radians(MAX_ANGLE_DEG)) for cosines in (axes @ axes.T, -axes[:, 2]))
    overlapping = (overlap > MIN_OVERLAP * len(points)).fill_diagonal_(False).cpu().numpy()
    scores = scores + TRACK_WEIGHT * shared_tracks.clip(max=MAX_TRACKS)
    comparable = overlapping & (adjacent | (frontal[:, None] & frontal))
    skin, tracks = (cue / (cue * comparable).max(initial=1e-6) for cue in (skin_ncc.cpu().numpy(), shared_tracks))
    is_unmirrored = (skin + MIRROR_TRACK_WEIGHT * tracks > MIN_SKIN_SCORE) | ~(frontal[:, None] & frontal)
    return scores, comparable, is_unmirrored
