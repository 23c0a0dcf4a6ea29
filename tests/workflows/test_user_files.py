"""Tests that commands and API functions preserve user files, and omit paths and backgrounds from reports."""

import base64
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import h3dnet
from h3dnet.runs.privacy import build_display_names, strip_directories
from tests.input_files import make_rgba_image, write_rgba_images
from tests.shapes import DEMO_DIRECTORY
from tests.workflows.fits import ONE_STEP_OPTIONS

FIT_OPTIONS = [*ONE_STEP_OPTIONS, "export=false"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and ".h3dnet" not in path.parts}


def test_edited_mask_is_preserved_and_can_be_refitted_in_place(cli, demo_scene, tmp_path):
    out = tmp_path / "out"
    command = ["reconstruct", write_rgba_images(demo_scene, tmp_path / "in", [0]), f"out={out}", *FIT_OPTIONS]
    cli(*command)
    Image.open(mask_path := out / "scene/mask/mask_0000.png").save(mask_path, compress_level=0)
    (out / "scene/notes.txt").write_text("mine")
    (out / "landmarks.json").unlink()
    edited_files = read_files(out / "scene")
    for extra_options in ([], ["overwrite=true"]):
        with pytest.raises(SystemExit, match=r"edited since \(scene/mask/mask_0000\.png\)"):
            cli(*command, *extra_options)
    cli("reconstruct", f"scene={out}/scene", f"out={out}", "overwrite=true", *FIT_OPTIONS)
    assert read_files(out / "scene") == edited_files
    assert (out / "landmarks.json").exists()


def test_overwrite_preserves_or_reports_user_files(cli, demo_scene, tmp_path):
    image_directory, out = write_rgba_images(demo_scene, tmp_path / "in", [0]), tmp_path / "out"
    for name in ("image/holiday.jpg", "scene/film.blend", "tensorboard/exp1", "multirun.yaml"):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(name)
    user_files = read_files(out)
    for command in (["prepare", f"input={image_directory}"], ["synthesize", f"mesh={DEMO_DIRECTORY}/full_head.obj"]):
        with pytest.raises(SystemExit, match=r"image/holiday\.jpg"):
            cli(*command, f"out={out}", "overwrite=true")
    for extra_options in ([], ["-m"]):
        cli("reconstruct", f"scene={image_directory}", f"out={out}", "overwrite=true", *FIT_OPTIONS, *extra_options)
    assert user_files.items() <= read_files(out).items()


@pytest.mark.parametrize("existing", [False, True])
def test_interrupted_prepare_leaves_no_files(demo_scene, tmp_path, monkeypatch, existing):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("h3dnet.io.scene.write_faces", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        h3dnet.prepare([make_rgba_image(demo_scene, 0)], tmp_path if existing else tmp_path / "scene")
    assert not list(tmp_path.iterdir())


def test_save_refuses_to_replace_edited_file(demo_scene, tmp_path):
    head = h3dnet.reconstruct(demo_scene, "pixel2mesh")
    for _ in range(2):
        head.save(tmp_path)
    (tmp_path / "mesh.ply").write_text("sculpted")
    with pytest.raises(h3dnet.InputError, match=r"mesh\.ply"):
        head.save(tmp_path)
    assert (tmp_path / "mesh.ply").read_text() == "sculpted"


def test_run_report_omits_background_and_paths(cli, demo_scene, tmp_path):
    (image_directory := tmp_path / "user name/images").mkdir(parents=True)
    (image_directory / "mask").mkdir()
    image = np.where(demo_scene.masks[0][..., None] > 0, demo_scene.images[0], [255, 0, 255]).astype(np.uint8)
    Image.fromarray(image).save(image_directory / "a.png")
    Image.fromarray(demo_scene.masks[0]).save(image_directory / "mask/a.png")
    (image_directory / "corrupt.jpg").write_bytes(b"corrupt")
    cli("reconstruct", image_directory, f"out={tmp_path}/run", *ONE_STEP_OPTIONS, "triangles=1000", "texture_size=256")
    page, metadata = (
        (tmp_path / "run" / name).read_text(encoding="utf-8") for name in ("report.html", "scene/capture.json")
    )
    assert "corrupt.jpg cannot be read" in page
    assert "user name" not in page + metadata
    (encoded_image,) = re.findall(r'<img alt="a.png" src="data:image/jpeg;base64,([^"]*)', page)
    red, green, blue = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded_image))), int).T
    assert np.mean((red > green + 120) & (blue > green + 120)) < 0.003


def test_summary_report_shows_latest_attempt_without_paths(cli, tmp_path):
    home = tmp_path / "user name"
    scene = shutil.copytree(DEMO_DIRECTORY, home / "scenes/a", ignore=shutil.ignore_patterns("full_head.obj"))
    priors = [home / f"{name}/prior.safetensors" for name in "xy"]
    for prior in priors:
        prior.parent.mkdir()
        shutil.copy(DEMO_DIRECTORY.parents[1] / "priors/pixel2mesh.safetensors", prior)
    options = ["method=pixel2mesh", f"prior={priors[0]},{priors[1]}", f"out={home}/runs"]
    sweep = ["reconstruct", "-m", f"scene={scene}", *options]
    cli(*sweep)
    for corrupt_mask in (lambda mask: mask.write_bytes(b"corrupt"), lambda mask: mask.unlink()):
        corrupt_mask(scene / "mask/mask_0001.png")
        with pytest.raises(SystemExit, match="Not every job"):
            cli(*sweep)
        cli("report", f"runs={home}/runs")
        text = (home / "runs/report/report.md").read_text()
        assert re.findall(r"prior=(\w)/prior\S* .*\bfailed", text) == ["x", "y"]
        assert not any(
            b"user name" in content
            for path, content in read_files(home / "runs/report").items()
            if path.stem == "report"
        )
    shutil.copy(DEMO_DIRECTORY / "mask/mask_0001.png", scene / "mask")
    cli(*sweep)
    cli("report", f"runs={home}/runs")
    assert "failed" not in (home / "runs/report/report.md").read_text()


def test_paths_are_reduced_to_file_names(tmp_path):
    (directory := tmp_path / "a b").mkdir()
    missing_path = tmp_path / "c d/e.png"
    text = f"{directory}/x.png is not as large as {missing_path} ('{directory}/y.jpg'): use image/, or 1/2."
    assert strip_directories(text, [missing_path]) == "x.png is not as large as e.png ('y.jpg'): use image/, or 1/2."
    paths = [tmp_path / name for name in ("home/ann/p", "home/bo/p", "q")]
    assert list(build_display_names(paths).values()) == ["p (1)", "p (2)", "q"]
