"""Every reader returns a valid result or raises InputError for a corrupt file."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from h3dnet import InputError, load_scene
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.datasets.ground_truth import read_landmarks
from h3dnet.geometry.landmarks import CORE_LANDMARKS
from h3dnet.io.input_source import open_input
from h3dnet.io.meshes import read_mesh
from tests.input_files import write_colmap, write_transforms
from tests.shapes import DEMO_DIRECTORY, write_sphere_ground_truth

TOKENS = [b"", b"0", b"-1", b"nan", b"1e999", b"null", b"[]", b'"a"', b"\xff" * 8, b" ", b"\n", b"9" * 30]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(TOKENS) | st.binary(max_size=4)),
    min_size=1,
    max_size=3,
)
VALUES = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=3),
    lambda children: st.lists(children, max_size=4) | st.dictionaries(st.sampled_from(["3", "name", "view"]), children),
    max_leaves=8,
)
SPHERE = trimesh.creation.icosphere(4, 50)


def read_projections(directory):
    return [image.camera.projections for image in open_input(directory).images.values()]


READERS = {
    "scene/cameras.npz": lambda root: [load_scene(root / "scene", [0]).cameras.projections],
    "scene/views.json": lambda root: [load_scene(root / "scene", "V1").views],
    "text/sparse/0/cameras.txt": lambda root: read_projections(root / "text"),
    "text/sparse/0/images.txt": lambda root: read_projections(root / "text"),
    "binary/sparse/0/cameras.bin": lambda root: read_projections(root / "binary"),
    "binary/sparse/0/images.bin": lambda root: read_projections(root / "binary"),
    "nerf/transforms.json": lambda root: read_projections(root / "nerf"),
    "ball/landmarks.txt": lambda root: read_landmarks(root / "ball/landmarks.txt", SPHERE).values(),
    "ball/landmarks.json": lambda root: read_landmarks(root / "ball/landmarks.json", SPHERE).values(),
    "ball/regions/face.txt": lambda root: read_ground_truth(root / "ball").regions.values(),
}


@pytest.fixture(scope="module")
def root(demo_scene, tmp_path_factory):
    root = tmp_path_factory.mktemp("valid")
    for name in ("scene", "changed"):
        shutil.copytree(DEMO_DIRECTORY, root / name)
    write_colmap(demo_scene, root / "text")
    write_colmap(demo_scene, root / "binary", binary=True)
    write_transforms(demo_scene, root / "nerf")
    (root / "ball").mkdir()
    write_sphere_ground_truth(root / "ball", 50)
    (root / "ball/landmarks.json").write_text(json.dumps(CORE_LANDMARKS))
    return root


def read_with_content(root, name, content):
    original = (root / name).read_bytes()
    try:
        (root / name).write_bytes(content)
        return [np.asarray(array) for array in READERS[name](root)]
    finally:
        (root / name).write_bytes(original)


@pytest.mark.parametrize("name", READERS)
@given(edits=EDITS)
def test_corrupt_bytes_give_finite_result_or_input_error(root, name, edits):
    content = bytearray((root / name).read_bytes())
    for position, length, token in edits:
        content[int(position * len(content)) : int(position * len(content)) + length] = token
    with suppress(InputError):
        assert all(np.isfinite(array).all() for array in read_with_content(root, name, content))


@pytest.mark.parametrize("name", [name for name in READERS if name.endswith(".json")])
@given(index=st.integers(0, 20), value=VALUES)
def test_wrong_json_type_gives_finite_result_or_input_error(root, name, index, value):
    content = json.loads((root / name).read_text())
    content[list(content)[index % len(content)]] = value
    with suppress(InputError):
        assert all(np.isfinite(array).all() for array in read_with_content(root, name, json.dumps(content).encode()))


@given(edits=st.lists(st.tuples(st.integers(0, 11), st.floats()), min_size=1, max_size=3))
def test_arbitrary_projection_gives_finite_cameras_or_input_error(root, edits):
    matrices = dict(np.load(root / "scene/cameras.npz"))
    for index, value in edits:
        matrices["world_mat_1"].flat[index] = value
    np.savez(root / "changed/cameras.npz", **matrices)
    with suppress(InputError):
        assert load_scene(root / "changed", [0, 1]).cameras.projections.isfinite().all()


@pytest.mark.parametrize(
    "name", ["scene/views.json", "ball/landmarks.txt", "ball/landmarks.json", "ball/regions/face.txt"]
)
def test_text_with_bom_and_crlf_parses_identically(root, name):
    text = (root / name).read_text()
    windows_text = "\ufeff\r\n" + text.upper().replace("\n", "\r\n\r\n")
    np.testing.assert_equal(
        read_with_content(root, name, windows_text.encode()), read_with_content(root, name, text.encode())
    )


@given(
    has_bom=st.booleans(),
    indent=st.sampled_from(["", " ", "\t"]),
    separator=st.sampled_from([" ", "  ", "\t"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
)
def test_obj_vertex_order_is_independent_of_whitespace(root, has_bom, indent, separator, newline):
    lines = ["v 9 9 9", "v 0 0 0", "v 1 0 0", "v 0 1 0", "v 0 0 1", "f 1 2 3", "f 2 3 4"]
    (root / "a.OBJ").write_bytes(
        ("\ufeff" * has_bom + "".join(indent + line.replace(" ", separator) + newline for line in lines)).encode()
    )
    mesh = read_mesh(root / "a.OBJ")
    assert (mesh.vertices[:2].tolist(), mesh.faces.tolist()) == ([[9, 9, 9], [0, 0, 0]], [[0, 1, 2], [1, 2, 3]])


def test_obj_texture_is_loaded(tmp_path):
    box = trimesh.creation.box()
    box.visual = trimesh.visual.TextureVisuals(box.vertices[:, :2] + 0.5, image=Image.new("RGB", (4, 4), "red"))
    box.export(tmp_path / "a.obj")
    assert read_mesh(tmp_path / "a.obj", textured=True).visual.material.image.getpixel((0, 0))[:3] == (255, 0, 0)
