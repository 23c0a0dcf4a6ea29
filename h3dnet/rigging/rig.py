"""A rigged head and its export to GLB and OBJ."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import igl
import numpy as np
from PIL import Image

from h3dnet.geometry.arrays import Array, Indices
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import get_scale, transform_points
from h3dnet.postprocess.atlas import Atlas
from h3dnet.postprocess.exports import METRES_FROM_MM
from h3dnet.postprocess.page import PAGE_FILE, write_page
from h3dnet.rigging.face_units import adapt_face_units
from h3dnet.rigging.gltf import GltfBuilder
from h3dnet.rigging.image_bands import ImageBands
from h3dnet.rigging.maps import bake_hair_map, bake_head_maps
from h3dnet.rigging.page import build_rig_page
from h3dnet.rigging.registration import Registration
from h3dnet.rigging.subject import Subject
from h3dnet.rigging.template import BONE_PARENTS, Part
from h3dnet.runs.files import write_bytes
from h3dnet.runs.provenance import RIG_GLB_FILE

GLB_FILE, OBJ_FILE, MATERIAL_FILE = RIG_GLB_FILE, "rig.obj", "rig.mtl"
COLOUR_FILE, NORMAL_FILE, HAIR_FILE = "colour.jpg", "normal.png", "hair.jpg"
RIG_FILES = (GLB_FILE, OBJ_FILE, MATERIAL_FILE, COLOUR_FILE, NORMAL_FILE, HAIR_FILE, PAGE_FILE)
MATERIALS = {  # Name: (parts, roughness).
    "skin": ((Part.SKIN, Part.MOUTH, Part.SOCKETS), 0.6),
    "eyes": ((Part.EYES,), 0.15),
    "teeth": ((Part.TEETH,), 0.35),
    "tongue": ((Part.TONGUE,), 0.45),
}
HAIR_TRIANGLE_COUNT, MIN_HAIR_AREA_MM2, MAX_SNAP_DISTANCE_MM = 8000, 2000.0, 10.0


@dataclass(frozen=True)
class Rig:
    """A registered template with its morph targets, textures and hair mesh, in the head frame."""

    head: Registration
    face_units: dict[str, Array]
    atlas: Atlas
    hair: Atlas | None
    textures: dict[str, bytes]  # Encoded images by file name.

    @classmethod
    def from_subject(
        cls, subject: Subject, head: Registration, views: Sequence[ImageBands], texture_size: int
    ) -> "Rig":
        template, units, hair = head.template, adapt_face_units(head), None
        corner_uvs = np.c_[template.quads.ravel(), template.uvs.reshape(-1, 2)]
        rows, uv_indices = np.unique(corner_uvs, axis=0, return_inverse=True)
        surface, faces = Surface(head.vertices, template.triangles), uv_indices.ravel()[template.corner_indices]
        atlas = Atlas(surface, rows[:, 0].astype(int), faces, texture_size * rows[:, 1:], texture_size)
        images = dict(zip((COLOUR_FILE, NORMAL_FILE), bake_head_maps(head, units, atlas, subject, views), strict=True))
        if len(subject.hair.faces) and subject.hair.areas.sum() > MIN_HAIR_AREA_MM2:
            hair_surface = Surface(*igl.remove_unreferenced(subject.hair.vertices, subject.hair.faces)[:2])
            hair = Atlas.from_surface(hair_surface, HAIR_TRIANGLE_COUNT, texture_size // 2)
            images[HAIR_FILE] = bake_hair_map(hair, subject, views)
            hair = hair._replace(surface=_snap_hair_boundary(hair.surface, head.skin))
        return cls(head, units, atlas, hair, {name: _encode_image(name, image) for name, image in images.items()})

    def write_files(self, directory: Path, mm_from_head: Array, head_id: str, notes: Sequence[str]) -> None:
        """Write RIG_FILES to `directory`. The report page displays `notes`."""
        gltf = self._build_gltf(METRES_FROM_MM @ mm_from_head)
        gltf.document["scenes"][0]["extras"] = {"head": head_id}
        for name, content in {GLB_FILE: gltf.to_bytes(), **self._build_obj(mm_from_head), **self.textures}.items():
            write_bytes(directory / name, content)
        write_page(directory, build_rig_page(gltf, notes))

    def _build_gltf(self, transform: Array) -> GltfBuilder:
        gltf, head, template = GltfBuilder(), self.head, self.head.template
        skin = gltf.add_skeleton(BONE_PARENTS, transform_points(transform, head.joints))
        maps = {key: gltf.add_texture(key, data, Image.MIME[_get_format(key)]) for key, data in self.textures.items()}

        def add_material(name: str, texture_file: str, roughness: float, **properties: Any) -> int:
            pbr = {"baseColorTexture": maps[texture_file], "metallicFactor": 0, "roughnessFactor": roughness}
            return gltf.add_entry("materials", name=name, pbrMetallicRoughness=pbr, **properties)

        rest = Surface(transform_points(transform, head.vertices), template.triangles)
        morphed = (head.vertices + offsets for offsets in self.face_units.values())
        poses = [Surface(transform_points(transform, vertices), rest.faces) for vertices in morphed]
        deltas = [{"POSITION": pose.vertices - rest.vertices, "NORMAL": pose.normals - rest.normals} for pose in poses]
        primitives = []
        for name, (parts, roughness) in MATERIALS.items():
            uv_ids, faces = np.unique(self.atlas.faces[np.isin(template.parts.repeat(2), parts)], return_inverse=True)
            vertex_ids, normal_map = self.atlas.vertex_map[uv_ids], {}
            attributes = _add_attributes(gltf, rest, self.atlas, uv_ids, template.bone_weights[vertex_ids])
            if name == "skin":
                tangents = self.atlas.tangents[uv_ids] @ transform[:3, :3].T / get_scale(transform)
                attributes["TANGENT"] = gltf.add_accessor(np.c_[tangents, np.ones(len(uv_ids))])
                normal_map["normalTexture"] = maps[NORMAL_FILE]
            targets = [{key: gltf.add_accessor(delta[key][vertex_ids]) for key in delta} for delta in deltas]
            material, indices = add_material(name, COLOUR_FILE, roughness, **normal_map), gltf.add_indices(faces)
            primitives.append({"attributes": attributes, "indices": indices, "targets": targets, "material": material})
        morphs = {"weights": [0] * len(poses), "extras": {"targetNames": [*self.face_units]}}
        meshes = {"face": gltf.add_entry("meshes", name="face", primitives=primitives, **morphs)}
        if hair := self.hair:
            surface = Surface(transform_points(transform, hair.surface.vertices), hair.surface.faces)
            weights = _transfer_bone_weights(head, hair.surface.vertices[hair.vertex_map])
            attributes = _add_attributes(gltf, surface, hair, np.arange(len(hair.vertex_map)), weights)
            material = add_material("hair", HAIR_FILE, 0.85, doubleSided=True)
            primitive = {"attributes": attributes, "indices": gltf.add_indices(hair.faces), "material": material}
            meshes["hair"] = gltf.add_entry("meshes", name="hair", primitives=[primitive])
        nodes = [gltf.add_entry("nodes", name=name, mesh=index, skin=skin) for name, index in meshes.items()]
        gltf.add_entry("scenes", nodes=[0, *nodes])
        return gltf

    def _build_obj(self, mm_from_head: Array) -> dict[str, bytes]:
        """Return the OBJ and MTL files: in mm, with quads and without hair, so that all subjects have one topology."""
        template, uvs, text = self.head.template, self.atlas.texel_coords / self.atlas.size, io.StringIO()
        uv_indices = np.zeros(template.quads.size, int)
        uv_indices[template.corner_indices] = self.atlas.faces
        corners = 1 + np.dstack([template.quads, uv_indices.reshape(-1, 4), template.quads])
        surface = Surface(transform_points(mm_from_head, self.head.vertices), template.triangles)
        np.savetxt(text, surface.vertices, "v %.4f %.4f %.4f", header=f"mtllib {MATERIAL_FILE}", comments="")
        np.savetxt(text, uvs * [1, -1] + [0, 1], "vt %.6f %.6f")
        np.savetxt(text, surface.normals, "vn %.4f %.4f %.4f")
        np.savetxt(text, corners.reshape(-1, 12), "f" + " %d/%d/%d" * 4, header="usemtl skin", comments="")
        material = f"newmtl skin\nKd 1 1 1\nKs 0 0 0\nmap_Kd {COLOUR_FILE}\n"
        material += f"map_Bump {NORMAL_FILE}\nnorm {NORMAL_FILE}\n"  # Blender reads map_Bump as a normal map.
        return {OBJ_FILE: text.getvalue().encode(), MATERIAL_FILE: material.encode()}


def _add_attributes(gltf: GltfBuilder, mesh: Surface, atlas: Atlas, uv_ids: Indices, weights: Array) -> dict[str, int]:
    """Add the vertex attributes of the atlas vertices `uv_ids`, whose bone weights are `weights`."""
    vertex_ids, uvs = atlas.vertex_map[uv_ids], atlas.texel_coords[uv_ids] / atlas.size
    normals = np.where(mesh.normals.any(axis=1, keepdims=True), mesh.normals, [0, 1, 0])
    attributes = {"POSITION": mesh.vertices[vertex_ids], "NORMAL": normals[vertex_ids], "TEXCOORD_0": uvs}
    return {name: gltf.add_accessor(values) for name, values in attributes.items()} | gltf.add_skin_weights(weights)


def _snap_hair_boundary(hair: Surface, skin: Surface) -> Surface:
    """Project boundary vertices within MAX_SNAP_DISTANCE_MM onto `skin`, which closes the seam."""
    vertices, boundary = hair.vertices.copy(), np.unique(igl.boundary_facets(hair.faces)[0])
    closest = skin.find_closest_points(vertices[boundary])[0]
    is_near = np.linalg.norm(closest - vertices[boundary], axis=1) < MAX_SNAP_DISTANCE_MM
    vertices[boundary[is_near]] = closest[is_near]
    return Surface(vertices, hair.faces)


def _transfer_bone_weights(head: Registration, points: Array) -> Array:
    """Return the weights of the skin closest to `points`, so that long hair follows the shoulders."""
    weights = head.skin.locate_points(points).interpolate_values(head.template.bone_weights).clip(min=0)
    return weights / weights.sum(axis=1, keepdims=True)


def _get_format(filename: str) -> str:
    return Image.registered_extensions()[Path(filename).suffix]


def _encode_image(filename: str, image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), _get_format(filename), quality=92, compress_level=2)
    return buffer.getvalue()
