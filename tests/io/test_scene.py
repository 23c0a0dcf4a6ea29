"""Loading and validation of scene directories, and view selection."""

import json
import shutil

import imageio.v3 as iio
import numpy as np
import pytest
from PIL import Image
from torch.testing import assert_close

from h3dnet import H3DNetError, InputError, load_scene, reconstruct
from h3dnet.io.scene import SceneDirectory
from h3dnet.rendering.images import build_orbit_cameras
from h3dnet.workflows.scenes import select_views
from tests.input_files import transform_camera_archive


def transform_poses(scene, views, transform):
    """Apply `transform` to the [R|t] matrices of `views`."""
    intrinsics = load_scene(scene).cameras.intrinsics[0].numpy()
    names = [f"world_mat_{view}" for view in views]
    transform_camera_archive(
        scene,
        lambda matrices: (
            matrices | {name: intrinsics @ transform(np.linalg.solve(intrinsics, matrices[name][:3])) for name in names}
        ),
    )


@pytest.mark.parametrize("factor", [-1, 1e-6, -250])
def test_cameras_are_independent_of_scale_mat_and_projection_scale(scene_copy, demo_scene, factor):
    transform_camera_archive(
        scene_copy, lambda matrices: {name: factor * matrix for name, matrix in matrices.items() if "world" in name}
    )
    assert_close(load_scene(scene_copy).cameras.projections, demo_scene.cameras.projections)


@pytest.mark.parametrize("side", [256, 400, 1024])
def test_resized_images_raise_intrinsics_error(scene_copy, side):
    for path in [*scene_copy.glob("image/*"), *scene_copy.glob("mask/*")]:
        Image.open(path).resize((side, side)).save(path)
    with pytest.raises(H3DNetError, match="intrinsics"):
        reconstruct(load_scene(scene_copy), steps=1, cell_mm=8)


def test_views_are_subsampled_evenly_without_decoding(scene_copy):
    yaws = np.linspace(0, 360, 320, endpoint=False)
    np.savez(
        scene_copy / "cameras.npz",
        **{
            f"world_mat_{view}": matrix for view, matrix in enumerate(build_orbit_cameras(yaws, 64).projections.numpy())
        },
    )
    for view in range(3, 320):
        for subdirectory in ("image", "mask"):
            (scene_copy / subdirectory / f"{view}.png").touch()
    selected = select_views(SceneDirectory(scene_copy), "all")
    assert len(selected) == 64
    assert np.diff(yaws[selected]).max() < 2 * 360 / 64


def test_files_are_paired_by_last_number_in_name(scene_copy, demo_scene):
    for subdirectory in ("image", "mask"):
        for path, number in zip(sorted((scene_copy / subdirectory).iterdir()), (1, 2, 10), strict=True):
            path.rename(path.with_name(f"take 7-{number}{path.suffix.upper()}"))
        for name in (".DS_Store", "._take 7-1.JPG", "Thumbs.db"):
            (scene_copy / subdirectory / name).write_bytes(b"junk")
    scene = load_scene(scene_copy)
    np.testing.assert_array_equal(scene.images, demo_scene.images)
    np.testing.assert_array_equal(scene.masks, demo_scene.masks)
    assert_close(scene.cameras.centres, demo_scene.cameras.centres)


MASK_ENCODINGS = {
    "alpha.png": lambda mask: np.dstack([255 - mask] * 3 + [mask]),
    "opaque.png": lambda mask: np.dstack([mask] * 3 + [np.full_like(mask, 255)]),
    "rgb.png": lambda mask: np.dstack([mask] * 3),
    "ones.png": lambda mask: mask // 255,
    "bits.png": lambda mask: mask > 0,
    "ushort.png": lambda mask: mask.astype(np.uint16) * 257,
    "lossy.jpg": lambda mask: mask,
}


@pytest.mark.parametrize("encoding", MASK_ENCODINGS)
def test_mask_is_independent_of_encoding(scene_copy, demo_scene, encoding):
    (scene_copy / "mask/mask_0000.png").unlink()
    iio.imwrite(scene_copy / f"mask/0_{encoding}", MASK_ENCODINGS[encoding](demo_scene.masks[0]))
    np.testing.assert_array_equal(load_scene(scene_copy, [0]).masks[0] > 127, demo_scene.masks[0] > 127)


def test_16_bit_grey_and_rotated_images_are_decoded(scene_copy, demo_scene):
    for view in (0, 1):
        (scene_copy / f"image/img_000{view}.jpg").unlink()
    grey, exif = demo_scene.images[0][..., 1], Image.Exif()
    iio.imwrite(scene_copy / "image/0.png", grey.astype(np.uint16) * 257)
    exif[274] = 6
    Image.fromarray(np.rot90(demo_scene.images[1])).save(scene_copy / "image/1.png", exif=exif)
    np.testing.assert_array_equal(load_scene(scene_copy, [0, 1]).images, [np.dstack([grey] * 3), demo_scene.images[1]])


def test_unselected_views_are_not_read(scene_copy):
    for name in ("image/img_0001.jpg", "mask/mask_0001.png"):
        (scene_copy / name).write_bytes(b"")
    assert load_scene(scene_copy, [2, 0, 2]).views == [0, 2]


CORRUPTIONS = {
    "cameras.npz is missing": lambda scene: (scene / "cameras.npz").unlink(),
    "mask is missing": lambda scene: shutil.rmtree(scene / "mask"),
    "2 images, 3 masks and 3 cameras": lambda scene: (scene / "image/img_0001.jpg").unlink(),
    "img_0001.jpg has no mask": lambda scene: (scene / "mask/mask_0001.png").rename(scene / "mask/mask_0009.png"),
    "same number": lambda scene: shutil.copy(scene / "image/img_0001.jpg", scene / "image/1.jpg"),
    "img_0002.jpg cannot be read": lambda scene: (scene / "image/img_0002.jpg").write_bytes(b"not an image"),
    "mask_0001.png is an empty": lambda scene: iio.imwrite(scene / "mask/mask_0001.png", np.zeros((512, 512), "u1")),
    "inverted": lambda scene: iio.imwrite(scene / "mask/mask_0001.png", ~iio.imread(scene / "mask/mask_0001.png")),
    "same size": lambda scene: iio.imwrite(scene / "image/img_0000.jpg", np.zeros((9, 9, 3), "u1")),
    "world_mat_1 in": lambda scene: transform_camera_archive(
        scene, lambda matrices: matrices | {"world_mat_1": np.zeros((4, 4))}
    ),
    "img_0001.jpg faces away": lambda scene: transform_poses(scene, [1], lambda pose: np.diag([-1, 1, -1]) @ pose),
    "OpenCV's axes": lambda scene: transform_poses(scene, [0, 1, 2], lambda pose: np.diag([1, -1, -1]) @ pose),
    "intrinsics of .* 0.7": lambda scene: transform_poses(
        scene, [0, 1, 2], lambda pose: pose * [[7.35e-4], [7.35e-4], [1]]
    ),
    "bytes when unpacked": lambda scene: np.savez_compressed(scene / "cameras.npz", world_mat_0=np.zeros(13_000_000)),
    "160,000,000 pixels": lambda scene: Image.new("1", (16_000, 10_000)).save(scene / "image/img_0000.jpg", "PNG"),
    "Object arrays": lambda scene: transform_camera_archive(
        scene, lambda matrices: matrices | {"world_mat_1": np.array([{}])}
    ),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_invalid_scene_error_names_cause(scene_copy, message):
    CORRUPTIONS[message](scene_copy)
    with pytest.raises(InputError, match=message):
        load_scene(scene_copy)


@pytest.mark.parametrize(
    ("views", "message"),
    [("V5", "unknown"), ("front", "unknown"), ("V8", "needs 8"), ([0, 7], "view 7"), ([], "unknown")],
)
def test_invalid_view_selection_is_rejected(scene_copy, views, message):
    with pytest.raises(InputError, match=message):
        load_scene(scene_copy, views)


def test_views_json_with_bom_and_crlf_defines_view_set(scene_copy):
    (scene_copy / "views.json").write_bytes(b'\xef\xbb\xbf{\r\n"v1": [2]\r\n}\r\n')
    assert load_scene(scene_copy, "V1").views == [2]


@pytest.mark.parametrize("count", ["1", "3", "4"])
def test_view_sets_are_selected_by_yaw_without_views_json(ring_scene, tmp_path, count):
    scene = shutil.copytree(ring_scene, tmp_path / "scene", ignore=shutil.ignore_patterns("views.json"))
    assert load_scene(scene, f"V{count}").views == json.loads((ring_scene / "views.json").read_text())[count]
