"""Triangle mesh connectivity for graph convolutions and mesh losses."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize


class _NeighbourSum(torch.autograd.Function):
    """The adjacency matrix is symmetric, so backward reuses forward, which is much faster than a scatter."""

    @staticmethod
    def forward(context: Any, values: Tensor, graph: "Graph") -> Tensor:
        context.graph = graph
        return embedding_bag(graph.neighbours, values.detach().contiguous(), graph.row_offsets, mode="sum")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _NeighbourSum.apply(gradients[0], context.graph), None


class Graph(nn.Module):
    """The graph of a mesh. The initial `vertices` define the rest length of every edge."""

    def __init__(self, vertices: Float[Tensor, "vertex 3"], faces: Int[Tensor, "face 3"]) -> None:
        super().__init__()
        half_edges = torch.stack([faces, faces.roll(-1, dims=1)]).flatten(1).sort(dim=0).values
        keys, edge_indices = (half_edges[0] * len(vertices) + half_edges[1]).unique(return_inverse=True)
        self._midpoints = len(vertices) + edge_indices.view(-1, 3)
        to_buffer = partial(nn.Buffer, persistent=False)
        self.faces, self.edges = to_buffer(faces), to_buffer(torch.stack([keys // len(vertices), keys % len(vertices)]))
        pairs = torch.cat([self.edges, self.edges.flip(0)], dim=1)
        degrees = pairs[0].bincount()
        self.neighbours = to_buffer(pairs[1, pairs[0].argsort(stable=True)])
        self.row_offsets, self.inverse_degrees = to_buffer(degrees.cumsum(0) - degrees), to_buffer(1 / degrees[:, None])
        self.rest_lengths = to_buffer(torch.sub(*self.gather_endpoints(vertices)).norm(dim=1))
        self.spacings = to_buffer(self.compute_spacings(vertices))

    def average_neighbours(self, values: Float[Tensor, "vertex channel"]) -> Float[Tensor, "vertex channel"]:
        return _NeighbourSum.apply(values, self) * self.inverse_degrees.to(values)

    def compute_spacings(self, vertices: Float[Tensor, "vertex 3"]) -> Float[Tensor, "vertex 1"]:
        """Return the mean length of the edges incident to every vertex."""
        lengths = torch.sub(*self.gather_endpoints(vertices)).norm(dim=1, keepdim=True).repeat(2, 1)
        return self.inverse_degrees * lengths.new_zeros(len(vertices), 1).index_add_(0, self.edges.flatten(), lengths)

    def gather_endpoints(self, values: Float[Tensor, "vertex channel"]) -> tuple[Tensor, Tensor]:
        return values.index_select(0, self.edges[0]), values.index_select(0, self.edges[1])

    def unpool_vertices(self, values: Float[Tensor, "vertex channel"]) -> Float[Tensor, "fine_vertex channel"]:
        """Append the interpolated value at every edge midpoint to `values`."""
        return torch.cat([values, torch.lerp(*self.gather_endpoints(values), 0.5)])

    def subdivide_faces(self) -> Int[Tensor, "fine_face 3"]:
        """Return the faces of the unpooled mesh, four per input face."""
        corners = torch.stack([self.faces, self._midpoints, self._midpoints.roll(1, dims=1)], dim=2)
        return torch.cat([corners.flatten(0, 1), self._midpoints])

    def compute_normals(self, vertices: Float[Tensor, "vertex 3"]) -> Float[Tensor, "vertex 3"]:
        a, b, c = (vertices.index_select(0, corner) for corner in self.faces.T)
        face_normals = torch.linalg.cross(b - a, c - a).repeat(3, 1)
        return normalize(torch.zeros_like(vertices).index_add_(0, self.faces.T.flatten(), face_normals), dim=1)
