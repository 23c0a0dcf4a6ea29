"""Photometric bundle adjustment (Delaunoy and Pollefeys, 2014): the patch mismatch that only cameras can remove."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from h3dnet.fitting.camera_model import DOFS
from h3dnet.fitting.losses import SurfaceLoss, SurfaceSamples
from h3dnet.fitting.patches import compute_effective_dof
from h3dnet.fitting.readings import Quadratic
from h3dnet.fitting.visibility import SourceViews
from h3dnet.geometry.head_frame import compute_non_face_weight


@dataclass
class PhotometricBundle(SurfaceLoss):
    delta_pixels: float

    def __call__(self, samples: SurfaceSamples) -> Quadratic | None:
        """Return the patch mismatch as a quadratic in the camera offsets, with the normal displacements eliminated."""
        if "cameras" not in samples.stage.free or not len(samples.sources.hits):
            return None
        model, patches = samples.state.views.parameters.camera_model, samples.settings.patches
        stride = len(samples.sources.hits) // samples.settings.max_subset_size + 1
        spacing_mm = patches.get_spacing(samples.stage.blur_mm)
        sources = samples.sources.take_first(samples.settings.max_search_views).select_hits(slice(None, None, stride))
        points, normals = samples.points[sources.hits], samples.normals[sources.hits]
        system = self._linearise_patches(samples, sources, normals, spacing_mm)

        flow = (sources.pixel_jacobians @ normals[..., None]).transpose(0, 1).flatten(1, 2)
        normal_column = normalize(system[..., :-1] @ flow, dim=1)
        system = system - normal_column @ (normal_column.mT @ system)
        products = system.mT @ system
        mismatch = products[:, -1, -1] / compute_effective_dof(sources.weights)
        weights = stride * samples.areas[sources.hits] / (patches.side * spacing_mm) ** 2
        weights *= 1 - (1 - samples.stage.non_face_weight) * compute_non_face_weight(points)
        products *= (weights * patches.compute_confidence(mismatch) / (mismatch + patches.min_mismatch))[:, None, None]

        slots, size = len(sources.views), model.offsets.numel()
        jacobian = (sources.pixel_jacobians @ model.compute_point_jacobians(sources.views, points)).transpose(0, 1)
        jacobian = (jacobian[:, :, :, None] * torch.eye(slots).to(points)[:, None, :, None]).flatten(3).flatten(1, 2)
        jacobian = pad(jacobian, (0, 1, 0, 1))
        jacobian[:, -1, -1] = 1
        indices = (DOFS * sources.views.T[..., None] + torch.arange(DOFS).to(sources.views)).flatten(1)
        indices = pad(indices, (0, 1), value=size)
        flat_indices = (indices[:, :, None] * (size + 1) + indices[:, None]).flatten()
        total = points.new_zeros(size + 1, size + 1, dtype=torch.float64)
        total.view(-1).index_add_(0, flat_indices, (jacobian.mT @ products @ jacobian).flatten().double())
        return Quadratic(total[:-1, :-1], total[:-1, -1], float(total[-1, -1]) / 2)

    def _linearise_patches(
        self, samples: SurfaceSamples, sources: SourceViews, normals: Tensor, spacing_mm: float
    ) -> Float[Tensor, "n residual column"]:
        """Return the Jacobian by each view's pixel shift, with the residual from the mean patch as the last column."""
        images = samples.state.views.batch.pyramid.get_brightness(samples.stage.blur_mm)
        patches = samples.settings.patches
        deltas = self.delta_pixels * normals.new_tensor([[1, 0], [0, 1], [-1, 0], [0, -1]])
        perturbed = (sources._replace(pixels=sources.pixels + delta) for delta in deltas)
        height = normals.new_zeros(1)
        shifted = [patches.sample_textures(images, moved, normals, spacing_mm, height) for moved in perturbed]
        textures = torch.cat(shifted, dim=2)
        textures = textures / patches.compute_contrast(textures.mean(dim=2, keepdim=True))
        means, slopes = textures.mean(dim=2), (textures[:, :, :2] - textures[:, :, 2:]) / (2 * self.delta_pixels)
        weights = sources.weights.T
        fractions = weights / weights.sum(dim=1, keepdim=True)
        centring = weights.sqrt()[..., None] * (torch.eye(weights.shape[1], device=weights.device) - fractions[:, None])
        jacobian = torch.einsum("nvu,unat->nvtua", centring, slopes).flatten(3)
        return torch.cat([jacobian, torch.einsum("nvu,unt->nvt", centring, means)[..., None]], dim=3).flatten(1, 2)
