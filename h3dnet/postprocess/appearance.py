"""Per-point visibility, part probabilities and confidence of a surface, and the skin under its hair and clothes."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from h3dnet.fields.sdf import Sdf, evaluate_sdf
from h3dnet.fields.spline import Spline, build_local_sums
from h3dnet.fitting.patches import Matches
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.fitting.visibility import compute_visibility
from h3dnet.geometry.arrays import smooth_max, smoothstep
from h3dnet.geometry.cameras import MIN_PARALLAX_DEG
from h3dnet.geometry.head_frame import BOUNDS, CLOTHES, HAIR, SKIN, compute_non_face_weight, compute_part_priors
from h3dnet.geometry.surface import Surface
from h3dnet.prior.shape_model import extract_head_mesh
from h3dnet.runs.threads import parallel_map

MAX_LABELLED_POINTS, MATCH_CELL_MM = 30_000, 6.0
ONE_VIEW_CONFIDENCE, UNMATCHED_CONFIDENCE = 0.3, 0.45
TRIANGULATION_DEG = (MIN_PARALLAX_DEG / 2, 2 * MIN_PARALLAX_DEG)
"""The triangulation angles at which a second view has weight 0 and weight 1."""
COVERED_HEIGHT_MM, HAIR_HEIGHT_MM = (2.0, 7.0), (16.0, 30.0)
"""Ramps of the height above the skin that indicate hair or clothes, and hair only."""
FINE_RADIUS_MM, COARSE_RADIUS_MM = 4.0, 12.0
MAX_SKIN_OFFSET_MM, EXTRAPOLATION_RADIUS_MM = 14.0, 30.0
"""The maximum offset of visible skin from the prior's skin, and how far that offset is extrapolated under hair."""


@dataclass(frozen=True)
class Appearance:
    """Image evidence for a closed mesh in the head frame, whose `points` are at most `spacing_mm` apart."""

    views: PosedViews
    points: Float[Tensor, "n 3"]
    normals: Float[Tensor, "n 3"]
    spacing_mm: float
    skin_sdf: Sdf

    @cached_property
    def visibility(self) -> Float[Tensor, "view n"]:
        def compute_view_visibility(index: int) -> Tensor:
            view = self.views.select_view(index)
            # Back-facing points are neither visible nor occluders.
            front = (self.normals @ view.cameras.centres[0] > plane_offsets).nonzero()[:, 0]
            values = compute_visibility(view, self.points[front], self.normals[front], self.spacing_mm)[0]
            return torch.zeros_like(self.points[:, 0]).index_copy_(0, front, values)

        plane_offsets = torch.linalg.vecdot(self.points, self.normals)
        return torch.stack(parallel_map(compute_view_visibility, range(len(self.views))))

    @cached_property
    def part_probabilities(self) -> Float[Tensor, "part n"]:
        """Part probabilities, estimated at up to `MAX_LABELLED_POINTS` points and interpolated to all points."""
        step = len(self.points) // MAX_LABELLED_POINTS + 1
        points, visible = self.points[::step], self.visibility[:, ::step]
        evidence = self.views.sample_parts(points, visible)  # Sums to each point's visibility.
        prior, heights = compute_part_priors(points), evaluate_sdf(self.skin_sdf, points)
        prior[SKIN] *= 1 - 0.95 * smoothstep(heights, *COVERED_HEIGHT_MM) * compute_non_face_weight(points)
        prior[HAIR] += 3 * smoothstep(heights, *HAIR_HEIGHT_MM) * smoothstep(points[:, 0].abs(), 130, 90)
        prior[CLOTHES] *= 2
        prior = normalize(prior**3, p=1, dim=0, eps=1e-30)
        # The confusion matrix of prior and observed labels extends, for example, a bald scalp to the back.
        confusion = normalize(prior**4 @ evidence.T + 10 * torch.eye(len(prior), device=prior.device), p=1, dim=1)
        probabilities = normalize((confusion**3).T @ prior, p=1, dim=0)
        sums = build_local_sums(points, torch.cat([evidence, torch.ones_like(evidence[:1])]), COARSE_RADIUS_MM)(points)
        probabilities = normalize(sums[:-1] + 0.15 * sums[-1] * probabilities, p=1, dim=0)
        sums = build_local_sums(points, evidence + 0.03 * probabilities, FINE_RADIUS_MM)(self.points)
        return normalize(sums**3 + 1e-20, p=1, dim=0, eps=1e-30)

    def mesh_skin(self, head_sdf: Sdf) -> Surface:
        """Mesh `head_sdf` where it is skin, and `skin_sdf` (the prior's scalp, neck and shoulders) elsewhere."""
        points, skin = self.points[::2], self.part_probabilities[SKIN, ::2]
        skin_sums = build_local_sums(points, torch.stack([skin, torch.ones_like(skin)]), 2 * FINE_RADIUS_MM)
        heights = evaluate_sdf(self.skin_sdf, points).clamp(-4, 6)
        height_sums = build_local_sums(points, torch.stack([skin * heights, skin + 0.02]), EXTRAPOLATION_RADIUS_MM)

        def evaluate_blended_sdf(queries: Tensor) -> Tensor:
            (skin_count, count), (height, weight) = skin_sums(queries), height_sums(queries)
            blend = smoothstep(skin_count / (count + 0.25), 0.4, 1) ** 3
            offset = torch.lerp(height / (weight + 1e-3), height.new_tensor(MAX_SKIN_OFFSET_MM), blend)
            return smooth_max(head_sdf(queries), self.skin_sdf(queries) - offset, 2)

        return extract_head_mesh(evaluate_blended_sdf, self.spacing_mm, points.device)

    def compute_confidence(self, matches: Matches | None) -> Float[Tensor, " n"]:
        """Return values in [0, 1]. Exceeding `ONE_VIEW_CONFIDENCE` needs a second view with parallax to the best."""
        best, best_views = self.visibility.max(dim=0)
        centres, second = self.views.cameras.centres, torch.zeros_like(best)
        best_directions = normalize(centres[best_views] - self.points, dim=1)
        low, high = (math.sin(math.radians(angle)) for angle in TRIANGULATION_DEG)
        for centre, visible in zip(centres, self.visibility, strict=True):
            indices = visible.nonzero()[:, 0]
            cosines = torch.linalg.vecdot(normalize(centre - self.points[indices], dim=1), best_directions[indices])
            parallax = smoothstep((1 - cosines.square()).clamp(min=0).sqrt(), low, high)
            second[indices] = second[indices].maximum(parallax * smoothstep(visible[indices], 0, 0.3))
        agreement = smoothstep(_interpolate_agreement(matches, self.points), 0.05, 0.5) if matches else 0
        match_confidence = UNMATCHED_CONFIDENCE + (1 - UNMATCHED_CONFIDENCE) * agreement
        return torch.maximum(ONE_VIEW_CONFIDENCE * best, second * match_confidence)


def _interpolate_agreement(matches: Matches, points: Tensor) -> Float[Tensor, " n"]:
    grid = Spline(BOUNDS, MATCH_CELL_MM)
    values = torch.stack([matches.agreement, torch.ones_like(matches.agreement)])
    sums, counts = grid.splat_values(matches.points, values)
    return grid.sample_values((sums / counts.clamp(min=1e-3))[None], points)[0]
