"""The dense predictor's decoder: per pixel, a part, canonical coordinates and a normal, with their uncertainties."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from h3dnet.geometry.parts import Part
from h3dnet.predictors.backbone import FEATURE_COUNT
from h3dnet.runs import limits
from h3dnet.runs.files import wrap_read_errors
from h3dnet.runs.settings import parse_config
from h3dnet.runs.tensor_files import read_weights, write_tensors

IMAGE_SIZE, PART_STRIDE, GEOMETRY_STRIDE = 336, 2, 4
COORDINATE_SCALE_MM, INITIAL_SIGMAS = 60.0, (20.0, 0.3)
FILE_FORMAT = "predictor"


class DenseOutput(NamedTuple):
    logits: Float[Tensor, "batch part y x"]  # At PART_STRIDE. The other maps are at GEOMETRY_STRIDE.
    canonical: Float[Tensor, "batch 3 y x"]  # Points of the mean head, in mm.
    normals: Float[Tensor, "batch 3 y x"]  # Unit vectors with the camera's axes.
    sigmas: Float[Tensor, "batch 2 y x"]  # The expected length of the error of `canonical` and of `normals`.


@dataclass(frozen=True)
class DecoderSize:
    width: int  # Channels at the backbone's resolution. They halve at each of the finer levels.
    depth: int  # Residual blocks at the backbone's resolution.


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        nn.init.zeros_(self.second.weight)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self.first(features).relu_())


class DenseDecoder(nn.Module):
    """Upsamples the backbone's features. Skip connections from the image locate edges within a patch."""

    def __init__(self, size: DecoderSize) -> None:
        super().__init__()
        self.size, widths = size, [size.width, size.width // 2, size.width // 4, 16]
        self.projection, self.context = nn.Conv2d(FEATURE_COUNT, widths[0], 1), nn.Linear(widths[0], widths[0])
        self.trunk = nn.Sequential(*(_ResidualBlock(widths[0]) for _ in range(size.depth)))
        self.reductions = nn.ModuleList([nn.Conv2d(widths[0], 4 * widths[1], 1), nn.Conv2d(widths[1], widths[2], 1)])
        self.reductions.append(nn.Conv2d(widths[2], widths[3], 1))
        self.skips = nn.ModuleList([nn.Conv2d(3, widths[3], 4, 2, 1), nn.Conv2d(widths[3], widths[2], 4, 2, 1)])
        self.blocks = nn.ModuleList(map(_ResidualBlock, widths[1:]))
        self.part_head, self.geometry_head = nn.Conv2d(widths[3], len(Part), 1), nn.Conv2d(widths[2], 8, 1)

    def forward(self, features: Tensor, pixels: Tensor) -> DenseOutput:
        fine_skip = self.skips[0](pixels).relu_()
        medium_skip = self.skips[1](fine_skip)
        coarse = self.projection(features)
        coarse = self.trunk(coarse + self.context(coarse.relu().mean(dim=(2, 3)))[..., None, None])
        coarse = self.blocks[0](functional.pixel_shuffle(self.reductions[0](coarse), 2))
        medium = self.blocks[1](_resize_like(self.reductions[1](coarse), medium_skip) + medium_skip)
        fine = self.blocks[2](_resize_like(self.reductions[2](medium), fine_skip) + fine_skip)
        with torch.autocast(pixels.device.type, enabled=False):  # bfloat16 would round coordinates to 0.5 mm.
            canonical, normals, log_sigmas = self.geometry_head(medium.float()).split([3, 3, 2], dim=1)
        sigmas = log_sigmas.clamp(-6, 3).exp() * log_sigmas.new_tensor(INITIAL_SIGMAS)[:, None, None]
        normals = normals * (normals.square().sum(dim=1, keepdim=True) + 1e-6).rsqrt()
        return DenseOutput(self.part_head(fine).float(), COORDINATE_SCALE_MM * canonical, normals, sigmas)

    def to_file(self, path: Path, metadata: Mapping[str, Any]) -> None:
        weights = {name: tensor.half() for name, tensor in self.state_dict().items()}
        write_tensors(path, weights, {"format": FILE_FORMAT, "network": asdict(self.size), "card": metadata})

    @classmethod
    def from_file(cls, path: Path) -> "DenseDecoder":
        weights, header = read_weights(path, FILE_FORMAT)
        with wrap_read_errors(path, f"an h3dnet {FILE_FORMAT}"), torch.random.fork_rng(devices=[]):
            limits.LAYER.check_size(max(header["network"].values()), "The network")
            (decoder := cls(parse_config(DecoderSize, header["network"]))).load_state_dict(weights)
        return decoder.requires_grad_(False)


def _resize_like(features: Tensor, reference: Tensor) -> Tensor:
    return functional.interpolate(features, reference.shape[2:], mode="bilinear")
