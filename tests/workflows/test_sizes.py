"""Tests of metric scale from a reference card or a known measurement, and of the export settings."""

import json

import numpy as np
import pytest
import trimesh
from PIL import Image

import h3dnet
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.geometry.transforms import get_scale
from h3dnet.io.input_source import open_input
from h3dnet.postprocess.card_size import estimate_scale_from_card
from h3dnet.postprocess.sizes import ScaleReference, estimate_metric_size
from h3dnet.preprocess.reference_card import find_card
from tests.cards import render_card
from tests.input_files import write_rgba_images
from tests.shapes import DEMO_DIRECTORY
from tests.workflows.fits import ONE_STEP_OPTIONS, SPARSE_OPTIONS


@pytest.fixture(scope="module")
def reference_card_renderer(demo_scene):
    ground_truth = read_ground_truth(DEMO_DIRECTORY)
    return lambda *appearance: render_card(
        demo_scene.images[0], demo_scene.cameras[[0]], ground_truth.mesh, ground_truth.landmark_points, *appearance
    )


@pytest.mark.parametrize("appearance", [((240, 240, 240), (-15, 8, 12), 2, True), ((25, 30, 90), (5, -15, -14), 3)])
def test_tilted_occluded_reference_card_matches_calibrated_scale(demo_head, prior, reference_card_renderer, appearance):
    head, image = demo_head._exporter.head, np.rot90(reference_card_renderer(*appearance))
    scale = estimate_scale_from_card(find_card(open_input([image]), prior.anchors), head)
    assert scale == pytest.approx(get_scale(head.world_from_head), rel=0.015)


def test_missing_reference_card_and_conflicting_scale_options_raise(demo_scene):
    with pytest.raises(h3dnet.InputError, match="No card was found on the forehead in picture 0"):
        h3dnet.reconstruct(demo_scene, card=demo_scene.images[0])
    with pytest.raises(h3dnet.InputError, match=r"card= and known_mm\.nose_width= would both"):
        h3dnet.reconstruct(demo_scene, card=demo_scene.images[0], known_mm={"nose_width": 35})


def test_reference_card_image_sets_scale_and_is_excluded_from_views(cli, demo_scene, reference_card_renderer, tmp_path):
    image_directory = write_rgba_images(demo_scene, tmp_path / "in")
    Image.fromarray(reference_card_renderer((0, 200, 0))).save(image_directory / "0 card.jpg")
    options = [*SPARSE_OPTIONS, "steps=3", "cell_mm=4", "triangles=3000", "texture_size=256", "cut_at_neck=true"]
    cli("reconstruct", image_directory, "card=0 card.jpg", f"out={tmp_path}/run", *options)
    run, landmarks = h3dnet.load_run(tmp_path / "run"), read_ground_truth(DEMO_DIRECTORY).landmark_points
    assert (run.size_source, [record["name"] for record in run.pictures]) == ("card", ["0.png", "1.png", "2.png"])
    spreads = [
        np.linalg.norm(np.array([points[name] for name in landmarks]).std(axis=0))
        for points in (run.landmarks, landmarks)
    ]
    assert spreads[0] == pytest.approx(spreads[1], rel=0.04)
    assert len(h3dnet.load_scene(tmp_path / "run/scene")) == 3

    stl, glb = (trimesh.load_mesh(tmp_path / "run" / name) for name in ("head.stl", "head.glb"))
    assert (len(glb.faces), glb.visual.material.baseColorTexture.size) == (3000, (256, 256))
    assert stl.is_watertight
    assert stl.extents[0] < 240 < run.mesh.extents[0]
    assert run.landmarks["menton"][1] - 60 < stl.bounds[0, 1] < run.landmarks["menton"][1] - 5
    assert 1e9 * glb.volume == pytest.approx(stl.volume, rel=0.03)


def test_known_measurement_sets_scale_and_implausible_value_raises(cli, demo_scene, demo_head, tmp_path):
    image_directory, options = write_rgba_images(demo_scene, tmp_path / "in", [0]), [*ONE_STEP_OPTIONS, "export=false"]
    cli("reconstruct", image_directory, "known_mm.head_length=180", f"out={tmp_path}/run", *options)
    assert h3dnet.measure(tmp_path / "run")["head_length"]["mm"] == 180
    assert json.loads((tmp_path / "run/run.json").read_text())["size_source"] == "measurement"
    head = demo_head._exporter.head
    with pytest.raises(h3dnet.InputError, match=r"head 1.% of an average adult's"):
        estimate_metric_size(head, ScaleReference({"head_circumference": 58}))
