"""IDR's geometry and colour networks. With a latent code, the geometry network is H3D-Net's prior."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from h3dnet.fields.sdf import Decoder

CENTRE, UNIT_MM = (0.0, -40.0, 0.0), 300.0  # The unit sphere of IDR and H3D-Net, in the head frame.
INITIAL_RADIUS, VIEW_FREQUENCIES = 0.6, 4
LINEAR_OFFSET = 0.1  # Shifts activations into the linear range of softplus.


@dataclass
class MlpSize:
    code: int
    width: int
    depth: int
    frequencies: int
    features: int = 0


def to_unit_sphere(points: Float[Tensor, "*n 3"]) -> Float[Tensor, "*n 3"]:
    return (points - points.new_tensor(CENTRE)) / UNIT_MM


def encode_fourier(vectors: Float[Tensor, "*n 3"], frequencies: int) -> Float[Tensor, "*n encoding"]:
    """Concatenate `vectors` with their sines and cosines at `frequencies` octaves."""
    phases = (vectors[..., None, :] * 2.0 ** torch.arange(frequencies, device=vectors.device)[:, None]).flatten(-2)
    return torch.cat([vectors, phases.sin(), phases.cos()], dim=-1)


class SdfMlp(Decoder):
    """Maps points to signed distances (both in mm) and colour features. Initialised as a sphere."""

    kind = "plain"

    def __init__(self, size: MlpSize) -> None:
        super().__init__()
        self.size, self._skip = size, size.depth // 2
        encoding_size, width = 3 + 6 * size.frequencies, size.width
        fan_ins = [encoding_size] + [width + encoding_size * (index == self._skip) for index in range(1, size.depth)]
        layers, last = [nn.Linear(fan_in, width) for fan_in in fan_ins], nn.Linear(width, 1 + size.features)
        with torch.no_grad():
            for index, layer in enumerate(layers):
                layer.weight.normal_(0, math.sqrt(2 / width))
                layer.bias.zero_()
                if index in (0, self._skip):
                    layer.weight[:, layer.in_features - encoding_size + 3 :] = 0
            last.weight.normal_(math.sqrt(math.pi / width), 1e-4)
            last.bias.fill_(-INITIAL_RADIUS)
        self.hidden, self.last = nn.ModuleList(map(weight_norm, layers)), weight_norm(last)
        # Equivalent to concatenating the code to the first and skip layers' inputs, but computed once per head.
        self.conditioning = nn.Parameter(torch.zeros(size.code, 2 * width))

    def forward(
        self, points: Float[Tensor, "*head n 3"], codes: Float[Tensor, "*head code"]
    ) -> tuple[Float[Tensor, "*head n"], Float[Tensor, "*head n feature"]]:
        biases = dict(zip((0, self._skip), (codes @ self.conditioning)[..., None, :].chunk(2, dim=-1), strict=True))
        hidden = encoded = encode_fourier(to_unit_sphere(points), self.size.frequencies)
        for index, layer in enumerate(self.hidden):
            if index == self._skip > 0:
                hidden = torch.cat([hidden, encoded], dim=-1) / math.sqrt(2)
            hidden = layer(hidden) + biases[index] if index in biases else layer(hidden)
            hidden = nn.functional.softplus(hidden, beta=100)
        outputs = self.last(hidden)
        return UNIT_MM * outputs[..., 0], outputs[..., 1:]

    def distances(self, points: Float[Tensor, "*head n 3"], codes: Float[Tensor, "*head code"]) -> Tensor:
        return self(points, codes)[0]

    @torch.no_grad()
    def expand_network(self, size: MlpSize) -> "SdfMlp":
        """Return a larger network of `size` for the same field. Weights from new units to old units start at zero."""
        larger, width, offset = SdfMlp(size), self.size.width, 0.0
        indices = [index + (index >= self._skip) * (larger._skip - self._skip) for index in range(self.size.depth)]
        sources = dict(zip([*indices, size.depth], [*self.hidden, self.last], strict=True))
        for index, layer in enumerate(cast(list[nn.Linear], [*larger.hidden, larger.last])):
            weight, bias, source = layer.weight.clone(), layer.bias, cast(nn.Linear | None, sources.get(index))
            rows = weight[:width].zero_()
            if source is None:  # An inserted layer is the identity on the old units, shifted by LINEAR_OFFSET.
                rows[:, :width] = torch.eye(width)
                bias[:width], offset = LINEAR_OFFSET - offset, LINEAR_OFFSET
            else:
                fan_in = width * bool(index)
                rows[:, :fan_in], rows[:, size.width * bool(index) :] = source.weight.tensor_split([fan_in], dim=1)
                divisor = math.sqrt(2) if index == larger._skip else 1
                bias[:width], offset = source.bias - offset / divisor * rows[:, :fan_in].sum(dim=1), 0.0
            layer.weight = weight
        larger.conditioning.view(-1, 2, size.width)[..., :width] = self.conditioning.view(-1, 2, width)
        return larger


def _build_relu_mlp(widths: list[int]) -> nn.Sequential:
    layers = [module for shape in pairwise(widths) for module in (weight_norm(nn.Linear(*shape)), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class FeatureMlp(nn.Module):
    """H3D-Net's colour feature network, which lets the prior model geometry only."""

    def __init__(self, width: int, depth: int, frequencies: int, features: int) -> None:
        super().__init__()
        self._frequencies, self.layers = frequencies, _build_relu_mlp([3 + 6 * frequencies, *[width] * depth, features])

    def forward(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, "n feature"]:
        return self.layers(encode_fourier(to_unit_sphere(points), self._frequencies))


class ColourMlp(nn.Module):
    """The neural renderer: the view-dependent colour of a surface point, in [-1, 1]."""

    def __init__(self, width: int, depth: int, features: int) -> None:
        super().__init__()
        self.layers = _build_relu_mlp([9 + 6 * VIEW_FREQUENCIES + features, *[width] * depth, 3])

    def forward(self, points: Tensor, normals: Tensor, directions: Tensor, features: Tensor) -> Float[Tensor, "n 3"]:
        encodings = to_unit_sphere(points), normals, encode_fourier(directions, VIEW_FREQUENCIES), features
        return self.layers(torch.cat(encodings, dim=1)).tanh()
