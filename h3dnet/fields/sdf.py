"""The signed distance field (SDF) interface, and its evaluation in chunks."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, ClassVar, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from h3dnet.runs.threads import parallel_map

Sdf = Callable[[Float[Tensor, "n 3"]], Float[Tensor, " n"]]
"""A function from points to signed distances, negative inside."""

CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 1 << 14, 1 << 20  # A CPU chunk's intermediate values fit in the cache.


class SdfSamples(NamedTuple):
    """A field's value and gradient at fixed points."""

    points: Float[Tensor, "n 3"]
    distances: Float[Tensor, " n"]
    gradients: Float[Tensor, "n 3"]


def split_chunks(points: Tensor) -> tuple[Tensor, ...]:
    return points.split(CPU_CHUNK_SIZE if points.device.type == "cpu" else GPU_CHUNK_SIZE)


def map_chunks(function: Callable[..., Sequence[Tensor]], points: Tensor, *extras: Tensor | None) -> list[Tensor]:
    """Apply `function` in chunks and concatenate its results. Each of `extras` is None or has one row per point."""
    columns = (repeat(None) if tensor is None else split_chunks(tensor) for tensor in (points, *extras))
    results = parallel_map(lambda tensors: function(*tensors), zip(*columns, strict=False))
    return [torch.cat(tensors) if len(tensors) > 1 else tensors[0] for tensors in zip(*results, strict=True)]


@torch.no_grad()
def evaluate_sdf(sdf: Sdf, points: Float[Tensor, "*n 3"]) -> Float[Tensor, " *n"]:
    """Return the distances at `points`, in chunks to bound memory use."""
    return torch.cat(parallel_map(sdf, split_chunks(points.reshape(-1, 3)))).view(points.shape[:-1])


@torch.enable_grad()
def sample_sdf(sdf: Sdf, points: Float[Tensor, "n 3"], differentiable: bool = False) -> SdfSamples:
    """Return distances and gradients. If `differentiable`, both retain their graph to the parameters of `sdf`."""

    def evaluate_chunk(chunk: Tensor) -> SdfSamples:
        distances = sdf(chunk.requires_grad_())
        (gradients,) = torch.autograd.grad(distances.sum(), chunk, create_graph=differentiable)
        return SdfSamples(chunk.detach(), distances if differentiable else distances.detach(), gradients)

    points = points.detach()
    return evaluate_chunk(points) if differentiable else SdfSamples(*map_chunks(evaluate_chunk, points))


def project_to_surface(sdf: Sdf, points: Float[Tensor, "n 3"], iterations: int = 3) -> Float[Tensor, "n 3"]:
    for _ in range(iterations):
        _, distances, gradients = sample_sdf(sdf, points)
        points = points - distances[:, None] * torch.nn.functional.normalize(gradients, dim=1)
    return points


class Decoder(nn.Module):
    kind: ClassVar[str]  # The network type's name in files and settings.
    size: Any

    def distances(self, points: Float[Tensor, "*head n 3"], codes: Float[Tensor, "*head code"]) -> Tensor:
        raise NotImplementedError

    def make_sdf(self, code: Float[Tensor, " code"]) -> Sdf:
        return lambda points: self.distances(points, code)

    @torch.enable_grad()
    def linearise_sdf(self, points: Float[Tensor, "n 3"], code: Tensor) -> tuple[Tensor, Float[Tensor, "n code"]]:
        """Return the distances at `points`, and their Jacobian with respect to `code`."""
        codes = code.expand(len(points), -1).detach().requires_grad_()
        distances = self.distances(points[:, None], codes)[:, 0]
        return distances.detach(), torch.autograd.grad(distances.sum(), codes)[0]
