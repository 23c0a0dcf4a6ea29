"""The least-squares problem of one step: residuals with their correspondences and robust weights held constant.

Each residual depends on the field at one point, so one backward pass per row of residuals gives every point's gradient
and Gauss-Newton Hessian. The field's Jacobians map those to its parameters, which have a standard normal prior.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from h3dnet.fitting.loss_checks import validate_one_point_rule, validate_residuals
from h3dnet.fitting.optim.dense_block import Term
from h3dnet.fitting.readings import FieldLinearization, Quadratic, Residuals


class Problem:
    def __init__(self, latents: Tensor, latent_weight: float, view_prior: Quadratic | None, grids: list[int]) -> None:
        """The unknowns are `latents`, the view parameters if they have a prior, and the residual grids in `grids`."""
        self.latent_count, self.grids = len(latents), grids
        self.costs = {"latent": latent_weight * latents.square().sum() / 2}
        precisions = torch.full_like(latents, latent_weight, dtype=torch.float64)
        self.prior = Quadratic(precisions.diag(), precisions * latents)
        if view_prior:
            hessian = torch.block_diag(self.prior.hessian, view_prior.hessian)
            self.prior = Quadratic(hessian, torch.cat([self.prior.gradient, view_prior.gradient]))
        empty = FieldLinearization(latents.new_zeros(4, 0), None, points=latents.new_zeros(0, 3))
        self._terms = {id(empty): Term.from_linearization(empty)}

    @property
    def terms(self) -> list[Term]:
        """The terms on the SDF, followed by the others."""
        return sorted(self._terms.values(), key=lambda term: term.reading.points is None)

    def add_loss(self, name: str, weight: float, loss: Residuals | Quadratic, skip_checks: bool = False) -> None:
        """`skip_checks` saves the backward pass that validates the one-point rule."""
        if isinstance(loss, Quadratic):
            padding = (self.latent_count, len(self.prior.gradient) - self.latent_count - len(loss.gradient))
            self.prior.hessian.add_(pad(loss.hessian, 2 * padding), alpha=weight)
            self.prior.gradient.add_(pad(loss.gradient, padding), alpha=weight)
            self.costs[name] = weight * loss.gradient.new_tensor(loss.value).float()
            return
        values, reading = validate_residuals(name, loss)
        self.costs[name] = weight * values.detach().square().sum() / 2
        term = self._terms.get(id(reading)) or self._terms.setdefault(id(reading), Term.from_linearization(reading))
        values, jacobians = weight**0.5 * values, list[Tensor]()
        for row in values.unbind():
            jacobians += torch.autograd.grad(row.sum(), reading.values, retain_graph=True)
            term.gradient.addcmul_(jacobians[-1], row.detach())
            term.hessian.addcmul_(jacobians[-1][:, None], jacobians[-1])
        if not skip_checks:
            validate_one_point_rule(name, values, reading.values, torch.stack(jacobians))
