"""Field linearisations, residuals and robust weights for Gauss-Newton losses."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from h3dnet.errors import InputError
from h3dnet.fields.sdf import SdfSamples, map_chunks, sample_sdf
from h3dnet.prior.shape_model import Points, ShapeModel, ViewIndices

Jacobian = Float[Tensor, "n row unknown"] | Callable[[Int[Tensor, " k"]], Float[Tensor, "k 1 unknown"]]
"""A callable is evaluated lazily, only at the indices of points with non-zero loss curvature."""


class FieldLinearization(NamedTuple):
    """Values at a set of points, as an autograd leaf, and the Jacobians of their leading rows."""

    values: Float[Tensor, "part n"]
    latent_jacobian: Jacobian | None
    view_jacobian: Jacobian | None = None
    points: Points | None = None
    """The query points, if `values` are the SDF and its gradient. The residual grids affect only such values."""
    evaluate: Callable[[Int[Tensor, " k"]], Float[Tensor, "row k"]] | None = None
    """Recomputes the leading rows at some indices with the current latents. Without it, the values count as linear."""

    @property
    def probe(self) -> SdfSamples:
        assert self.points is not None
        return SdfSamples(self.points, self.values[0], self.values[1:].T.contiguous())


class Quadratic(NamedTuple):
    """A quadratic cost in the view parameters only."""

    hessian: Float[Tensor, "dof dof"]
    gradient: Float[Tensor, " dof"]
    value: float = 0.0


class Residuals(NamedTuple):
    """The loss is half the sum of squares of `values`. One-point rule: `values[:, n]` depends only on point n."""

    values: Float[Tensor, "column n"]
    reading: FieldLinearization


def linearise_field(
    shape: ShapeModel, points: Points, linearised: bool, views: ViewIndices = None, hair: Tensor | None = None
) -> FieldLinearization:
    """Evaluate the SDF and its gradient at `points`. The latent Jacobian is included only if `linearised`."""
    if points.requires_grad:
        raise InputError("Reading the field at points with requires_grad=True breaks the one-point rule: detach them.")

    def select_inputs(indices: Tensor) -> list[Any]:
        return [None if tensor is None else tensor[indices] for tensor in (points, views, hair)]

    def compute_rows(indices: Tensor) -> Tensor:
        return map_chunks(shape.linearise, *select_inputs(indices))[2][:, None]

    def evaluate_distances(indices: Tensor) -> Tensor:
        inputs = select_inputs(indices)
        return (shape.sdf(*inputs[:2]) if hair is None else map_chunks(shape.linearise, *inputs)[0])[None]

    jacobian: Jacobian = compute_rows
    if linearised and hair is not None:
        distances, gradients, rows = map_chunks(shape.linearise, points, views, hair)
        jacobian = rows[:, None]
    else:
        probe = map_chunks(lambda xyz, ids: sample_sdf(partial(shape.sdf, views=ids), xyz), points, views)
        _, distances, gradients = probe
    values = torch.cat([distances[None], gradients.T]).requires_grad_()
    reading = FieldLinearization(values, None, points=points)
    return reading._replace(latent_jacobian=jacobian, evaluate=evaluate_distances) if linearised else reading


def locate_canonical_points(
    shape: ShapeModel, canonical: Points, views: ViewIndices = None
) -> tuple[Points, FieldLinearization]:
    """Map `canonical` points to the subject, differentiably through the returned linearisation of the warp."""
    points = shape.from_canonical(canonical, views)
    warped, jacobian = shape.linearise_warp(points, views)
    values = warped.T.contiguous().requires_grad_()
    reading = FieldLinearization(values, jacobian, evaluate=lambda ids: shape.to_canonical(points, views)[ids].T)
    return points + canonical - reading.values.T, reading


def cauchy(errors: Tensor, scale: float | Tensor) -> Tensor:
    """Return the IRLS weight of the Cauchy loss, under which the influence of large `errors` tends to zero."""
    return 1 / (1 + (errors.detach() / scale).square())


def compute_pseudo_huber_weight(errors: Tensor, scale: float | Tensor) -> Tensor:
    """Return the IRLS weight of the pseudo-Huber loss, under which large `errors` have constant influence."""
    return cauchy(errors, scale).sqrt()
