"""The frozen prior's MLP, precomputed on a lattice. Interpolation is ten times faster and accurate to 0.05 mm."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import embedding_bag

from h3dnet.fields.head import HeadNetwork
from h3dnet.fields.spline import Spline
from h3dnet.geometry.box import Box
from h3dnet.geometry.head_frame import BOUNDS
from h3dnet.geometry.stretch import LatticeStretch
from h3dnet.runs.threads import parallel_map

CORE_BOX, CHUNK_SIZE = Box((-80.0, -80.0, -20.0), (80.0, 90.0, 130.0)), 2048


class BakedMlp:
    """The last layer is linear, so one lattice of features is valid for every latent code."""

    def __init__(
        self, network: HeadNetwork, blend_weight: Callable[[Tensor], Tensor], cell_mm: float, doubling_mm: float
    ) -> None:
        """The outputs blend two codes. `blend_weight` maps points to the weight of the second code."""
        self.network, self._stretch = network, LatticeStretch(CORE_BOX, doubling_mm)
        self._lattice = Spline(self._stretch.to_lattice_box(BOUNDS), cell_mm).to(network.mean.device)
        nodes = self._stretch.to_space(self._lattice.compute_nodes().view(-1, 3))
        self._features = nodes.new_empty(len(nodes), network.size.width + 1)
        chunks = zip(self._features.split(CHUNK_SIZE), nodes.split(CHUNK_SIZE), strict=True)
        parallel_map(lambda chunk: chunk[0].copy_(network.compute_features(chunk[1]).detach()), chunks)
        self._blend_weights = blend_weight(nodes)
        self.set_codes(nodes.new_zeros(2, network.size.code))

    @torch.no_grad()
    def set_codes(self, codes: Float[Tensor, "2 code"]) -> None:
        base, other = (self.network.compute_readout(codes).mT.flatten(0, 1) @ self._features.T).chunk(2)
        outputs = torch.lerp(base, other, self._blend_weights).reshape(-1, *self._lattice.coefficients.shape)
        self._coefficients = Spline.prefilter_coefficients(outputs).contiguous()

    def sample_outputs(self, points: Float[Tensor, "n 3"], count: int | None = None) -> Float[Tensor, "n output"]:
        """Return the first `count` outputs for the codes last passed to `set_codes`."""
        return self._lattice.sample_values(self._coefficients[:count], self._stretch.to_lattice(points)).T

    def sample_features(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n feature"]:
        taps = self._lattice.compute_taps(self._stretch.to_lattice(points))
        # Quadratic Lagrange weights interpolate the nodes, whereas B-spline weights would smooth them.
        x, y, z = (taps.weights + points.new_tensor([-0.125, 0.25, -0.125])).unbind(dim=1)
        weights = (x[:, :, None] * y[:, None]).view(-1, 9, 1) * z[:, None]
        indices = taps.rows[..., None] + torch.arange(3).to(taps.rows)
        return embedding_bag(indices.flatten(1), self._features, per_sample_weights=weights.flatten(1), mode="sum")
