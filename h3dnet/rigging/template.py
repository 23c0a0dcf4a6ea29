"""The template mesh of every rig: MakeHuman's head and neck, with eyeballs and teeth, in one UV layout."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from h3dnet.geometry.arrays import Array, BoolMask, Indices, smoothstep
from h3dnet.geometry.surface import build_kd_tree
from h3dnet.rigging.makehuman import MakeHuman

BONE_PARENTS = {"root": None, "neck": "root", "head": "neck", "left_eye": "head", "right_eye": "head"}
CROWN_POINT, MOUTH_POINT, NECK_POINT = (0, 157, 25), (0, 4, 60), (0, -154, 39)
SOCKET_POINTS = (31, 36, 64), (-31, 36, 64)
NOSE_UV, FACE_UV_RADIUS, UV_PADDING = (0.4835, 0.865), 0.075, 0.004
EYE_RADIUS_MM, EYE_EXTENT_DEG = 14.5, 125.0  # The eyeball mesh is open beyond EYE_EXTENT_DEG from the pupil.
TOOTH_WIDTHS_MM = (8.5, 6.5, 7.5, 7.0, 6.5, 9.0)
TONGUE_STRAIN = (-0.35, -0.1, -0.15)  # Shrinks the tongue to fit inside the dental arch.


class Part(IntEnum):
    SKIN, MOUTH, SOCKETS, EYES, TEETH, TONGUE = range(6)


class _Chart(NamedTuple):
    quads: Indices
    uvs: Array
    part: Part
    uv_box: tuple[float, float, float, float]  # Left, top, width and height in the texture.


@dataclass(frozen=True)
class Template:
    """A rigged quad mesh in the head frame."""

    vertices: Array
    quads: Indices
    uvs: Array  # Quad x corner x 2, with the origin at the texture's top left.
    parts: Indices  # The Part of each quad.
    face_units: dict[str, Array]
    joints: Array
    bone_weights: Array  # Vertex x bone.

    @cached_property
    def corner_indices(self) -> Indices:
        """Each triangle's indices into `quads.ravel()`. A quad is split along its shorter diagonal."""
        diagonals = np.linalg.norm(self.vertices[self.quads[:, :2]] - self.vertices[self.quads[:, 2:]], axis=2)
        local_indices = (np.array([[0, 1, 2], [0, 2, 3]]) + diagonals.argmin(axis=1)[:, None, None]) % 4
        return (4 * np.arange(len(self.quads))[:, None, None] + local_indices).reshape(-1, 3)

    @cached_property
    def triangles(self) -> Indices:
        return self.quads.ravel()[self.corner_indices]

    def get_triangles(self, *parts: Part) -> Indices:
        return self.triangles[np.isin(self.parts.repeat(2), parts)]

    def get_vertex_mask(self, part: Part) -> BoolMask:
        return np.isin(np.arange(len(self.vertices)), self.get_triangles(part))

    @property
    def eye_centres(self) -> Array:
        return self.joints[-2:]  # Left, right.

    @property
    def outer_skin_mask(self) -> BoolMask:
        """The skin vertices, excluding the inner eyelid margins, which intersect the eyeballs."""
        eye_distances = build_kd_tree(self.eye_centres).query(self.vertices)[0]
        return self.get_vertex_mask(Part.SKIN) & (eye_distances > EYE_RADIUS_MM + 1)


def build_template() -> Template:
    body = MakeHuman.read_assets()
    eyes, head = [body.compute_centroid(f"joint-{side}-eye") for side in "lr"], body.find_island(CROWN_POINT)
    charts = [_Chart(body.quads[head], _magnify_face_uvs(body.uvs[head]), Part.SKIN, (0, 0, 1, 0.68))]
    neck_quads = np.intersect1d(body.find_quads_above(NECK_POINT), body.find_island(NECK_POINT))
    for indices, part, uv_box in [
        (neck_quads, Part.SKIN, (0, 0.68, 0.65, 0.22)),
        (body.find_island(MOUTH_POINT), Part.MOUTH, (0, 0.9, 0.14, 0.1)),
        (body.find_island(SOCKET_POINTS[0]), Part.SOCKETS, (0.14, 0.9, 0.05, 0.05)),
        (body.find_island(SOCKET_POINTS[1]), Part.SOCKETS, (0.14, 0.95, 0.05, 0.05)),
        (body.get_group_quads("helper-tongue"), Part.TONGUE, (0.2, 0.9, 0.06, 0.1)),
    ]:
        charts.append(_Chart(body.quads[indices], body.uvs[indices] * [1, -1], part, uv_box))
    vertices, units = [body.vertices.copy()], [np.stack([*body.face_units.values()])]
    neck, skull, tongue = body.bone_weights["neck_01"], body.bone_weights["head"], body.groups["helper-tongue"]
    weights = [np.c_[(1 - neck - skull).clip(min=0), neck, skull, 0 * neck, 0 * neck]]
    weights[0][tongue] = np.eye(len(BONE_PARENTS))[2]
    vertices[0][tongue] += (vertices[0][tongue] - body.compute_centroid("helper-tongue")) * TONGUE_STRAIN
    for grid, uvs, part, uv_box, helper_group, bone in [
        (*_build_eyeball(eyes[0]), Part.EYES, (0.65, 0.69, 0.175, 0.175), "helper-l-eye", "left_eye"),
        (*_build_eyeball(eyes[1]), Part.EYES, (0.825, 0.69, 0.175, 0.175), "helper-r-eye", "right_eye"),
        (*_build_teeth(is_upper=True), Part.TEETH, (0.27, 0.91, 0.36, 0.08), "helper-upper-teeth", "head"),
        (*_build_teeth(is_upper=False), Part.TEETH, (0.64, 0.91, 0.36, 0.08), "helper-lower-teeth", "head"),
    ]:
        quads, points = _build_grid_quads(*grid.shape[:2]), grid.reshape(-1, 3)
        charts.append(_Chart(quads + sum(map(len, vertices)), uvs.reshape(-1, 2)[quads], part, uv_box))
        vertices.append(points)
        units.append(body.transfer_face_units(helper_group, points))
        weights.append(np.tile(np.array([*BONE_PARENTS]) == bone, (len(points), 1)))
    vertex_ids, quads = np.unique(np.concatenate([chart.quads for chart in charts]), return_inverse=True)
    bone_weights, neck_joint = np.concatenate(weights)[vertex_ids], body.compute_centroid("joint-neck")
    return Template(
        np.concatenate(vertices)[vertex_ids],
        quads.reshape(-1, 4),
        np.concatenate([_fit_uvs_to_box(chart.uvs, chart.uv_box) for chart in charts]),
        np.concatenate([np.full(len(chart.quads), chart.part) for chart in charts]),
        dict(zip(body.face_units, np.concatenate(units, axis=1)[:, vertex_ids].round(4), strict=True)),
        np.array([neck_joint - [0, 40, 0], neck_joint, body.compute_centroid("joint-head"), *eyes]),
        bone_weights / bone_weights.sum(axis=1, keepdims=True),
    )


def _magnify_face_uvs(uvs: Array) -> Array:
    """Rotate the head's UV island upright, and raise the face's texel density relative to the scalp's."""
    offsets = uvs[..., ::-1] - NOSE_UV
    return offsets / (np.square(offsets).sum(axis=2, keepdims=True) + FACE_UV_RADIUS**2) ** 0.36


def _build_eyeball(centre: Array) -> tuple[Array, Array]:
    """Return a vertex grid and its UVs. The square grid is centred on the pupil, so the mesh has no pole."""
    square = np.stack(np.meshgrid(*[np.linspace(-1, 1, 20)] * 2), axis=-1)
    radii = np.linalg.norm(square, axis=2, keepdims=True)
    disc = square * (np.abs(square).max(axis=2, keepdims=True) / radii) ** 0.8
    angles = np.radians(EYE_EXTENT_DEG) * np.linalg.norm(disc, axis=2, keepdims=True) ** 1.4
    return centre + EYE_RADIUS_MM * np.dstack([square / radii * [1, -1] * np.sin(angles), np.cos(angles)]), disc


def _build_teeth(is_upper: bool) -> tuple[Array, Array]:
    """Return a dental arch's vertex grid and UVs. Rows run from the outer to the inner gum, columns along the arch."""
    edges = np.cumsum([0, *TOOTH_WIDTHS_MM])
    half_arc = np.interp(np.arange(4 * len(TOOTH_WIDTHS_MM) + 1) / 4, range(len(edges)), edges)
    arc_lengths = np.r_[-half_arc[:0:-1], half_arc] * (1 if is_upper else 0.92)
    angles, grooves = np.radians(80) * np.tanh(arc_lengths / 26), np.arange(len(arc_lengths)) % 4 == 0
    normals = np.c_[np.sin(angles), 0 * angles, np.cos(angles)]
    steps = np.cross([0, 1, 0], normals) * np.gradient(arc_lengths)[:, None]
    arch = steps.cumsum(axis=0) - steps / 2
    arch += [0, -33.0, 102.0 if is_upper else 99.0] - arch[len(arch) // 2]
    thickness = 1.2 + 5 * smoothstep(np.abs(arc_lengths), 15, 35)
    heights = np.c_[[11.5, 9, 5, 0.8, 0, 0.8, 6, 11.5]] + 0.5 * grooves * np.c_[[0, -3, 0, 1, 1, 1, 0, 0]]
    depths = np.c_[[1.5, 0.5, 0, 0.1, 0.3, 0.3, 2, 4]] + thickness * np.c_[[0, 0, 0, 0, 0.4, 1, 1, 1]] + 0.6 * grooves
    grid = arch - depths[..., None] * normals + (1 if is_upper else -1) * heights[..., None] * np.array([0, 1, 0])
    return grid if is_upper else grid[::-1], np.stack(np.meshgrid(arc_lengths, 2.0 * np.arange(len(grid))), axis=-1)


def _build_grid_quads(row_count: int, column_count: int) -> Indices:
    """Return counter-clockwise quads for a grid whose rows run down and columns run right, seen from outside."""
    indices = np.arange(row_count * column_count).reshape(row_count, column_count)
    return np.stack([indices[:-1, :-1], indices[1:, :-1], indices[1:, 1:], indices[:-1, 1:]], axis=-1).reshape(-1, 4)


def _fit_uvs_to_box(uvs: Array, box: tuple[float, float, float, float]) -> Array:
    minimum, extents = uvs.min(axis=(0, 1)), np.ptp(uvs, axis=(0, 1))
    return (uvs - minimum) * np.min((np.array(box[2:]) - 2 * UV_PADDING) / extents) + box[:2] + UV_PADDING
