"""Levenberg-Marquardt: step acceptance, damping and termination.

The field is linear in the grids, so only the latents are damped. They are whitened, so the damping term is a multiple
of the identity (Levenberg, 1944), which restrains the directions that the images determine least.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from h3dnet.fitting.optim.normal_equations import NormalEquations
from h3dnet.fitting.optim.problem import Problem
from h3dnet.fitting.state import FitState

DAMPING_FACTOR, MAX_DAMPING = 10, 1e9
Termination = Literal["converged", "no_progress", "max_steps"]


@dataclass(frozen=True)
class SolverSummary:
    """Of one stage. Each step finds new correspondences and weights, so costs are comparable only approximately."""

    accepted_steps: int = 0
    rejected_steps: int = 0
    termination: Termination = "max_steps"
    initial_cost: float = 0.0
    final_cost: float = 0.0
    last_step_mm: float = 0.0
    damping: float = 0.0


@dataclass
class LevenbergMarquardt:
    cg_iterations: int
    regularisation: float
    """The fraction that is added to the Hessian's diagonal, so that rounding errors cannot make it indefinite."""
    tolerance: float
    """A stage has converged when a step moves the surface by less than this fraction of the sample spacing."""

    @torch.no_grad()
    def run_step(
        self, problem: Problem, state: FitState, summary: SolverSummary, spacing_mm: float
    ) -> tuple[FitState, SolverSummary]:
        """Increase the damping until an update reduces the cost of `problem`, and apply that update."""
        shape, cost = state.shape, float(sum(problem.costs.values()))
        equations, latents = NormalEquations(problem, shape.detail), shape.latents.clone()
        damping = summary.damping / DAMPING_FACTOR
        summary = replace(summary, initial_cost=summary.initial_cost or cost, final_cost=cost)
        while damping < MAX_DAMPING:
            update = equations.solve_update(self.regularisation, damping, self.cg_iterations)
            if problem.latent_count:
                shape.apply_update(update.latents)
            cost_change, step_mm = equations.evaluate_update(update)
            if cost_change <= 0:
                break
            shape.latents.copy_(latents)
            shape.apply_update(torch.zeros_like(latents))
            summary = replace(summary, rejected_steps=summary.rejected_steps + 1)
            damping = DAMPING_FACTOR * max(damping, 1)
        else:
            return state, replace(summary, termination="no_progress")
        if equations.grids:
            equations.grids.apply_update(update.grids)
        if len(update.view_parameters):
            parameters = state.views.parameters.add_step(update.view_parameters)
            state = replace(state, views=replace(state.views, parameters=parameters))
        termination: Termination = "converged" if step_mm < self.tolerance * spacing_mm else "max_steps"
        counts = summary.accepted_steps + 1, summary.rejected_steps
        return state, SolverSummary(*counts, termination, summary.initial_cost, cost + cost_change, step_mm, damping)
