"""Validation of losses. A loss that violates these conditions would silently produce an incorrect step."""

from collections.abc import Iterator
from dataclasses import is_dataclass

import torch
from torch import Tensor

from h3dnet.errors import InputError
from h3dnet.fitting.readings import Residuals

VIOLATION = "breaks the one-point rule"


def validate_residuals(name: str, loss: object) -> Residuals:
    """Require one column per point of `loss.reading`, and no dependence on any other linearisation."""
    if not isinstance(loss, Residuals):
        raise InputError(f"The loss {name} must return Residuals or None, got {type(loss).__name__}.")
    values, inputs = loss.values, loss.reading.values
    if values.ndim != 2 or values.shape[1] != inputs.shape[1]:
        detail = f"its residuals have shape {tuple(values.shape)}, expected (any, {inputs.shape[1]})"
        raise InputError(f"The loss {name} {VIOLATION}: {detail}.")
    if set(map(id, _find_leaves(values))) != {id(inputs)}:
        raise InputError(f"The loss {name} {VIOLATION}: Residuals.values must depend on Residuals.reading only.")
    return loss


def validate_one_point_rule(name: str, values: Tensor, inputs: Tensor, jacobians: Tensor) -> None:
    """Require that randomly scaling each residual scales only the Jacobian of that residual's point."""
    generator = torch.Generator().manual_seed(0)
    row_scales, point_scales = (1 + torch.rand(size, generator=generator).to(values) for size in values.shape)
    (actual,) = torch.autograd.grad(values, inputs, row_scales[:, None] * point_scales, retain_graph=True)
    errors = actual - point_scales * torch.tensordot(row_scales, jacobians, 1)
    magnitudes = jacobians.abs().sum(dim=(0, 1))
    if (errors.abs() > 0.01 * magnitudes + 1e-5 * magnitudes.mean()).any():
        raise InputError(f"The loss {name} {VIOLATION}: a residual depends on other points. Detach those points.")


def get_tensor_versions(samples: object) -> dict[int, int]:
    """Map the id of every tensor in `samples` to its in-place modification counter."""
    if isinstance(samples, Tensor):
        return {id(samples): samples._version}
    children = samples if isinstance(samples, tuple) else [*vars(samples).values()] if is_dataclass(samples) else ()
    return {key: count for child in children for key, count in get_tensor_versions(child).items()}


def _find_leaves(values: Tensor) -> Iterator[Tensor]:
    stack, visited = [values.grad_fn], set()
    while stack:
        if (node := stack.pop()) is not None and node not in visited:
            visited.add(node)
            stack += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
