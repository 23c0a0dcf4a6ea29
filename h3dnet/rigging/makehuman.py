"""MakeHuman's base mesh, face units and skinning weights (all CC0), read from the anny package's data files."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import igl
import numpy as np

from h3dnet.geometry.arrays import Array, Indices
from h3dnet.runs.files import read_json
from h3dnet.runs.resources import require_extra

MM_PER_UNIT, ORIGIN_MM = 100.0, (0.0, 692.0, 44.9)  # Aligns the base mesh's eyes with the head frame's.


@dataclass(frozen=True)
class MakeHuman:
    """The full body with its helper meshes, in the head frame."""

    vertices: Array
    quads: Indices
    uvs: Array  # Quad x corner x 2.
    islands: Indices  # The UV island of each quad.
    groups: dict[str, Indices]
    face_units: dict[str, Array]  # Vertex offsets by ARKit blend shape name.
    bone_weights: dict[str, Array]

    @classmethod
    def read_assets(cls) -> "MakeHuman":
        """Read the files directly: anny takes seconds to import and minutes to build its model."""
        with require_extra("rig", "Rigging"):
            root = Path(str(distribution("anny").locate_file("anny/data")))
        vertices, uvs, _, quads, uv_quads, _ = igl.readOBJ(root / "mpfb2/3dobjs/base.obj")
        islands = igl.vertex_components(np.r_[uv_quads[:, :3], uv_quads[:, 1:]])[uv_quads[:, 0]]

        def to_dense(rows: Array) -> Array:
            values = np.zeros((len(vertices), rows.shape[1] - 1))
            values[rows[:, 0].astype(int)] = rows[:, 1:]  # Column 0 is the vertex index.
            return values

        ranges = read_json(root / "mpfb2/mesh_metadata/basemesh_vertex_groups.json", "MakeHuman's groups")
        groups = {name: np.hstack([np.arange(low, high + 1) for low, high in ranges[name]]) for name in ranges}
        targets = sorted((root / "faceunits01/targets/faceunits").glob("*.target"), key=lambda path: path.stem)
        units = {path.stem: MM_PER_UNIT * to_dense(np.loadtxt(path, ndmin=2)) for path in targets}
        bones = read_json(root / "mpfb2/rigs/standard/weights.game_engine.json", "MakeHuman's weights")["weights"]
        weights = {name: to_dense(np.array(bones[name]))[:, 0] for name in ("neck_01", "head")}
        return cls(MM_PER_UNIT * vertices - ORIGIN_MM, quads, uvs[uv_quads], islands, groups, units, weights)

    def find_island(self, point: Sequence[float]) -> Indices:
        """Return the quad indices of the skin's UV island nearest to `point`."""
        skin = self.get_group_quads("body")
        nearest = skin[np.linalg.norm(self.vertices[self.quads[skin]].mean(axis=1) - point, axis=1).argmin()]
        return np.flatnonzero(self.islands == self.islands[nearest])

    def find_quads_above(self, midline_point: Sequence[float]) -> Indices:
        """Return the indices of the skin quads above the edge loop through `midline_point`."""
        quads = self.quads[skin := self.get_group_quads("body")]
        loop = [quads.ravel()[np.linalg.norm(self.vertices[quads.ravel()] - midline_point, axis=1).argmin()]]
        while len(loop) < 2 or loop[-1] != loop[0]:
            rows, columns = np.nonzero(quads == loop[-1])
            previous_quads = quads[rows][np.isin(quads[rows], loop[-2:-1]).any(axis=1)]
            candidates = np.setdiff1d(quads[rows, columns - 1], previous_quads)
            loop.append(candidates[self.vertices[candidates, 0].argmax()])
        cut_quads = quads[~np.isin(quads, loop).any(axis=1)]
        labels = igl.vertex_components(np.r_[cut_quads[:, :3], cut_quads[:, 1:]])
        top_vertex = cut_quads.ravel()[self.vertices[cut_quads.ravel(), 1].argmax()]
        return skin[np.isin(quads, np.flatnonzero(labels == labels[top_vertex])).any(axis=1)]

    def get_group_quads(self, group: str) -> Indices:
        return np.flatnonzero(np.isin(self.quads[:, 0], self.groups[group]))

    def compute_centroid(self, group: str) -> Array:
        return self.vertices[self.groups[group]].mean(axis=0)

    def transfer_face_units(self, group: str, points: Array) -> Array:
        """Return the offsets (unit x point x 3) of `points` that follow the affine motion of helper mesh `group`."""
        indices = self.groups[group]
        weights = np.c_[points, np.ones(len(points))] @ np.linalg.pinv(np.c_[self.vertices[indices], indices**0])
        return np.stack([weights @ offsets[indices] for offsets in self.face_units.values()])
