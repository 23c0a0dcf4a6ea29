"""Pixel2Mesh losses, at batch size 1 as in the paper. Lengths are relative because vertex spacing is non-uniform."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from scipy.spatial import KDTree
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim import Adam, Muon, Optimizer

from h3dnet.geometry.arrays import Array
from h3dnet.geometry.surface import build_kd_tree
from h3dnet.methods.pixel2mesh.network import Deformation, Pixel2Mesh
from h3dnet.training.pixel2mesh.examples import Example, augment_example, sample_view_indices

POINT_TO_POINT_WEIGHT = 0.1  # Small, because the tangential distance mostly measures sample spacing.
EARLY_BLOCK_WEIGHT, MESH_TO_TARGET_WEIGHT, FOLD_WEIGHT = 0.3, 0.55, 0.5
LOSS_NAMES = ("chamfer", "normal", "laplacian", "edge")


class Objective(nn.Module):
    def __init__(self, network: Pixel2Mesh, loss_weights: Mapping[str, float]) -> None:
        super().__init__()
        self.network, self._loss_weights = network, loss_weights

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        crops, target = Example.from_tensors(*tensors)
        losses = compute_mesh_losses(self.network(crops), target)
        return {name: self._loss_weights.get(name, 1.0) * loss for name, loss in losses.items()}


def sample_batch(paths: Sequence[Path], point_count: int, rng: np.random.Generator) -> list[Tensor]:
    example = Example.from_file(paths[int(rng.integers(len(paths)))])
    return augment_example(example.select_views(sample_view_indices(rng)), point_count, rng).to_tensors()


def build_optimisers(network: Pixel2Mesh, lr_scale: float) -> list[Optimizer]:
    """Use Muon for the hidden weight matrices and Adam for all other parameters."""
    params = dict(network.named_parameters())
    embeddings = [params.pop(name) for name in list(params) if name.endswith("identities")]
    matrices = [params.pop(name) for name in list(params) if name.endswith("weight") and ".last." not in name]
    groups = [{"params": [*params.values()], "lr": 2.5e-3 * lr_scale}, {"params": embeddings, "lr": 1e-2 * lr_scale}]
    return [Adam(groups, fused=True), Muon(matrices, lr=1.2e-2 * lr_scale, weight_decay=0.02, ns_steps=4)]


def compute_mesh_losses(deformations: Sequence[Deformation], target: Float[Tensor, "n 7"]) -> dict[str, Tensor]:
    """Sum the weighted losses of all blocks. `target` holds shuffled rows of point, normal and weight."""
    tree = build_kd_tree(_to_point_array(target))
    *early, final = [_compute_block_losses(deformation, target, tree) for deformation in deformations]
    return {name: loss + EARLY_BLOCK_WEIGHT * sum(losses[name] for losses in early) for name, loss in final.items()}


def _compute_block_losses(deformation: Deformation, target: Tensor, target_tree: KDTree) -> dict[str, Tensor]:
    graph, input_vertices, vertices = deformation
    nearest, subset = target[_find_nearest(target_tree, vertices)], target[: len(vertices)]
    edges, offsets = torch.sub(*graph.gather_endpoints(vertices)), vertices - input_vertices
    spacings = graph.compute_spacings(vertices.detach()) + graph.spacings / 10
    fold_loss = torch.sub(*graph.gather_endpoints(graph.compute_normals(vertices))).square().sum(dim=1).square().mean()
    vertex_indices = _find_nearest(build_kd_tree(_to_point_array(vertices)), subset)
    # Only this direction is weighted: weighting the other would move vertices off the face and fold its boundary.
    target_to_mesh = subset[:, 6] * _compute_distances(vertices.index_select(0, vertex_indices), subset)
    return {
        "chamfer": target_to_mesh.mean() + MESH_TO_TARGET_WEIGHT * _compute_distances(vertices, nearest).mean(),
        "normal": (normalize(edges) * nearest[graph.edges[0], 3:6]).sum(1).square().mean() + FOLD_WEIGHT * fold_loss,
        "laplacian": ((offsets - graph.average_neighbours(offsets)) / spacings).square().sum(dim=1).mean(),
        "edge": (edges.square().sum(dim=1) / graph.rest_lengths.square() + 0.01).log().square().mean() / 4,
    }


def _compute_distances(points: Tensor, target: Tensor) -> Tensor:
    offsets = points - target[:, :3]
    squared_plane_distances = (offsets * target[:, 3:6]).sum(dim=1).square()
    return (squared_plane_distances + POINT_TO_POINT_WEIGHT * offsets.square().sum(dim=1) + 0.01).sqrt()


def _to_point_array(points: Tensor) -> Array:
    return points.detach()[:, :3].nan_to_num().cpu().numpy()


def _find_nearest(tree: KDTree, points: Tensor) -> Tensor:
    return torch.from_numpy(tree.query(_to_point_array(points))[1]).to(points.device)
