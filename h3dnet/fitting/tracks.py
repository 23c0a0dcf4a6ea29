"""Feature tracks: skin patches matched across views by NCC in the surface's tangent plane."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from h3dnet.fitting.filters import PyramidLevel
from h3dnet.fitting.ncc import compute_ncc_maps
from h3dnet.fitting.patches import compute_tangents
from h3dnet.fitting.view_batch import ViewBatch
from h3dnet.fitting.visibility import SourceViews
from h3dnet.geometry.head_frame import FEATURES_BOX, compute_non_face_weight, is_on_body
from h3dnet.runs.threads import parallel_map


class Tracks(NamedTuple):
    """Slot 0 holds the reference view of each template."""

    points: Float[Tensor, "n 3"]
    views: Int[Tensor, "slot n"]
    pixels: Float[Tensor, "slot n 2"]
    whitening: Float[Tensor, "slot n 2 2"]
    """Converts a pixel error to sigmas. Zero where there is no match."""

    @classmethod
    def create_empty(cls, device: torch.device) -> "Tracks":
        shapes = (0, 3), (1, 0), (1, 0, 2), (1, 0, 2, 2)
        points, views, pixels, whitening = (torch.zeros(shape, device=device) for shape in shapes)
        return cls(points, views.long(), pixels, whitening)


@dataclass
class Tracker:
    template_size: int
    search_radius: int
    """Like `template_size`, in samples."""
    blurs_mm: list[float]
    """The matching scales. The two finest that the images resolve are used, because coarser scales also match shading.
    The last scale tolerates a camera error of about 10 degrees.
    """
    spacing_per_blur: float
    band_width: float
    saturation: float
    """In log brightness. Stronger texture is compressed, so that a single edge does not dominate a patch."""
    min_ncc: float
    min_peak_margin: float
    """Minimum NCC margin over all non-adjacent peaks."""
    min_visibility: float
    max_tracks: int
    sigma: float
    """Sigma of a sharp, perfect match, in samples."""

    def find_tracks(
        self,
        batch: ViewBatch,
        sources: SourceViews,
        points: Tensor,
        normals: Tensor,
        wide_search: bool,
        hair_is_fitted: bool,
    ) -> Tracks:
        """Track points on the face and ears only, because hair moves. Rear views use the rest of the head instead."""
        hits = points[sources.hits]
        behind = (batch.is_rear[sources.views] & (sources.weights > self.min_visibility)).any(dim=0) & hair_is_fitted
        rigid = (compute_non_face_weight(hits) < 0.5) | FEATURES_BOX.contains_points(hits)
        if not len(usable := (rigid | (behind & ~is_on_body(hits))).nonzero()[:, 0]):
            return Tracks.create_empty(points.device)
        sources = sources.select_hits(usable[:: len(usable) // self.max_tracks + 1])
        scales, normals = self.select_scales(batch, wide_search), normals[sources.hits]
        matches = parallel_map(lambda blur_mm: self._match_templates(batch, sources, normals, blur_mm), scales)
        pixels, whitening = (torch.cat(tensors, dim=1) for tensors in zip(*matches, strict=True))
        valid = whitening[1:].flatten(2).any(dim=2).any(dim=0)
        points, view_ids = points[sources.hits].repeat(len(scales), 1), sources.views.repeat(1, len(scales))
        return Tracks(points[valid], view_ids[:, valid], pixels[:, valid], whitening[:, valid])

    def select_scales(self, batch: ViewBatch, wide_search: bool) -> list[float]:
        min_blur_mm = 0.7 * float(batch.pixel_mm.median()) / self.spacing_per_blur
        resolved = [blur_mm for blur_mm in self.blurs_mm[:-1] if blur_mm > min_blur_mm]
        return (resolved[:2] or self.blurs_mm[-2:-1]) + self.blurs_mm[-1:] * wide_search

    def get_texture(self, batch: ViewBatch, blur_mm: float) -> PyramidLevel:
        return batch.pyramid.get_texture(blur_mm, self.band_width * blur_mm, self.saturation)

    def _match_templates(
        self, batch: ViewBatch, sources: SourceViews, normals: Tensor, blur_mm: float
    ) -> tuple[Float[Tensor, "slot n 2"], Float[Tensor, "slot n 2 2"]]:
        axes = pad(self.spacing_per_blur * blur_mm * compute_tangents(normals).mT, (0, 1))
        side = self.template_size + 2 * self.search_radius
        layout = pad(torch.cartesian_prod(*[torch.arange(side).to(normals) - side // 2] * 2), (0, 1))
        visible = sources._replace(weights=sources.weights * (sources.weights > self.min_visibility))
        patches = visible.sample_images(self.get_texture(batch, blur_mm), axes, layout)
        jacobians = sources.project_axes(axes[..., :2])
        patches, inner = patches.unflatten(-1, (side, side)), slice(self.search_radius, -self.search_radius)
        shifts, sqrt_precisions = self.find_peaks(compute_ncc_maps(patches[0, :, inner, inner], patches[1:]))

        matched = (sources.weights[1:] > self.min_visibility)[..., None, None] * sqrt_precisions
        identity = torch.eye(2).to(matched).expand_as(matched[:1])
        inverses = torch.linalg.inv_ex(jacobians).inverse.nan_to_num(0, 0, 0)
        whitening = torch.cat([identity, matched]) @ inverses * (1 / self.sigma)
        pixels = sources.pixels[1:] + (jacobians[1:] @ shifts[..., None])[..., 0]
        return torch.cat([sources.pixels[:1], pixels]), whitening

    def find_peaks(
        self, ncc: Float[Tensor, "slot n r r"]
    ) -> tuple[Float[Tensor, "slot n 2"], Float[Tensor, "slot n 2 2"]]:
        """Return each peak's shift in samples and its square-root precision, which is low along an image edge."""
        side = ncc.shape[-1]
        best, argmax = ncc.flatten(2).max(dim=2)
        peaks = torch.stack([argmax // side, argmax % side], dim=-1)
        window = torch.cartesian_prod(*[torch.arange(-1, 2).to(argmax)] * 2)
        cells = peaks.clamp(1, side - 2)[:, :, None] + window
        values = ncc.flatten(2).gather(2, cells[..., 0] * side + cells[..., 1])
        u, v = window.T.to(ncc)
        quadric = values @ torch.linalg.pinv(torch.stack([u * u / 2, u * v, u * v, v * v / 2, u, v, u**0]))
        curvatures, axes = torch.linalg.eigh(-quadric[..., :4].unflatten(-1, (2, 2)) * (2 - torch.eye(2).to(ncc)))
        offsets = axes @ (axes.mT @ quadric[..., 4:6, None] / curvatures.clamp(min=0.02)[..., None])

        rows, columns = ((torch.arange(side).to(argmax) - peaks[..., None]).abs() <= 2).unbind(dim=-2)
        runner_up = ncc.masked_fill(rows[..., None] & columns[..., None, :], -1).flatten(2).amax(dim=2)
        shifts = peaks - self.search_radius
        valid = (best > self.min_ncc) & (best - runner_up > self.min_peak_margin)
        valid &= shifts.abs().amax(dim=-1) < self.search_radius
        precisions = valid[..., None] * (curvatures / (1.1 - best[..., None])).clamp(0, 1)
        return shifts + offsets[..., 0].clamp(-1, 1), precisions.sqrt()[..., None] * axes.mT
