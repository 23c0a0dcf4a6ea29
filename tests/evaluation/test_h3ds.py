import importlib
import json
import logging
import shutil
import sys
import tomllib
import types
from importlib.resources import files

import numpy as np
import pytest
import trimesh

import h3dnet
from h3dnet.datasets.collections import list_scenes
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.datasets.h3ds import read_official_view_sets
from h3dnet.geometry.transforms import sample_similarity
from tests.shapes import DEMO_DIRECTORY

SCENE = "1b2a8613401e42a8"
VERSIONS = {"0.2": "config_v1.toml", "0.4": "config_v2.toml"}


@pytest.fixture
def root(tmp_path):
    shutil.copytree(DEMO_DIRECTORY, tmp_path / SCENE, ignore=shutil.ignore_patterns("views.json"))
    (tmp_path / "version.txt").write_text("0.4\n")
    return tmp_path


@pytest.fixture
def h3ds_module(monkeypatch):
    """The h3ds.dataset module. It needs the np.int alias. cv2 is unused and needs a display library, so is stubbed."""
    monkeypatch.setattr(np, "int", int, raising=False)
    monkeypatch.setitem(sys.modules, "cv2", types.ModuleType("cv2"))
    monkeypatch.setattr(logging, "_loggerClass", logging.getLoggerClass())  # h3ds sets it globally.
    return importlib.import_module("h3ds.dataset")


@pytest.mark.parametrize("with_landmarks", [False, True], ids=["in the scene's frame", "with landmarks"])
def test_official_score_matches_h3ds_package(root, h3ds_module, with_landmarks):
    scan = read_ground_truth(DEMO_DIRECTORY)
    mesh, indices = scan.mesh, scan.landmarks
    mesh.vertices = 1.02 * mesh.vertices + 2 * np.sin(mesh.vertices[:, ::-1] / 20)
    if with_landmarks:
        mesh.apply_transform(sample_similarity(np.random.default_rng(0), max_translation=5, scale=0.01))
    landmarks = {name: mesh.vertices[index] for name, index in indices.items()} if with_landmarks else None
    scores = h3dnet.evaluate(mesh, root / SCENE, landmarks)
    h3ds_mesh, dataset = h3ds_module.Mesh(), h3ds_module.H3DS(str(root))
    h3ds_mesh.vertices, h3ds_mesh.faces = np.array(mesh.vertices), np.array(mesh.faces)
    for name, region in (("face_mm", "face_sphere"), ("head_mm", None)):
        errors = dataset.evaluate_scene(SCENE, h3ds_mesh, indices if with_landmarks else None, region)[0]
        assert errors.mean() > 0.5
        assert scores["h3ds"][name] == pytest.approx(errors.mean(), abs=0.001)


@pytest.mark.parametrize("version", VERSIONS)
def test_scenes_tags_and_view_sets_match_h3ds_package(root, version):
    (root / "version.txt").write_text(version)
    scenes = tomllib.loads(files("h3ds").joinpath(VERSIONS[version]).read_text())["scenes"]
    assert {path.name: read_official_view_sets(path) for path in list_scenes(root).scenes} == {
        name: scene["default_views_configs"] for name, scene in scenes.items()
    }
    tagged = [name for name, scene in scenes.items() if "h3d-net" in scene.get("tags", [])]
    assert [path.name for path in list_scenes(root, "h3d-net").scenes] == tagged
    assert len(tagged) == 10


def test_scene_in_dataset_directory_uses_official_views(root):
    scene, cameras = root / SCENE, dict(np.load(DEMO_DIRECTORY / "cameras.npz"))
    for view in range(3, 66):
        shutil.copy(DEMO_DIRECTORY / "image/img_0000.jpg", scene / f"image/img_{view:04d}.jpg")
        shutil.copy(DEMO_DIRECTORY / "mask/mask_0000.png", scene / f"mask/mask_{view:04d}.png")
        cameras[f"world_mat_{view}"] = cameras["world_mat_0"]
    np.savez(scene / "cameras.npz", **cameras)
    assert h3dnet.load_scene(scene, "V3").views == [0, 18, 65]


def test_unknown_tag_or_version_raises_input_error(root):
    with pytest.raises(h3dnet.InputError, match="h3d-net"):
        list_scenes(root, "h3dnet")
    (root / "version.txt").write_text("0.9")
    with pytest.raises(h3dnet.InputError, match=r"0\.9"):
        list_scenes(root)


def test_textured_scan_preserves_vertex_order(root):
    ground_truth = read_ground_truth(DEMO_DIRECTORY)
    vertices = "".join(f"v {x} {y} {z}\n" for x, y, z in ground_truth.mesh.vertices)
    faces = "".join(f"f {a}/{n % 2 + 1} {b}/2 {c}/3\n" for n, (a, b, c) in enumerate(ground_truth.mesh.faces[::-1] + 1))
    (root / SCENE / "full_head.obj").write_text(f"mtllib a.mtl\n{vertices}vt 0 0\nvt 1 0\nvt 0 1\nusemtl skin\n{faces}")
    assert np.array_equal(read_ground_truth(root / SCENE).mesh.vertices, ground_truth.mesh.vertices)


def test_evaluate_by_tag_scores_external_meshes_and_fails_missing_scenes(root, cli):
    (root / "predictions").mkdir()
    trimesh.load_mesh(DEMO_DIRECTORY / "full_head.obj").export(root / "predictions" / f"{SCENE}.ply")
    paths = f"mesh={root}/predictions", f"out={root}/runs"
    with pytest.raises(SystemExit, match="Not every job"):
        cli("evaluate", f"scene={root}", "tag=h3d-net", "label=MVFNet", "views=V3", *paths)
    statuses = [json.loads(path.read_text())["status"] for path in root.glob("runs/*/run.json")]
    assert sorted(statuses) == ["failed"] * 9 + ["finished"]
    cli("report", f"runs={root}/runs")
    assert "| MVFNet | 9 of 10 failed |" in (root / "runs/report/report.md").read_text()
