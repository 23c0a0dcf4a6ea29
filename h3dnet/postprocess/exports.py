"""GLB, OBJ and STL export. Exported meshes are upright, face +Z and contain only the head."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from torch import Tensor

from h3dnet.geometry.arrays import Array
from h3dnet.geometry.head_frame import compute_neck_height
from h3dnet.geometry.surface import Surface
from h3dnet.io.meshes import write_mesh
from h3dnet.postprocess.meshing import MeshedHead
from h3dnet.prior.shape_model import extract_head_mesh
from h3dnet.runs.files import write_bytes
from h3dnet.runs.provenance import HEAD_GLB_FILE
from h3dnet.runs.settings import validate_ranges

OBJ_FILE, MATERIAL_FILE, TEXTURE_FILE, STL_FILE = "head.obj", "head.mtl", "head.jpg", "head.stl"
MESH_FILES = (HEAD_GLB_FILE, OBJ_FILE, MATERIAL_FILE, TEXTURE_FILE, STL_FILE)
METRES_FROM_MM = np.diag([1e-3, 1e-3, 1e-3, 1])
EXPORT_RANGES = {"triangles": (1000, 500_000), "texture_size": (256, 8192)}
NECK_CUT_HEIGHT_MM = -84.0


@dataclass(frozen=True)
class ExportSettings:
    triangles: int = 36_000
    texture_size: int = 2048
    cut_at_neck: bool = False

    def __post_init__(self) -> None:
        validate_ranges(EXPORT_RANGES, triangles=self.triangles, texture_size=self.texture_size)


def cut_at_neck(head: MeshedHead) -> Surface:
    """Return the surface above `NECK_CUT_HEIGHT_MM` along the neck axis, closed by a planar cap."""

    def evaluate_sdf(points: Tensor) -> Tensor:
        return head.fitted.shape.sdf(points).maximum(NECK_CUT_HEIGHT_MM - compute_neck_height(points))

    return extract_head_mesh(evaluate_sdf, head.cell_mm, head.appearance.points.device)


def transform_mesh(mesh: trimesh.Trimesh, transform: Array) -> trimesh.Trimesh:
    """Return a copy of `mesh` with transformed vertices and normals, and the same texture object."""
    normals = trimesh.unitize(mesh.vertex_normals @ transform[:3, :3].T)
    vertices = trimesh.transform_points(mesh.vertices, transform)
    return trimesh.Trimesh(vertices, mesh.faces, vertex_normals=normals, visual=mesh.visual, process=False)


def write_exports(directory: Path, textured: trimesh.Trimesh, watertight: trimesh.Trimesh, head_id: str) -> None:
    """Write `textured` as GLB and OBJ, and `watertight` as STL. Both meshes are in mm."""
    scene = trimesh.Scene(transform_mesh(textured, METRES_FROM_MM), metadata={"head": head_id})
    write_bytes(directory / HEAD_GLB_FILE, trimesh.exchange.gltf.export_glb(scene, include_normals=True))
    write_mesh(directory / STL_FILE, watertight)
    visual: Any = textured.visual
    texture, white, black = visual.material.baseColorTexture, [255] * 4, [0, 0, 0, 255]
    material = trimesh.visual.material.SimpleMaterial(texture, white, white, black, name="head")
    obj_mesh = transform_mesh(textured, np.eye(4))
    obj_mesh.visual = trimesh.visual.TextureVisuals(visual.uv, material)
    text, files = trimesh.exchange.obj.export_obj(
        obj_mesh, True, digits=5, return_texture=True, mtl_name=MATERIAL_FILE, header=f"h3dnet head {head_id}"
    )
    (image_name,) = files.keys() - {MATERIAL_FILE}
    write_bytes(directory / TEXTURE_FILE, files[image_name])
    write_bytes(directory / MATERIAL_FILE, files[MATERIAL_FILE].replace(image_name.encode(), TEXTURE_FILE.encode()))
    write_bytes(directory / OBJ_FILE, text.encode())
