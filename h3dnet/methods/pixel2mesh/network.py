"""An image encoder and three graph convolution blocks that deform a mesh from coarse to fine."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, pairwise
from typing import NamedTuple, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import conv2d, grid_sample, normalize, relu

from h3dnet.geometry.cameras import Cameras
from h3dnet.methods.pixel2mesh.crops import CHANNELS, Crops
from h3dnet.methods.pixel2mesh.graph import Graph
from h3dnet.runs.devices import use_reduced_precision

BLOCK_COUNT = 3
ENCODER_WIDTHS, POOLED_WIDTH, VIEW_WIDTH = (16, 32, 64, 96), 12, 32


@dataclass
class Pixel2MeshSize:
    initial: str  # The name of the initial mesh.
    vertices: int  # Vertex count of the initial mesh. Every unpooling multiplies it by about four.
    width: int
    depth: int  # Residual pairs of graph convolutions per block.
    residual: bool
    unpooling: bool  # If false, every block operates on the finest mesh.


class Deformation(NamedTuple):
    graph: Graph
    input_vertices: Float[Tensor, "vertex 3"]
    vertices: Float[Tensor, "vertex 3"]


class Convolution(nn.Linear):
    """A 2D convolution with a square kernel, stored as a matrix because Muon requires 2D parameters."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__(in_channels * kernel_size * kernel_size, out_channels)
        nn.init.kaiming_normal_(self.weight)
        self._kernel_size, self._stride, self._padding = kernel_size, stride, (kernel_size - stride) // 2

    def forward(self, features: Tensor) -> Tensor:
        kernel = self.weight.view(self.out_features, self._kernel_size, self._kernel_size, -1).permute(0, 3, 1, 2)
        return conv2d(features, kernel, self.bias, self._stride, self._padding)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scales = nn.ModuleList(
            nn.Sequential(Convolution(in_width, width, 4, 2), nn.ReLU(), Convolution(width, width, 3), nn.ReLU())
            for in_width, width in pairwise((CHANNELS, *ENCODER_WIDTHS))
        )
        self.taps = nn.ModuleList(Convolution(width, POOLED_WIDTH, 1) for width in ENCODER_WIDTHS)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the normalised `pixels`, followed by feature maps at four scales."""
        feature_maps = [pixels / 127.5 - 1]
        hidden = feature_maps[0].contiguous(memory_format=torch.channels_last)
        for stage, projection in zip(self.scales, self.taps, strict=True):
            with use_reduced_precision(pixels.device):
                hidden = stage(hidden)
                feature_maps.append(projection(hidden).float())
        return feature_maps


class Block(nn.Module):
    def __init__(self, config: Pixel2MeshSize, graph: Graph) -> None:
        super().__init__()
        self.graph, self._residual = graph, config.residual
        self.each_view = nn.Linear(CHANNELS + POOLED_WIDTH * len(ENCODER_WIDTHS) + 4, VIEW_WIDTH)
        self.first, self.whole = nn.Linear(3 * VIEW_WIDTH + 6, config.width), nn.Linear(config.width, config.width)
        self.identities = nn.Parameter(torch.zeros(len(graph.spacings), config.width))
        self.hidden = nn.ModuleList(nn.Linear(2 * config.width, config.width) for _ in range(2 * config.depth))
        self.last = nn.Linear(config.width, 3)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, pyramid: list[Tensor], cameras: Cameras, vertices: Tensor, skip: Tensor) -> tuple[Tensor, Tensor]:
        """Return the deformed `vertices` and their features. `skip` holds the previous block's features."""
        points = vertices.detach()
        normals, directions = self.graph.compute_normals(points), normalize(cameras.centres[:, None] - points, dim=2)
        cosines = (directions * normals).sum(dim=2, keepdim=True)
        pooled = torch.cat([pool_features(pyramid, cameras, points), directions.mT, cosines.mT], dim=1).mT
        with use_reduced_precision(points.device):
            fused = pool_views(relu(self.each_view(pooled)))
            features = self.first(torch.cat([fused, (points / 100).to(fused), normals.to(fused)], dim=1))
            features = features + (self.identities + skip).to(features)
            features = features + self.whole(relu(features).mean(dim=0))
            for pair in batched(self.hidden, 2, strict=True):
                update = features
                for convolution in pair:  # Each combines a vertex's features with the mean of its neighbours'.
                    update = relu(update)
                    update = convolution(torch.cat([update, self.graph.average_neighbours(update)], dim=1))
                features = features + update if self._residual else update
        features = features.float()
        return vertices + self.graph.spacings / 4 * self.last(features), features


class Pixel2Mesh(nn.Module):
    def __init__(self, config: Pixel2MeshSize, vertices: Float[Tensor, "n 3"], faces: Int[Tensor, "face 3"]) -> None:
        """`vertices` and `faces` define the initial mesh."""
        super().__init__()
        self.size, self.encoder = config, Encoder()
        self.vertices, self.faces = nn.Buffer(vertices), nn.Buffer(faces)
        graphs = [Graph(vertices, faces)]
        while len(graphs) < BLOCK_COUNT:
            vertices = graphs[-1].unpool_vertices(vertices)
            graphs.append(Graph(vertices, graphs[-1].subdivide_faces()))
        self.graphs = nn.ModuleList(graphs)
        self.blocks = nn.ModuleList(Block(config, graph if config.unpooling else graphs[-1]) for graph in graphs)

    def forward(self, crops: Crops) -> list[Deformation]:
        feature_maps, deformations = self.encoder(crops.pixels), []
        vertices: Tensor = self.vertices
        features, graphs = vertices.new_zeros(len(vertices), self.size.width), iter(cast(list[Graph], self.graphs))
        for block in cast(list[Block], self.blocks):
            while len(vertices) < len(block.identities):
                graph = next(graphs)
                vertices, features = graph.unpool_vertices(vertices), graph.unpool_vertices(features)
            deformed, features = block(feature_maps, crops.cameras, vertices, features)
            deformations.append(Deformation(block.graph, vertices, deformed))
            vertices = deformed
        return deformations


def pool_features(
    feature_maps: Sequence[Float[Tensor, "view channel height width"]], cameras: Cameras, vertices: Float[Tensor, "n 3"]
) -> Float[Tensor, "view feature n"]:
    """Sample bilinearly at the projected `vertices`; return zero outside the image or behind the camera.

    `feature_maps[0]` has the resolution of `cameras`; the others cover the same image at lower resolutions.
    """
    pixels, depths = cameras.project_points(vertices)
    grid = (2 * pixels + 1) / pixels.new_tensor(feature_maps[0].shape[:1:-1]) - 1
    grid = torch.where(depths[..., None] > 0, grid.clamp(-3, 3), 3)[:, None]
    return torch.cat([grid_sample(level, grid, align_corners=False)[:, :, 0] for level in feature_maps], dim=1)


def pool_views(features: Float[Tensor, "view n feature"]) -> Float[Tensor, "n statistic"]:
    """Concatenate the mean, maximum and standard deviation over views (permutation-invariant, as in Pixel2Mesh++)."""
    mean = features.mean(dim=0)
    return torch.cat([mean, features.amax(dim=0), ((features - mean).square().mean(dim=0) + 1e-4).sqrt()], dim=1)
