import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter
from torch.testing import assert_close

import h3dnet
from h3dnet.geometry.cameras import compute_yaws
from h3dnet.io.input_source import open_input
from h3dnet.preprocess.view_selection import select_uncalibrated_views
from h3dnet.runs.logger import RunLogger
from tests.input_files import write_colmap, write_rgba_images, write_video
from tests.shapes import DEMO_DIRECTORY
from tests.workflows.fits import fit_sparse_head


@pytest.fixture
def image_directory(tmp_path):
    return shutil.copytree(DEMO_DIRECTORY / "image", tmp_path / "images")


def test_invalid_images_are_rejected_with_problem_codes(image_directory, prior, demo_scene):
    front = Image.fromarray(demo_scene.images[0])
    front.filter(ImageFilter.GaussianBlur(5)).save(image_directory / "shaken.jpg")
    Image.fromarray(np.hstack([demo_scene.images[0][:, 100:-100]] * 2)).save(image_directory / "twins.jpg")
    Image.new("RGB", (300, 200), "grey").save(image_directory / "wall.PNG")
    (image_directory / "torn.jpg").write_bytes((image_directory / "img_0000.jpg").read_bytes()[:3000])
    crops, faceless, rejected = select_uncalibrated_views(open_input(image_directory), prior.anchors, RunLogger())
    problems = {record.name: record.summary["problems"] for record in rejected}
    assert problems == {"shaken.jpg": ["blurred"], "twins.jpg": ["several_faces"], "torn.jpg": ["unreadable"]}
    assert [crop.record.name for crop in faceless] == ["wall.PNG"]
    assert [compute_yaws(crop.camera.centres.numpy())[0] for crop in crops] == pytest.approx([0, -45, 45], abs=12)


def test_image_without_face_raises_with_file_name(cli, tmp_path):
    Image.new("RGB", (300, 200), "grey").save(tmp_path / "wall.jpg")
    with pytest.raises(SystemExit, match=r"wall\.jpg: no face found"):
        cli("reconstruct", f"scene={tmp_path}/wall.jpg", f"out={tmp_path}/run")
    assert not (tmp_path / "run/scene").exists()
    assert "wall.jpg was rejected" in (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "run/run.json").read_text())["pictures"][0]["problems"] == ["no_face"]


def test_prepare_applies_and_strips_exif_and_generates_mask(cli, demo_scene, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 57
    Image.fromarray(np.rot90(demo_scene.images[1])).save(tmp_path / "me.jpg", exif=exif, quality=95)
    assert cli("prepare", f"input={tmp_path}/me.jpg", f"out={tmp_path}/scene").startswith("Prepared 1 view")
    scene = h3dnet.load_scene(tmp_path / "scene")
    actual, expected = scene.masks[0] > 127, demo_scene.masks[1] > 127
    assert (actual & expected).sum() / (actual | expected).sum() > 0.95
    assert scene.cameras.focals.item() == pytest.approx(demo_scene.cameras.focals[1].item(), rel=0.01)
    assert not Image.open(tmp_path / "scene/image/img_0000.jpg").getexif()


def test_video_selection_picks_sharpest_frame_per_yaw(prior, demo_scene, tmp_path):
    blurred = [np.asarray(Image.fromarray(image).filter(ImageFilter.GaussianBlur(2))) for image in demo_scene.images]
    frames = [blurred[1], demo_scene.images[1], demo_scene.images[0], blurred[0], blurred[2], demo_scene.images[2]]
    crops, *_ = select_uncalibrated_views(
        open_input(write_video(tmp_path / "a.mov", frames, rotation=90)), prior.anchors, RunLogger()
    )
    assert {f"a.mov at {seconds} s" for seconds in (0.2, 0.4, 1.0)} <= {crop.record.name for crop in crops}
    assert "a.mov at 0.6 s" not in {crop.record.name for crop in crops}


def test_colmap_cameras_and_masks_are_preserved_after_view_deletion(demo_scene, tmp_path):
    assert not h3dnet.prepare(write_colmap(demo_scene, tmp_path / "model"), tmp_path / "scene")
    (tmp_path / "scene/image/img_0001.jpg").unlink()
    scene = h3dnet.load_scene(tmp_path / "scene")
    assert_close(scene.cameras.projections, demo_scene.cameras[[0, 2]].projections, rtol=1e-5, atol=1e-2)
    np.testing.assert_array_equal(scene.masks, demo_scene.masks[::2])
    with pytest.raises(h3dnet.InputError, match="already contains"):
        h3dnet.prepare(tmp_path / "model", tmp_path / "scene")


def test_prepare_generates_mask_for_rear_view(ring_scene, tmp_path):
    shutil.copytree(ring_scene, tmp_path / "bare", ignore=shutil.ignore_patterns("mask", "img_000[2356].jpg"))
    matrices = dict(np.load(ring_scene / "cameras.npz"))
    np.savez(
        tmp_path / "bare/cameras.npz", **{f"world_mat_{view}": matrices[f"world_mat_{view}"] for view in (0, 1, 4, 7)}
    )
    h3dnet.prepare(tmp_path / "bare", tmp_path / "scene")
    actual, expected = (
        h3dnet.load_scene(directory, [view]).masks[0] > 127
        for directory, view in ((tmp_path / "scene", 4), (ring_scene, 4))
    )
    assert (actual & expected).sum() / (actual | expected).sum() > 0.9
    assert json.loads((tmp_path / "scene/capture.json").read_text())["cameras_guessed"] is False


def test_prepared_scene_reuses_landmarks_without_detection(demo_scene, tmp_path, monkeypatch):
    h3dnet.prepare(write_rgba_images(demo_scene, tmp_path / "images", [0]), tmp_path / "scene")
    monkeypatch.setattr("h3dnet.predictors.detection.run_model", None)
    assert fit_sparse_head(tmp_path / "scene").mesh.is_watertight


def test_mask_includes_dark_hair_and_excludes_second_person(demo_scene, tmp_path):
    image, expected = demo_scene.images[0].copy(), demo_scene.masks[0] > 127
    top_row = np.flatnonzero(expected.any(axis=1))[0]
    rows, columns = np.indices(expected.shape)
    hair = (np.hypot(rows - top_row - 75, columns - 256) < 115) & ~expected & (rows < top_row + 170)
    image[hair] = np.random.default_rng(0).integers(10, 45, (hair.sum(), 1))
    second_image, second_mask = (
        Image.fromarray(arrays[1]).reduce(3) for arrays in (demo_scene.images, demo_scene.masks)
    )
    composite = Image.fromarray(image)
    composite.paste(second_image, (355, 235), second_mask)
    h3dnet.prepare([np.asarray(composite)], tmp_path)
    actual = h3dnet.load_scene(tmp_path).masks[0] > 127
    assert actual[hair].mean() > 0.9
    assert actual[expected].mean() > 0.9
    assert actual[270:320, 425:455].mean() < 0.05
