"""Cues in `prepare` and `synthesize`."""

import shutil

import numpy as np
import pytest
from PIL import Image

import h3dnet
from h3dnet.errors import InputError
from h3dnet.io.input_source import open_input
from h3dnet.runs.logger import RunLogger
from h3dnet.workflows.prepare import build_scene
from tests.input_files import make_rgba_image, write_colmap
from tests.shapes import DEMO_DIRECTORY


def write_image_copies(directory, paths, reduction):
    """Write each image as the cue `colour`, which must then stay aligned with its image."""
    (directory / "cues/colour").mkdir(parents=True)
    for path in paths:
        Image.open(path).convert("RGB").reduce(reduction).save(directory / f"cues/colour/{path.stem}.png")


def assert_aligned(scene):
    for image, mask, values in zip(scene.images, scene.masks, scene.cues["colour"], strict=True):
        expected, inside = (
            np.asarray(Image.fromarray(layer).resize(values.shape[1::-1], Image.Resampling.BOX))
            for layer in (image, mask)
        )
        shifted = (np.roll(values, shift, (0, 1)) for shift in [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)])
        error, *shifted_errors = (np.nanmean(np.abs(255 * cue - expected)[inside == 255]) for cue in shifted)
        assert error < min(shifted_errors) / 2


@pytest.mark.parametrize("reduction", [1, 2])
def test_cues_are_cropped_with_uncalibrated_images(demo_scene, tmp_path, reduction):
    (tmp_path / "input/image").mkdir(parents=True)
    (tmp_path / "input/image/0.png").write_bytes(b"corrupt")  # Its rejection renumbers the views.
    paths = [tmp_path / f"input/image/{view + 1}.png" for view in range(2)]
    for view, path in enumerate(paths):
        Image.fromarray(np.pad(make_rgba_image(demo_scene, view), ((150, 50), (300, 100), (0, 0)))).save(path)
    write_image_copies(tmp_path / "input", paths, reduction)
    h3dnet.prepare(tmp_path / "input", tmp_path / "scene")
    scene = h3dnet.load_scene(tmp_path / "scene")
    assert len(scene) == 2 and all(image.shape[1] < 800 for image in scene.images)
    assert_aligned(scene)


def test_cues_are_undistorted_with_colmap_images(demo_scene, tmp_path):
    directory = write_colmap(demo_scene, tmp_path / "input", "SIMPLE_RADIAL", [1.0])
    write_image_copies(directory, directory.glob("images/*"), 1)
    model_directory = next(directory.rglob("images.txt")).parent
    assert_aligned(build_scene(open_input(model_directory), "cpu", RunLogger())[0])


def test_cues_follow_calibrated_scene_without_masks(scene_copy, tmp_path):
    shutil.rmtree(scene_copy / "mask")
    write_image_copies(scene_copy, scene_copy.glob("image/*"), 1)
    h3dnet.prepare(scene_copy, tmp_path / "prepared")
    assert_aligned(h3dnet.load_scene(tmp_path / "prepared"))


def test_synthesize_writes_only_requested_cues(cli, tmp_path):
    arguments = [f"mesh={DEMO_DIRECTORY}/full_head.obj", f"landmarks={DEMO_DIRECTORY}/landmarks.txt", "views=4"]
    arguments = ["synthesize", *arguments, "pixels=64", f"out={tmp_path}"]
    cli(*arguments, "cues=[normal,depth]")
    scene = h3dnet.load_scene(tmp_path)
    for mask, normals, depths in zip(scene.masks, scene.cues["normal"], scene.cues["depth"], strict=True):
        assert np.mean(np.isfinite(normals).all(axis=2) == (mask > 0)) > 0.98
        assert 650 < np.nanmedian(depths) < 800
    cli(*arguments, "overwrite=true")
    assert not h3dnet.load_scene(tmp_path).cues


@pytest.mark.parametrize("cues", ["normal", ["albedo"]])
def test_synthesize_rejects_unknown_cues(tmp_path, cues):
    with pytest.raises(InputError, match="use a list of normal, depth or both"):
        h3dnet.synthesize(DEMO_DIRECTORY / "full_head.obj", tmp_path, cues=cues)
