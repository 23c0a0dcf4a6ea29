"""Tests that results report their uncertainty and store no background pixels."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import scipy.ndimage
import trimesh
from PIL import ExifTags, Image

import h3dnet
from h3dnet.cli.launch import launch_command
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import get_scale
from h3dnet.postprocess.sizes import ScaleReference, estimate_metric_size
from h3dnet.synthetic.renderer import build_mesh_albedo
from tests.cards import render_card
from tests.input_files import make_rgba_image, transform_camera_archive, write_rgba_images
from tests.shapes import DEMO_DIRECTORY
from tests.workflows.fits import SPARSE_OPTIONS, fit_sparse_head

BACKGROUND_COLOUR, Tag = (255, 0, 255), ExifTags.Base


def compute_measured_fraction(head):
    is_face = np.linalg.norm(head.mesh.vertices - head.landmarks["nose_tip"], axis=1) < 70
    return np.mean(head.mesh.vertex_attributes["confidence"][is_face] > 0.5)


def write_exif_images(scene, directory, crop=0, **tags):
    """Write RGBA images with the EXIF `tags`, cropped by `crop` pixels at every edge."""
    (exif := Image.Exif()).get_ifd(ExifTags.IFD.Exif).update({Tag[name]: value for name, value in tags.items()})
    directory.mkdir()
    for view in scene.views:
        pixels = make_rgba_image(scene, view)[crop : 512 - crop, crop : 512 - crop]
        Image.fromarray(pixels).save(directory / f"{view}.png", exif=exif.tobytes(), compress_level=1)
    return directory


def test_burst_without_parallax_has_low_confidence(demo_scene, demo_head, tmp_path, monkeypatch):
    front = Image.fromarray(make_rgba_image(demo_scene, 0))
    burst = [np.array(front.rotate(roll, Image.BICUBIC, translate=(3 * roll, roll))) for roll in (3, -4)]
    monkeypatch.setattr("h3dnet.preprocess.reference_card.find_outline", lambda *_: None)  # Takes a second per image.
    head = fit_sparse_head(burst, steps=3, cell_mm=4)
    assert compute_measured_fraction(head) == 0
    assert [head.problems, *(record["problems"] for record in head.pictures)] == [["no_parallax"]] * 3
    assert compute_measured_fraction(demo_head) > 0.5
    assert demo_head.problems == []
    replace(head, size_margin=0).save(tmp_path)
    assert all(value["uncertainty_mm"] > 0.079 * value["mm"] for value in h3dnet.measure(tmp_path).values())


def test_exif_dimensions_reveal_cropping(demo_scene, tmp_path):
    focal = demo_scene.cameras.focals[0].item()
    film_mm = round(focal / np.hypot(1296, 1296) * 43.27)
    tags = {"FocalLengthIn35mmFilm": film_mm, "ExifImageWidth": 1296, "ExifImageHeight": 1296}
    h3dnet.prepare(write_exif_images(demo_scene, tmp_path / "in", 40, **tags), tmp_path / "scene")
    scene = h3dnet.load_scene(tmp_path / "scene")
    assert scene.cameras.focals.numpy() == pytest.approx(focal, rel=0.03)
    assert min(record.focal_sigma for record in scene.records) > 1


def test_fit_corrects_wrong_exif_focal_length(demo_scene, tmp_path):
    focal = demo_scene.cameras.focals[0].item()
    film_mm = round(focal / 3 / 724 * 43.27)
    head = fit_sparse_head(write_exif_images(demo_scene, tmp_path / "in", FocalLengthIn35mmFilm=film_mm), steps=3)
    assert head.cameras.focals.numpy() == pytest.approx(focal, rel=0.15)


@pytest.mark.parametrize("scale", [0.8, 1.25])
def test_size_margin_covers_calibration_scale_error(scene_copy, scale):
    rescale = np.diag([1, 1, 1, scale])
    transform_camera_archive(scene_copy, lambda matrices: {name: matrix @ rescale for name, matrix in matrices.items()})
    head = fit_sparse_head(scene_copy)
    assert head.size_source == "calibration"
    assert abs(1 - 1 / scale) < head.size_margin < 0.5
    assert get_scale(head.mm_from_mesh) == pytest.approx(1)


def test_explicit_unit_narrows_margin_and_wrong_unit_raises(demo_head):
    meshed = demo_head._exporter.head
    size = estimate_metric_size(meshed, ScaleReference(unit="mm"))
    assert (size.source, size.mm_per_head_unit) == ("calibration", get_scale(meshed.world_from_head))
    assert size.margin < 0.003
    with pytest.raises(h3dnet.InputError, match="unit= would make the head"):
        estimate_metric_size(meshed, ScaleReference(unit="cm"))
    assert estimate_metric_size(meshed, ScaleReference({"pupil_distance": 70})).source == "pupils"


@pytest.fixture(scope="module")
def image_run(demo_scene, tmp_path_factory):
    """A CLI run on masked images with a BACKGROUND_COLOUR background."""
    root = tmp_path_factory.mktemp("room")
    (root / "in/mask").mkdir(parents=True)
    for view, (image, mask) in enumerate(zip(demo_scene.images, demo_scene.masks, strict=True)):
        is_far = scipy.ndimage.distance_transform_edt(mask < 128) > 25  # About 21 mm.
        pixels = np.where(is_far[..., None], BACKGROUND_COLOUR, image).astype(np.uint8)
        Image.fromarray(pixels).save(root / f"in/{view}.jpg")
        Image.fromarray(mask).save(root / f"in/mask/{view}.png")
    options = [*SPARSE_OPTIONS, "steps=3", "cell_mm=6", "triangles=2000", "texture_size=256"]
    launch_command("reconstruct", [f"scene={root}/in", f"out={root}/out", *options])
    return root / "out"


def test_api_and_cli_produce_identical_mesh(image_run, tmp_path):
    fit_sparse_head(image_run.parent / "in", steps=3).save(tmp_path)
    assert (tmp_path / "mesh.ply").read_bytes() == (image_run / "mesh.ply").read_bytes()


def test_stored_scene_has_no_background_pixels(image_run):
    scene = h3dnet.load_scene(image_run / "scene")
    assert min(np.mean(mask < 128) for mask in scene.masks) > 0.3
    assert all(np.abs(image.astype(int) - BACKGROUND_COLOUR).max(axis=2).min() > 40 for image in scene.images)


def test_undeclared_reference_card_image_is_not_stored(demo_scene, tmp_path):
    ground_truth = read_ground_truth(DEMO_DIRECTORY)
    image_directory = write_rgba_images(demo_scene, tmp_path / "in", [0])
    reference_card_image = render_card(
        demo_scene.images[0], demo_scene.cameras[[0]], ground_truth.mesh, ground_truth.landmark_points, (0, 200, 0)
    )
    Image.fromarray(reference_card_image).save(image_directory / "card.png")
    (warning,) = h3dnet.prepare(image_directory, tmp_path / "scene")
    assert warning.startswith("card.png was rejected: it shows a card")
    assert [record.name for record in h3dnet.load_scene(tmp_path / "scene").records] == ["0.png"]


def test_loaded_run_exports_from_its_scene(image_run, tmp_path):
    run = shutil.copytree(image_run, tmp_path / "moved")
    h3dnet.load_run(run).export(run, triangles=2000, texture_size=256)
    expected, actual = (trimesh.load_mesh(path / "head.glb", process=False) for path in (image_run, run))
    assert actual.volume == pytest.approx(expected.volume, rel=0.01)
    face_points = expected.triangles_center[expected.triangles_center[:, 2] > expected.bounds[1, 2] - 0.04]
    expected_colours, actual_colours = (
        255 * build_mesh_albedo(mesh)(Surface(mesh.vertices, mesh.faces).locate_points(face_points)) ** (1 / 2.2)
        for mesh in (expected, actual)
    )
    assert np.median(np.abs(actual_colours - expected_colours)) < 8 < expected_colours.std(axis=0).min() / 2
    assert (run / "report.html").read_text(encoding="utf-8").count("<figure>") == 3
    head_id = json.loads((run / "run.json").read_text())["head_ids"][0]
    assert trimesh.load_scene(run / "head.glb").metadata["head"] == head_id
    head = h3dnet.load_run(run)
    shutil.copy(run / "scene/image/img_0001.jpg", run / "scene/image/img_0000.jpg")
    with pytest.raises(h3dnet.InputError, match="moved or changed"):
        head.export(tmp_path / "exports")
