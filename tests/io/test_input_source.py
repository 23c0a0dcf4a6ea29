"""Input format detection, and the COLMAP and nerfstudio readers."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pycolmap
import pytest
import torch
from PIL import Image, ImageOps
from torch.testing import assert_close

from h3dnet import InputError, load_scene
from h3dnet.geometry.cameras import Cameras
from h3dnet.io.colmap import MODELS
from h3dnet.io.input_source import open_input
from tests.input_files import write_colmap, write_transforms, write_video
from tests.shapes import DEMO_DIRECTORY

DISTORTION_COEFFICIENTS = {
    "SIMPLE_PINHOLE": [],
    "SIMPLE_RADIAL": [0.6],
    "OPENCV": [0.5, -0.3, 0.02, -0.03],
    "FULL_OPENCV": [0.5, -0.3, 0.02, -0.03, 0.2, -0.2, 0.1, 0.3],
    "OPENCV_FISHEYE": [0.9, 0.3, 0.2, 0.1],
    "RADIAL": [0.5, 0.3],
    "FOV": [0.3],
    "SIMPLE_RADIAL_FISHEYE": [0.9],
    "RADIAL_FISHEYE": [0.9, 0.3],
    "THIN_PRISM_FISHEYE": [0.9, 0.3, 0.02, -0.03, 0.2, 0.1, 0.03, -0.02],
    "RAD_TAN_THIN_PRISM_FISHEYE": [0.9, 0.3, 0.2, 0.1, 0.3, 0.2, 0.02, -0.03, 0.03, 0.1, -0.02, 0.2],
    "SIMPLE_DIVISION": [0.4],
    "DIVISION": [0.4],
    "SIMPLE_FISHEYE": [],
    "FISHEYE": [],
    "EUCM": [0.1, 1.2],
}
TEXT_VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "more_blank_lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no_blank_lines": lambda text: text.replace("\n\n", "\n").strip(),
    "case": lambda text: text.replace("PINHOLE", "Pinhole").replace("fl_x", "FL_X"),
    "padded": lambda text: text.replace("\n", " \t\n\t"),
    "tabs": lambda text: re.sub(r"(?<=\d) (?=[-\d])", "\t", text),
    "points_as_floats": lambda text: re.sub(r"-1\b(?!\.)", "-1.0", text),
    "comments": lambda text: text.replace('"frames"', '// One per image\n/* "http://a" */ "frames"'),
}


@pytest.fixture(scope="module")
def calibrations(demo_scene, tmp_path_factory):
    root = tmp_path_factory.mktemp("calibrations")
    write_colmap(demo_scene, root / "colmap")
    write_transforms(demo_scene, root / "nerfstudio")
    return root


@pytest.fixture
def colmap_directory(calibrations, tmp_path):
    return shutil.copytree(calibrations / "colmap", tmp_path / "colmap")


@pytest.fixture(params=["colmap", "nerfstudio"])
def calibrated_directory(request, calibrations, tmp_path):
    return shutil.copytree(calibrations / request.param, tmp_path / request.param)


def assert_matches_demo_scene(directory, demo_scene):
    images = open_input(directory).images
    assert_close(
        Cameras.from_batches([image_file.camera for image_file in images.values()]).projections,
        demo_scene.cameras.projections,
        rtol=1e-5,
        atol=1e-2,
    )
    frame = images[1].read_frame()
    interior = np.s_[40:-40, 40:-40]
    assert np.abs(frame.image.astype(int) - demo_scene.images[1])[interior].mean() < 1.5
    assert ((frame.mask > 127) != (demo_scene.masks[1] > 127))[interior].mean() < 0.001


@pytest.mark.parametrize(("model", "binary"), [("OPENCV", False), ("OPENCV_FISHEYE", True), ("SIMPLE_RADIAL", True)])
def test_colmap_model_gives_cameras_and_undistorted_images(demo_scene, tmp_path, model, binary):
    assert_matches_demo_scene(
        write_colmap(demo_scene, tmp_path, model, DISTORTION_COEFFICIENTS[model], binary), demo_scene
    )


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_calibration_parsing_is_independent_of_text_formatting(demo_scene, calibrated_directory, variant):
    for path in [*calibrated_directory.rglob("*.txt"), *calibrated_directory.glob("*.json")]:
        path.write_bytes(TEXT_VARIANTS[variant](path.read_text()).encode())
    assert_matches_demo_scene(calibrated_directory, demo_scene)


@pytest.mark.parametrize("model", DISTORTION_COEFFICIENTS)
def test_distortion_model_matches_pycolmap(model):
    model_id, (focal_count, _, distortion) = list(MODELS).index(model), MODELS[model]
    lens = pycolmap.Camera(
        model=model, width=9, height=9, params=[*[1] * focal_count, 0, 0, *DISTORTION_COEFFICIENTS[model]]
    )
    rays = np.c_[np.random.default_rng(0).uniform(-0.5, 0.5, (50, 2)), np.ones(50)]
    distorted = distortion(DISTORTION_COEFFICIENTS[model]).distort_points(*torch.from_numpy(rays[:, :2]).T)
    assert int(lens.model) == model_id
    np.testing.assert_allclose(np.transpose(distorted), lens.img_from_cam(rays), atol=1e-6)


def test_intrinsics_are_scaled_to_downsampled_image(demo_scene, calibrated_directory):
    image_file = open_input(calibrated_directory).images[0]
    Image.open(image_file.path).reduce(2).save(image_file.path)
    frame, point = image_file.read_frame(), torch.tensor([[10.0, 20, 90]]).double()
    assert_close(
        frame.camera.project_points(point)[0], (demo_scene.cameras[[0]].project_points(point)[0] + 0.5) / 2 - 0.5
    )
    assert frame.mask.shape == (256, 256)
    Image.open(image_file.path).crop((0, 0, 256, 200)).save(image_file.path)
    image_file.mask_path.unlink()
    with pytest.raises(InputError, match="256 x 200, and its intrinsics are for 512 x 512"):
        replace(image_file, mask_path=None, valid_mask_path=None).read_frame()


@pytest.mark.parametrize("upright", [True, False])
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_colmap_mask_matches_stored_or_upright_orientation(demo_scene, colmap_directory, orientation, upright):
    image_file, exif = open_input(colmap_directory).images[1], Image.Exif()
    exif[274] = orientation
    for path in (image_file.path, image_file.mask_path):
        Image.open(path).save(path, exif=exif, compress_level=1)
    mask = ImageOps.exif_transpose(Image.open(image_file.mask_path)) if upright else Image.open(image_file.mask_path)
    Image.fromarray(np.asarray(mask)).save(image_file.mask_path)
    assert_matches_demo_scene(colmap_directory, demo_scene)


def test_largest_colmap_model_is_selected_and_tie_is_rejected(demo_scene, tmp_path):
    directory = write_colmap(demo_scene, tmp_path / "complete")
    (directory / "sparse/0").rename(directory / "sparse/1")
    shutil.copytree(
        write_colmap(demo_scene.select_views([0, 1]), tmp_path / "partial") / "sparse/0", directory / "sparse/0"
    )
    assert_matches_demo_scene(directory, demo_scene)
    assert open_input(directory).warnings == ["Used sparse/1/images.txt, and not sparse/0/images.txt."]
    tied_model = shutil.copytree(directory / "sparse/1", directory / "sparse/2") / "images.txt"
    tied_model.write_text(tied_model.read_text().replace("view", "other"))
    with pytest.raises(InputError, match="sparse/1/, sparse/2/"):
        open_input(directory)


@pytest.mark.parametrize(
    ("name", "transform", "message"),
    [
        ("cameras.txt", lambda text: b"", r"cameras\.txt lacks camera 1"),
        ("cameras.txt", lambda text: text.replace(".", ",").encode(), r"cameras\.txt .* decimal points"),
        (
            "cameras.txt",
            lambda text: text.replace("PINHOLE", "OPENCV").encode(),
            r"cameras\.txt .* 8 finite parameters",
        ),
        ("images.txt", lambda text: text.replace(" ", ";").encode(), r"images\.txt .* spaces as separators"),
        ("images.txt", lambda text: text.encode("utf-16"), r"images\.txt .* UTF-8"),
    ],
)
def test_colmap_parse_error_names_file_and_cause(colmap_directory, name, transform, message):
    path = colmap_directory / "sparse/0" / name
    path.write_bytes(transform(path.read_text()))
    with pytest.raises(InputError, match=message):
        open_input(colmap_directory)


def write_modified_transforms(demo_scene, directory, transform):
    path = write_transforms(demo_scene, directory) / "transforms.json"
    content = json.loads(path.read_text())
    transform(content)
    path.write_text(json.dumps(content))
    return directory


def make_fov_edit(name, convert):
    def replace_focals(content):
        content.pop("fl_y")
        content[name] = convert(2 * np.arctan(256 / content.pop("fl_x")))

    return replace_focals


def make_frame_edit(transform):
    return lambda content: [frame.update(transform(frame)) for frame in content["frames"]]


TRANSFORMS_VARIANTS = {
    "camera_angle_y": make_fov_edit("camera_angle_y", float),
    "x_fov": make_fov_edit("x_fov", np.degrees),
    "no_suffix": make_frame_edit(lambda frame: {"file_path": frame["file_path"].removesuffix(".jpg")}),
    "start_and_end": make_frame_edit(lambda frame: {"transform_matrix_start": frame.pop("transform_matrix")}),
    "scaled_pose": make_frame_edit(
        lambda frame: {"transform_matrix": (np.array(frame["transform_matrix"]) * [2, 2, 2, 1]).tolist()}
    ),
    "sizes_as_floats": lambda content: content.update(w=512.0, h=512.0, is_fisheye=False, k1=None),
    "no_size_and_a_missing_frame": lambda content: [
        *map(content.pop, "wh"),
        content["frames"].append(content["frames"][0] | {"file_path": "gone.jpg"}),
    ],
}


@pytest.mark.parametrize("variant", TRANSFORMS_VARIANTS)
def test_transforms_variants_give_same_cameras(demo_scene, tmp_path, variant):
    directory = write_modified_transforms(demo_scene, tmp_path / "capture", TRANSFORMS_VARIANTS[variant])
    (directory / "transforms.json").rename(directory / "transforms_train.json")
    assert_matches_demo_scene(directory, demo_scene)


@pytest.mark.parametrize(
    "coefficients", [{"distortion_params": [0.1, 0, 0, 5, 0.02, 0]}, {"k1": 0.1, "k4": 5, "p1": 0.02}]
)
def test_nerfstudio_k4_is_eighth_order_coefficient(demo_scene, tmp_path, coefficients):
    image_file = open_input(
        write_modified_transforms(demo_scene, tmp_path / "capture", lambda content: content.update(coefficients))
    ).images[0]
    x, y = image_file.distortion.distort_points(torch.tensor(0.5), torch.tensor(0.0))
    assert [x, y] == pytest.approx([0.5 * (1 + 0.1 / 4 + 5 / 256), 0.02 / 4])


@pytest.mark.parametrize("shape", ["rectangle", "circle", "corner"])
def test_non_silhouette_colmap_mask_marks_valid_pixels(colmap_directory, shape):
    image_file = open_input(colmap_directory).images[0]
    x, y = np.indices((512, 512)) - 256
    valid_masks = {
        "rectangle": (abs(x) < 200) & (abs(y) < 150),
        "circle": np.hypot(x, y) < 230,
        "corner": (x < 150) | (y < 150),
    }
    Image.fromarray(valid_masks[shape]).save(image_file.mask_path)
    frame = image_file.read_frame()
    assert frame.mask is None
    np.testing.assert_array_equal(frame.valid_mask > 127, valid_masks[shape])


def test_renamed_camera_archive_is_used_unless_archives_conflict(scene_copy, demo_scene):
    shutil.copy(
        (scene_copy / "cameras.npz").rename(scene_copy / "cameras_sphere.npz"), scene_copy / "cameras_large.npz"
    )
    assert_close(load_scene(scene_copy).cameras.centres, demo_scene.cameras.centres)
    matrices = dict(np.load(scene_copy / "cameras_large.npz"))
    np.savez(scene_copy / "cameras_large.npz", **matrices | {"world_mat_0": matrices["world_mat_1"]})
    with pytest.raises(InputError, match=r"cameras_large\.npz, cameras_sphere\.npz"):
        load_scene(scene_copy)


@pytest.mark.parametrize("name", ["cameras.npz.bak", "poses_bounds.npy", "Cameras.xml", "sparse/cameras.txt", "a.nvm"])
def test_unsupported_calibration_is_rejected(tmp_path, name):
    directory = shutil.copytree(DEMO_DIRECTORY / "image", tmp_path / "input")
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_text("1 2 3")
    with pytest.raises(InputError, match=f"{name.split('/')[0]} seems to be a calibration"):
        open_input(directory)


@pytest.mark.parametrize(
    ("stills", "videos", "expected"),
    [
        (["thumb"], {"clip": 6}, "clip.mov"),
        (["clip", "clip_small"], {"clip": 6}, "clip.mov"),
        (["a", "b", "c"], {"a": 2, "c": 2}, "a.jpg, b.jpg, c.jpg"),
        (["a", "b", "c"], {"clip": 6}, None),
        (["a", "b"], {"a": 6, "b": 6}, None),
    ],
)
def test_directory_with_videos_and_images_is_resolved_or_rejected(tmp_path, stills, videos, expected):
    frame = np.zeros((16, 16, 3), np.uint8)
    for name in stills:
        Image.fromarray(frame).save(tmp_path / f"{name}.jpg")
    for name, seconds in videos.items():
        write_video(tmp_path / f"{name}.mov", [frame] * seconds, 1)
    if expected:
        source = open_input(tmp_path)
        assert ", ".join(path.name for path in source.files) == expected
        assert source.warnings[0].startswith(f"Used {expected}, and not ")
    else:
        with pytest.raises(InputError, match=r"\.mov and a\.jpg"):
            open_input(tmp_path)
