"""The normal equations of a `Problem`: a Schur complement on the dense block, and conjugate gradients on the grids."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from h3dnet.errors import FitError
from h3dnet.fields.spline import Spline
from h3dnet.fitting.optim.dense_block import DenseBlock
from h3dnet.fitting.optim.grid_system import Grid, GridSystem, Jets, multiply_blocks
from h3dnet.fitting.optim.problem import Problem
from h3dnet.prior.detail import Detail
from h3dnet.runs.threads import parallel_map


class Update(NamedTuple):
    latents: Tensor
    view_parameters: Tensor
    grids: Tensor
    grid_jets: Jets
    """The change of the SDF and its gradient that `grids` causes, at the points with non-zero curvature."""


class NormalEquations:
    def __init__(self, problem: Problem, detail: Detail | None) -> None:
        self._problem, self._terms = problem, problem.terms
        if not all(tensor.sum().isfinite() for term in self._terms for tensor in term[1:]):
            raise FitError("The fit diverged: its losses are no longer finite.")
        self._dense = DenseBlock(self._terms, problem.prior, problem.latent_count)
        sdf_terms = [(term.reading.points, *term[1:]) for term in self._terms if term.reading.points is not None]
        points, gradient, hessian = map(torch.cat, zip(*sdf_terms, strict=True), (0, -1, -1))
        has_curvature = hessian.diagonal().any(dim=1)
        self._indices = indices = has_curvature.nonzero()[:, 0]
        self._active = (has_curvature.cumsum(0) - 1)[self._dense.active_indices]
        self._gradient = gradient.T[indices].contiguous()
        self._hessian = hessian.flatten(0, 1).T[indices].contiguous().view(-1, 4, 4)
        self._sdf_rows, self.grids = self._hessian[self._active, 0], None
        if detail and problem.grids:
            splines, amplitudes = cast(list[Spline], detail.grids), detail.compute_amplitudes(points := points[indices])
            grids = parallel_map(lambda level: Grid(splines[level], points, amplitudes[level]), problem.grids)
            self.grids = GridSystem(grids, self._gradient)

    def solve_update(self, regularisation: float, damping: float, cg_iterations: int) -> Update:
        self._dense.factorise_hessian(regularisation, damping)
        step, jets = self._gradient.new_zeros(0), torch.zeros_like(self._gradient)
        if grids := self.grids:
            rhs = -grids.apply_transpose(self._eliminate_dense(jets, True)[0]) - grids.get_coefficients()
            diagonal = 1 + grids.apply_transpose(self._hessian.diagonal(dim1=1, dim2=2).contiguous(), squared=True)
            step = solve_conjugate_gradients(partial(self._multiply_schur, grids), rhs, diagonal, cg_iterations)
            jets = grids.compute_jets(step)
        latents, view_parameters = self._eliminate_dense(jets, True)[1].tensor_split([self._problem.latent_count])
        return Update(latents, view_parameters, step, jets)

    def evaluate_update(self, update: Update) -> tuple[float, float]:
        """Return the change of the cost, and the mean displacement in mm of the points that have residuals.

        The shape must already hold the updated latents: it is evaluated, and not approximated by its linearisation.
        """
        step, prior = torch.cat([update.latents, update.view_parameters]).double(), self._problem.prior
        total = step @ (prior.gradient + prior.hessian @ step / 2)
        if self.grids:  # The field is linear in the grids.
            total += update.grids @ (self.grids.get_coefficients() + update.grids / 2)
        sizes = [term.gradient.shape[1] for term in self._terms]
        jets = update.grid_jets.new_zeros(sum(sizes), 4).index_copy_(0, self._indices, update.grid_jets).T
        changes = jets.split(sizes, dim=1)
        latent_step = pad(update.latents, (0, len(update.view_parameters)))
        steps = [step.float() - (latent_step if term.reading.evaluate else 0) for term in self._terms]
        for index, points, change in self._dense.iter_value_changes(steps):
            changes[index][: len(change), points] += change
        for term, change, points in zip(self._terms, changes, self._dense.term_indices, strict=True):
            if term.reading.evaluate and len(update.latents) and len(points):
                values = term.reading.evaluate(points)
                change[: len(values), points] += values - term.reading.values[: len(values), points]
            change = change[: len(term.gradient)]
            costs = (change * (term.gradient + (term.hessian * change).sum(dim=1) / 2)).sum(dim=0)
            # A reweighted quadratic only bounds the robust cost, so an increase passes through a pseudo-Huber kernel.
            total += (costs.clamp(max=0) + 2 * ((1 + costs.clamp(min=0)).sqrt() - 1)).sum()
        return float(total), float(jets[0].abs().sum() / jets[0].count_nonzero().clamp(min=1))

    def _multiply_schur(self, grids: GridSystem, vector: Tensor) -> Tensor:
        return grids.apply_transpose(self._eliminate_dense(grids.compute_jets(vector), False)[0]) + vector

    def _eliminate_dense(self, jets: Jets, with_gradient: bool) -> tuple[Jets, Tensor]:
        """Return each point's gradient after a change of `jets` and the optimal dense update, and that update."""
        multiply_blocks(len(jets), self._hessian, jets, gradient := torch.empty_like(jets))
        gradient = gradient + self._gradient if with_gradient else gradient
        step = self._dense.solve_update((active := gradient.index_select(0, self._active))[:, 0], with_gradient)
        active += self._sdf_rows * self._dense.compute_sdf_change(step)[:, None]
        return gradient.index_copy_(0, self._active, active), step


def solve_conjugate_gradients(
    multiply: Callable[[Tensor], Tensor], rhs: Tensor, diagonal: Tensor, iterations: int
) -> Tensor:
    """Approximately solve a positive definite system, with its `diagonal` as the Jacobi preconditioner."""
    solution, residual = torch.zeros_like(rhs), rhs.clone()
    direction = residual / diagonal
    norm = residual @ direction
    for _ in range(iterations):
        product = multiply(direction)
        step_length = norm / (direction @ product).clamp(min=1e-30)
        solution.addcmul_(step_length, direction)
        residual.addcmul_(-step_length, product)
        preconditioned = residual / diagonal
        previous_norm, norm = norm, residual @ preconditioned
        direction = preconditioned.addcmul_(norm / previous_norm.clamp(min=1e-30), direction)
    return solution
