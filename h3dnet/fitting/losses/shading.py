"""Multi-view shading loss: a point's brightness under camera-fixed lights constrains its normal.

Log brightness is modelled as albedo + exposure + a polynomial of the normal in camera axes. Subtracting a point's mean
over views cancels albedo. If the lights are fixed to the subject, the polynomial is constant and has no gradient.
"""

from dataclasses import dataclass
from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import one_hot

from h3dnet.fitting.filters import sample_stack
from h3dnet.fitting.lighting import fit_lighting, subtract_view_mean
from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.readings import cauchy
from h3dnet.geometry.arrays import smoothstep
from h3dnet.geometry.head_frame import compute_non_face_weight


@dataclass
class Shading(SurfaceLoss):
    degree: int
    non_face_weight: float
    """Weight factor off the face, where the head casts shadows on the neck and shoulders."""
    explained_fraction: tuple[float, float]
    """Ramp (weight 0 to 1) on the fraction of the brightness differences between views that the normals explain."""

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        sources, views, stage = samples.sources, samples.state.views, samples.stage
        if not len(sources.hits):
            return None
        images = views.batch.pyramid.get_brightness(stage.blur_mm)
        brightness = sample_stack(images, sources.views, sources.pixels[:, :, None])[..., 0]
        rotations, normals = views.cameras.rotations[sources.views], samples.hits.normals[sources.hits]
        view_normals = (rotations * normals.detach()[:, None]).sum(dim=-1).requires_grad_()
        # Lights are close to the subject, so brightness also depends on position.
        positions = (rotations * samples.points[sources.hits, None]).sum(dim=-1).permute(2, 0, 1) / 200
        terms = torch.cat([_compute_monomials(view_normals, self.degree), positions])

        subset = slice(None, None, len(sources.hits) // samples.settings.max_subset_size + 1)
        exposures = one_hot(sources.views[:, subset], len(views)).permute(2, 0, 1)
        design = torch.cat([terms.detach()[..., subset], exposures])
        observed = brightness[None, :, subset], sources.weights[:, subset]
        (light,), noise = fit_lighting(design, *observed)
        _, baseline_noise = fit_lighting(design[len(terms) - len(positions) :], *observed)
        confidence = smoothstep(1 - noise / baseline_noise, *self.explained_fraction)
        predicted = torch.tensordot(light[: len(terms)], terms, dims=1)
        (normal_jacobian,) = torch.autograd.grad(predicted.sum(), view_normals)
        errors, weights = predicted.detach() + light[len(terms) :][sources.views] - brightness, sources.weights
        for _ in range(2):  # Reweight, because shadows and highlights corrupt individual views.
            weights = sources.weights * cauchy(subtract_view_mean(errors, weights), 2 * noise)
        change = ((normal_jacobian[..., None] * rotations).sum(dim=-2) * (normals - normals.detach())).sum(dim=-1)
        weights_by_region = 1 - (1 - self.non_face_weight) * compute_non_face_weight(samples.points[sources.hits])
        scales = (confidence * weights * weights_by_region * samples.areas[sources.hits]).sqrt() / noise
        values = scales * subtract_view_mean(errors + change, weights)
        scattered = values.new_zeros(len(values), len(samples.areas)).index_copy(1, sources.hits, values)
        return Residuals(scattered, samples.reading)


def _compute_monomials(normals: Float[Tensor, "slot n 3"], degree: int) -> Float[Tensor, "term slot n"]:
    """Return the monomials up to `degree`. Powers of z above 1 are redundant for unit `normals`."""
    x, y, z = ([torch.ones_like(axis), axis] for axis in normals.unbind(dim=-1))
    for powers in (x, y):
        powers.extend(powers[-1] * powers[1] for _ in range(degree - 1))
    exponents = product(range(degree + 1), range(degree + 1), range(2))
    return torch.stack([x[a] * y[b] * z[c] for a, b, c in exponents if 0 < a + b + c <= degree])
