"""Reading and writing mesh files."""

import re
from codecs import BOM_UTF8
from io import BytesIO
from pathlib import Path

import numpy as np
import trimesh

from h3dnet.errors import InputError
from h3dnet.runs import limits
from h3dnet.runs.files import to_path, wrap_read_errors, write_atomically

MESH_SUFFIXES = {".obj", ".ply", ".stl", ".glb"}


def read_mesh(path: Path, textured: bool = False) -> trimesh.Trimesh:
    """Read a triangle mesh. Unless `textured` is set, the file's vertex order is preserved."""
    with wrap_read_errors(path, "a mesh"):
        limits.MESH.check_size(path.stat().st_size, path)
        file_type, resolver = path.suffix.lower().lstrip("."), trimesh.resolvers.FilePathResolver(str(path))
        options = {"process": False, "maintain_order": not textured, "skip_materials": not textured}
        source = _normalise_obj(path) if file_type == "obj" else path
        mesh = trimesh.load_mesh(source, file_type, resolver=resolver, **options)
    if not len(mesh.faces) or mesh.faces.min() < 0 or mesh.faces.max() >= len(mesh.vertices):
        raise InputError(f"{path} holds no usable triangles.")
    if not np.isfinite(mesh.vertices).all():
        raise InputError(f"{path} has vertices that are not finite numbers.")
    if file_type == "stl":  # STL stores unindexed triangles.
        mesh.merge_vertices(digits_vertex=12)
    return mesh


def _normalise_obj(path: Path) -> BytesIO:
    """Remove byte order marks, indents and tabs: trimesh skips a vertex after one, which shifts all later indices."""
    content = path.read_bytes().removeprefix(BOM_UTF8).replace(b"\r\n", b"\n")
    content = content.translate(bytes.maketrans(b"\r\t", b"\n "))
    return BytesIO(re.sub(rb"\n +", b"\n", content.lstrip(b" ")))


def to_mesh(value: object, textured: bool = False) -> trimesh.Trimesh:
    """Return `value` if it is a Trimesh, otherwise read it as a path."""
    if isinstance(value, trimesh.Trimesh):
        return value
    return read_mesh(to_path(value, "A mesh that is not a Trimesh"), textured)


def write_mesh(path: Path, mesh: trimesh.Trimesh) -> None:
    with write_atomically(path) as temporary_path:
        mesh.export(temporary_path)
