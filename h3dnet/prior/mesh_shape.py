"""A `ShapeModel` backed by a closed mesh, for results that have no implicit field."""

import numpy as np
import trimesh
from torch import Tensor

from h3dnet.geometry.surface import Surface
from h3dnet.prior.shape_model import Points, ShapeModel, ViewIndices


class MeshShape(ShapeModel):
    def __init__(self, surface: Surface) -> None:
        super().__init__(None, self.Settings())
        self._surface = surface

    def distances(self, points: Points, views: ViewIndices = None) -> Tensor:
        queries = points.detach().cpu().double().numpy()
        distances, nearest = self._surface.compute_signed_distances(queries)
        outward = (queries - nearest.interpolate_values(self._surface.vertices)) * np.sign(distances)[:, None]
        gradients = trimesh.unitize(outward + 1e-4 * nearest.interpolate_values(self._surface.normals))
        return points.new_tensor(distances) + ((points - points.detach()) * points.new_tensor(gradients)).sum(dim=1)

    def build_mesh(self, cell_mm: float) -> Surface:
        return self._surface
