"""Tests of all outputs of one reconstruction from uncalibrated images."""

import json

import numpy as np
import pytest
import trimesh
from PIL import Image

from h3dnet import load_method
from h3dnet.cli.launch import launch_command
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.evaluation.alignment import align_points
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import get_scale, transform_points
from h3dnet.synthetic.renderer import build_mesh_albedo
from tests.browser import NEEDS_CHROMIUM, capture_canvas, open_report
from tests.shapes import DEMO_DIRECTORY

PUPILS_MM = 70


@pytest.fixture(scope="module")
def run_directory(demo_scene, tmp_path_factory):
    """A run on RGBA images of mixed sizes and exposures, over a pure green background."""
    root = tmp_path_factory.mktemp("images [é]=1")
    (root / "in").mkdir()
    for view, (image, mask) in enumerate(zip(demo_scene.images, demo_scene.masks, strict=True)):
        pixels = np.dstack([np.where(mask[..., None], image * (1 - 0.12 * view), [0, 255, 0]).astype(np.uint8), mask])
        Image.fromarray(pixels[:, 20 * view : 512 - 20 * view]).save(root / f"in/{view}.png")
    Image.new("RGB", (64, 64)).save(root / "in/wall&amp;.png")
    launch_command("reconstruct", [f"scene={root}/in", f"out={root}/out", f"pupils_mm={PUPILS_MM}", "cell_mm=3"])
    return root / "out"


def test_head_is_accurate_upright_and_scaled_to_pupil_distance(run_directory):
    mesh, ground_truth = trimesh.load_mesh(run_directory / "mesh.ply"), read_ground_truth(DEMO_DIRECTORY)
    face, surface = ground_truth.mesh.vertices[ground_truth.regions["face_sphere"]], Surface(mesh.vertices, mesh.faces)
    landmarks = {
        name: np.array(point) for name, point in json.loads((run_directory / "landmarks.json").read_text()).items()
    }
    face += landmarks["nose_tip"] - ground_truth.landmark_points["nose_tip"]
    alignment = align_points(face, surface, with_scale=True)
    assert surface.compute_distances(transform_points(alignment, face)).mean() / get_scale(alignment) < 0.8
    assert np.trace(alignment[:3, :3]) / get_scale(alignment) > 1 + 2 * np.cos(np.radians(10))
    assert (landmarks["left_pupil"] - landmarks["right_pupil"])[0] == pytest.approx(PUPILS_MM, abs=0.1)
    record = json.loads((run_directory / "run.json").read_text())
    assert "pupils" in record["size"]
    stages = load_method().camera_init | load_method().stages
    assert all(record["solver"][name].keys() >= {"accepted_steps", "rejected_steps", "termination"} for name in stages)
    assert record["warnings"][0] == "wall&amp;.png was rejected: no face found."
    assert record["pictures"] == [
        *({"name": f"{view}.png", "used": True, "problems": []} for view in range(3)),
        {"name": "wall&amp;.png", "used": False, "problems": ["no_face"]},
    ]


def test_exports_have_equal_volume_and_outward_normals(run_directory):
    ply, stl, obj, glb = (
        trimesh.load_mesh(run_directory / name) for name in ("mesh.ply", "head.stl", "head.obj", "head.glb")
    )
    assert stl.is_watertight
    assert [stl.volume, obj.volume, 1e9 * glb.volume] == pytest.approx([ply.volume] * 3, rel=0.01)
    assert (obj.vertex_normals[obj.faces[:, 0]] * obj.face_normals).sum(axis=1).mean() > 0.9
    assert obj.visual.material.image.size == glb.visual.material.baseColorTexture.size == (2048, 2048)
    assert not Image.open(run_directory / "head.jpg").getexif()


def test_texture_matches_vertex_colours_and_excludes_background(run_directory):
    ply, glb = (trimesh.load_mesh(run_directory / name, process=False) for name in ("mesh.ply", "head.glb"))
    surface = Surface(1000 * glb.vertices, glb.faces)
    colours = 255 * build_mesh_albedo(glb)(surface.locate_points(ply.vertices[::7])) ** (1 / 2.2)
    assert np.abs(colours - ply.visual.vertex_colors[::7, :3]).mean() < 5
    red, green, _ = np.asarray(Image.open(run_directory / "head.jpg"), int).reshape(-1, 3).T
    assert (green > red + 70).mean() < 1e-4


@pytest.mark.full
@NEEDS_CHROMIUM
def test_report_opens_offline_and_viewer_rotates(run_directory):
    with open_report(run_directory / "report.html") as (page, viewer):
        screenshots = [capture_canvas(viewer)]
        for name in ("plain", "confidence"):
            viewer.check(f"[value={name}]")
            screenshots.append(capture_canvas(viewer))
        page.mouse.move(300, 300)
        page.mouse.down()
        page.mouse.move(420, 300)
        assert viewer.evaluate("Math.abs(camera.position.x)") > 0.1
        assert len({*screenshots, capture_canvas(viewer)}) == 4
        assert "wall&amp;.png was rejected: no face found" in page.inner_text("body")
        assert page.locator("figure").count() == 4
