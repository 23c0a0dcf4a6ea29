"""End-to-end tests of ambiguous inputs."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from PIL import Image
from torch.testing import assert_close

import h3dnet
from h3dnet.datasets.collections import list_scenes
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.io.input_source import open_input
from h3dnet.preprocess.observations import build_observations
from tests.input_files import make_rgba_image, transform_camera_archive, write_rgba_images, write_transforms
from tests.shapes import DEMO_DIRECTORY, load_coarse_method
from tests.workflows.fits import ONE_STEP_OPTIONS, fit_sparse_head

FIT_OPTIONS = [*ONE_STEP_OPTIONS, "export=false"]


def read_run_record(directory):
    return json.loads((directory / "run.json").read_text())


def set_scene_unit(scene, unit_mm):
    (scene / "full_head.obj").unlink()
    rescale = np.diag([*[unit_mm] * 3, 1])
    transform_camera_archive(scene, lambda matrices: {name: matrix @ rescale for name, matrix in matrices.items()})
    return scene


def test_stale_prepared_scene_is_not_used_for_new_images(cli, demo_scene, tmp_path):
    image_directory = write_rgba_images(demo_scene, tmp_path / "p", [1])
    cli("prepare", f"input={image_directory}", f"out={image_directory}/prepared")
    (image_directory / "1.png").unlink()
    cli("reconstruct", write_rgba_images(demo_scene, image_directory, [0]), f"out={tmp_path}/run", *FIT_OPTIONS)
    assert [record["name"] for record in read_run_record(tmp_path / "run")["pictures"]] == ["0.png"]
    assert "Used 0.png, and not prepared/." in read_run_record(tmp_path / "run")["warnings"]

    h3dnet.prepare(image_directory, image_directory)
    assert len(h3dnet.load_scene(image_directory)) == 1
    Image.fromarray(make_rgba_image(demo_scene, 2)).save(image_directory / "0.png")
    with pytest.raises(h3dnet.InputError, match=r"a prepared scene .* not made from \(0\.png\)"):
        h3dnet.reconstruct(image_directory)


def test_list_scenes_includes_misnamed_scene_and_reports_skipped_entries(tmp_path):
    for name in "abc":
        shutil.copytree(DEMO_DIRECTORY, tmp_path / name)
    (tmp_path / "c/cameras.npz").rename(tmp_path / "c/cameras.npz.txt")
    (tmp_path / "notes").mkdir()
    shutil.copy(DEMO_DIRECTORY / "image/img_0000.jpg", tmp_path / "teaser.jpg")
    scenes, notices, _ = list_scenes(tmp_path)
    assert ([scene.name for scene in scenes], notices) == (
        list("abc"),
        ["Used a/, b/, c/, and not teaser.jpg, notes/."],
    )
    with pytest.raises(h3dnet.InputError, match=r"cameras\.npz\.txt"):
        open_input(tmp_path / "c")


def test_list_scenes_rejects_image_beside_subject_directories(demo_scene, tmp_path):
    for directory in (tmp_path, tmp_path / "a", tmp_path / "b"):
        write_rgba_images(demo_scene, directory, [0])
    with pytest.raises(h3dnet.InputError, match=r"0\.png.*a/, b/"):
        list_scenes(tmp_path)


def test_swapped_side_cameras_raise_with_view_names(demo_scene):
    with pytest.raises(h3dnet.FitError, match=r"view 1, view 2.*(swapped|another view's)"):
        fit_sparse_head(replace(demo_scene, cameras=demo_scene.cameras[[0, 2, 1]]), steps=4, cell_mm=4)


def test_swapped_rear_cameras_raise_with_view_names(ring_scene):
    ring = h3dnet.load_scene(ring_scene)
    with pytest.raises(h3dnet.FitError, match=r"view 3, view 4: its camera"):
        fit_sparse_head(replace(ring, cameras=ring.cameras[[0, 1, 2, 4, 3, 5, 6, 7]]), steps=4, cell_mm=4)


@pytest.mark.parametrize("masks", ["absent", "white"])
def test_views_json_applies_when_masks_are_generated(cli, scene_copy, tmp_path, masks):
    for path in scene_copy.glob("mask/*"):
        Image.new("L", (512, 512), 255).save(path)
    if masks == "absent":
        shutil.rmtree(scene_copy / "mask")
    (set_scene_unit(scene_copy, 1000) / "views.json").write_text('{"1": [2]}')
    (scene_copy / "image/img_0000.jpg").write_bytes(b"never read")
    cli("reconstruct", f"scene={scene_copy}", "views=V1", f"out={tmp_path}/run", *FIT_OPTIONS)
    assert [record["name"] for record in read_run_record(tmp_path / "run")["pictures"]] == ["img_0002.jpg"]
    assert h3dnet.load_scene(tmp_path / "run/scene", "V1").views == [2]
    assert 0.2 < trimesh.load_mesh(tmp_path / "run/mesh.ply").extents[1] < 0.5


@pytest.mark.parametrize("unit_mm", [1000, 300])
def test_single_view_infers_unit_from_all_cameras(scene_copy, unit_mm):
    head = fit_sparse_head(h3dnet.load_scene(set_scene_unit(scene_copy, unit_mm), "V1"))
    mouth_width = np.linalg.norm(head.landmarks["left_lips"] - head.landmarks["right_lips"])
    assert unit_mm * mouth_width == pytest.approx(50, 0.2)
    assert head.size_source == "unknown"


@pytest.mark.parametrize(("unit_mm", "source"), [(1000, "calibration"), (750, "unknown"), (1300, "unknown")])
def test_size_source_is_calibration_only_for_standard_units(cli, scene_copy, tmp_path, unit_mm, source):
    scene = set_scene_unit(scene_copy, unit_mm)
    cli("reconstruct", scene, f"out={tmp_path}/run", *ONE_STEP_OPTIONS, "triangles=1000", "texture_size=256")
    stl, ply = (trimesh.load_mesh(tmp_path / "run" / name) for name in ("head.stl", "mesh.ply"))
    assert np.cbrt(stl.volume / ply.volume) == pytest.approx(unit_mm, rel=0.1 if source == "unknown" else 1e-3)
    assert read_run_record(tmp_path / "run")["size_source"] == source


def test_pupils_mm_and_unit_are_mutually_exclusive(demo_scene):
    with pytest.raises(h3dnet.InputError, match="pupils_mm= and unit= would both set the size"):
        fit_sparse_head(demo_scene, pupils_mm=70, unit="mm")


def test_estimated_cameras_remain_uncalibrated_after_masks_are_deleted(demo_scene, tmp_path):
    h3dnet.prepare([make_rgba_image(demo_scene, view) for view in (0, 1)], tmp_path)
    shutil.rmtree(tmp_path / "mask")
    head = fit_sparse_head(tmp_path)
    assert head.size_source == "unknown"
    assert abs(head.landmarks["nose_tip"] - [0, 4, 131]).max() < 15
    assert [record["name"] for record in head.pictures] == ["picture 0", "picture 1"]


def test_nerfstudio_mask_path_marks_ignored_pixels(demo_scene, prior, tmp_path):
    directory = write_transforms(demo_scene, tmp_path / "in")
    (directory / "transforms.json").write_text((directory / "transforms.json").read_text().replace("fg_mask", "mask"))
    window = np.zeros((512, 512), bool)
    window[10:420, 60:450] = True
    for view in (0, 1):  # View 2 retains its silhouette mask, which ignores only the background.
        Image.fromarray(window).save(directory / f"mask/mask_000{view}.png")
    h3dnet.prepare(directory, tmp_path / "scene")
    scene = h3dnet.load_scene(tmp_path / "scene")
    assert_close(scene.cameras.projections, demo_scene.cameras.projections, rtol=1e-5, atol=1e-2)
    actual, expected = scene.masks[1][window] > 127, demo_scene.masks[1][window] > 127
    assert (actual & expected).sum() / (actual | expected).sum() > 0.95
    assert list(scene.ignored) == [0, 1]
    np.testing.assert_array_equal(scene.masks[2], demo_scene.masks[2])
    views = PosedViews.from_observations(build_observations(scene, prior.anchors), scene.cameras.centres.device, 0.6)
    chest_weights = views.compute_mask_distances(views.to_tensor([[0, -175, 20]]))[1][:, 0]
    assert (chest_weights > 0).tolist() == [True, True, False]


@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_rotated_images_without_exif_produce_upright_head(demo_scene, quarter_turns):
    images = [np.rot90(make_rgba_image(demo_scene, view), quarter_turns) for view in range(2)]
    head = fit_sparse_head(images, steps=4, cell_mm=4)
    assert not head.warnings
    assert head.landmarks["left_eye"] - head.landmarks["left_lips"] == pytest.approx([-7, 68, -10], abs=12)


def test_close_up_produces_watertight_mesh(demo_scene):
    image = Image.fromarray(demo_scene.images[0]).crop((176, 130, 336, 330)).resize((800, 1000))
    assert fit_sparse_head([np.asarray(image)], steps=3).mesh.is_watertight


@pytest.mark.parametrize(
    "call_api",
    [
        lambda scene: h3dnet.load_scene([DEMO_DIRECTORY]),
        lambda scene: h3dnet.load_scene(DEMO_DIRECTORY, 3),
        lambda scene: h3dnet.load_prior(3),
        lambda scene: h3dnet.prepare(DEMO_DIRECTORY, None),
        lambda scene: h3dnet.prepare(scene, "unwritten"),
        lambda scene: h3dnet.evaluate(DEMO_DIRECTORY / "full_head.obj", scene),
        lambda scene: h3dnet.evaluate([1], DEMO_DIRECTORY),
        lambda scene: h3dnet.evaluate(DEMO_DIRECTORY / "full_head.obj", DEMO_DIRECTORY, "landmarks.txt"),
        lambda scene: h3dnet.synthesize(scene, "unwritten"),
        lambda scene: h3dnet.reconstruct(scene, 3),
        lambda scene: h3dnet.reconstruct(scene, prior=[1]),
        lambda scene: h3dnet.reconstruct(scene, "pixel2mesh", steps=3),
        lambda scene: h3dnet.reconstruct(scene, replace(load_coarse_method(), field={})),
        lambda scene: h3dnet.reconstruct(scene, replace(load_coarse_method(), weights={"symmetry": 1.0})),
    ],
)
def test_api_rejects_invalid_arguments(demo_scene, call_api):
    with pytest.raises(h3dnet.InputError):
        call_api(demo_scene)
