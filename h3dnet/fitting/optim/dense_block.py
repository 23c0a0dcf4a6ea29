"""The dense block of the normal equations: the latents and then the view parameters, which any point may depend on."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from h3dnet.fitting.readings import FieldLinearization, Quadratic
from h3dnet.geometry.head_frame import compute_face_radii
from h3dnet.runs.threads import parallel_map

BAND_SIZE, CHUNK_SIZE = 96, 768


class Term(NamedTuple):
    """The gradient and Gauss-Newton Hessian of the cost with respect to a linearisation's values, at each point."""

    reading: FieldLinearization
    gradient: Float[Tensor, "part n"]
    hessian: Float[Tensor, "part part n"]

    @classmethod
    def from_linearization(cls, reading: FieldLinearization) -> "Term":
        values = reading.values
        return cls(reading, torch.zeros_like(values), values.new_zeros(len(values), *values.shape))


class _Chunk(NamedTuple):
    """Neighbouring points of one term, which depend on a subset of the unknowns."""

    term_index: int
    points: Int[Tensor, " n"]
    unknowns: Int[Tensor, " unknown"]
    jacobian: Float[Tensor, "n row unknown"]
    hessian: Float[Tensor, "unknown unknown"]


class DenseBlock:
    def __init__(self, terms: Sequence[Term], prior: Quadratic, latent_count: int) -> None:
        """`terms` must list the SDF terms first. `active_indices` indexes their concatenated points."""
        sizes, self._prior = (latent_count, len(prior.gradient) - latent_count), prior
        self._latent_count = latent_count
        self.term_indices = [_find_active_points(term, sizes) for term in terms]
        splits = [(term, points) for term, rows in enumerate(self.term_indices) for points in rows.split(CHUNK_SIZE)]
        self._chunks = parallel_map(lambda split: _build_chunk(terms, *split, sizes), [s for s in splits if len(s[1])])
        hessian, self._gradient = torch.zeros_like(prior.hessian, dtype=torch.float32), prior.gradient.clone()
        for index, points, unknowns, jacobian, product in self._chunks:
            hessian.view(-1).index_add_(0, (len(hessian) * unknowns[:, None] + unknowns).view(-1), product.view(-1))
            if terms[index].reading.points is None:
                self._gradient[unknowns] += terms[index].gradient[:, points].T.flatten() @ jacobian.flatten(0, 1)
        self._hessian = hessian.triu() + hessian.triu(1).T
        self._sdf_chunks = [chunk for chunk in self._chunks if terms[chunk.term_index].reading.points is not None]
        starts = [0, *accumulate(term.gradient.shape[1] for term in terms)]
        indices = (starts[chunk.term_index] + chunk.points for chunk in self._sdf_chunks)
        self.active_indices = torch.cat([hessian.new_zeros(0).long(), *indices])

    def factorise_hessian(self, regularisation: float, latent_damping: float) -> None:
        # Regularising the prior would freeze a shared focal length, whose views it couples stiffly.
        hessian = self._prior.hessian + (self._hessian + regularisation * self._hessian.diag().diag())
        hessian.diagonal()[: self._latent_count] += latent_damping
        self._factors = torch.linalg.lu_factor_ex(hessian)[:2]

    def solve_update(self, rhs: Float[Tensor, " active"], with_gradient: bool) -> Float[Tensor, " unknown"]:
        """Solve for the update, given d(cost)/d(SDF) at `active_indices` and optionally the other terms' gradient."""
        total, segments = self._gradient * with_gradient, rhs.split([len(chunk.points) for chunk in self._sdf_chunks])
        for chunk, segment in zip(self._sdf_chunks, segments, strict=True):
            total.index_add_(0, chunk.unknowns, (segment @ chunk.jacobian[:, 0]).double())
        return -torch.linalg.lu_solve(*self._factors, total[:, None])[:, 0].float()

    def compute_sdf_change(self, step: Float[Tensor, " unknown"]) -> Float[Tensor, " active"]:
        return torch.cat([step[:0], *(chunk.jacobian[:, 0] @ step[chunk.unknowns] for chunk in self._sdf_chunks)])

    def iter_value_changes(self, steps: Sequence[Tensor]) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield a term's index, some of its points, and the linear change of their values under that term's step."""
        for index, points, unknowns, jacobian, _ in self._chunks:
            yield index, points, (jacobian @ steps[index][unknowns]).T


def _count_rows(reading: FieldLinearization) -> int:
    return reading.latent_jacobian.shape[1] if isinstance(reading.latent_jacobian, Tensor) else 1


def _find_active_points(term: Term, sizes: tuple[int, int]) -> Int[Tensor, " n"]:
    """Return the points whose cost depends on the unknowns, sorted by distance from the face for locality."""
    reading = term.reading
    depends = any(jacobian is not None and size for jacobian, size in zip(reading[1:3], sizes, strict=True))
    indices = (term.hessian.diagonal()[:, : _count_rows(reading)].any(dim=1) & depends).nonzero()[:, 0]
    return indices if reading.points is None else indices[compute_face_radii(reading.points[indices]).argsort()]


def _build_chunk(terms: Sequence[Term], index: int, points: Tensor, sizes: tuple[int, int]) -> _Chunk:
    blocks, unknowns, rows = [], [], _count_rows(terms[index].reading)
    for source, size, start in zip(terms[index].reading[1:3], sizes, (0, sizes[0]), strict=True):
        if source is not None and size:
            block = (source(points) if callable(source) else source[points])[..., :size].flatten(0, 1)
            nonzero = ((block.amax(dim=0) != 0) | (block.amin(dim=0) != 0)).nonzero()[:, 0]
            blocks.append(block.gather(1, nonzero.expand(len(block), -1)))
            unknowns.append(start + nonzero)
    columns, weights = torch.cat(blocks, dim=1).T, terms[index].hessian[:rows, :rows, points].permute(2, 0, 1)
    jacobian = columns.T.unflatten(0, (-1, rows))
    weighted = (weights * jacobian if rows == 1 else weights @ jacobian).flatten(0, 1)
    hessian = columns.new_zeros(len(columns), len(columns))
    for start in range(0, len(columns), BAND_SIZE):  # The product is symmetric, so skip the bands below the diagonal.
        hessian[start : start + BAND_SIZE, start:] = columns[start : start + BAND_SIZE] @ weighted[:, start:]
    return _Chunk(index, points, torch.cat(unknowns), jacobian, hessian)
