"""Cue files, compared with the analytic normals and depths of a sphere."""

import shutil
import struct
import zlib

import numpy as np
import pytest
import tifffile
import trimesh
from PIL import ExifTags, Image, ImageOps

import h3dnet
from h3dnet.errors import InputError
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.surface import Surface
from h3dnet.io import layout
from h3dnet.io.cues import check_normal_axes
from h3dnet.io.frames import ImageFile
from h3dnet.io.input_source import open_input
from h3dnet.io.scene import Scene, SceneDirectory, simulate_storage, write_scene
from h3dnet.runs import limits
from h3dnet.synthetic.renderer import render_cues

CAMERAS = Cameras.from_look_at(np.array([[0, 0, 4.0], [4, 0, 0], [-2.4, 0, 3.2]]), np.zeros(3), 80.0, 64)


def compute_sphere_cues(height=64, width=64, offset=(0, 0)):
    """Return the normals and depths of a unit sphere at a distance of 4, for a focal length of 80 pixels."""
    rows, columns = np.indices((height, width))
    rays = np.dstack([columns - 31.5 - offset[0], 31.5 + offset[1] - rows, np.full(rows.shape, -80)]) / 80
    squared_lengths = np.square(rays).sum(axis=2, keepdims=True)
    with np.errstate(invalid="ignore"):
        depths = (4 - np.sqrt(16 - 15 * squared_lengths)) / squared_lengths
    return (depths * rays + [0, 0, 4]).astype(np.float32), depths.astype(np.float32)


NORMALS, DEPTHS = compute_sphere_cues()
MASK = 255 * np.isfinite(DEPTHS[..., 0]).astype(np.uint8)
ENCODED = np.nan_to_num((NORMALS + 1) / 2)
ENCODED_8_BIT, ENCODED_16_BIT = (ENCODED * 255).round().astype("u1"), (ENCODED * 65535.0).round().astype("u2")


@pytest.fixture
def directory(tmp_path):
    write_scene(Scene([ENCODED_8_BIT] * 3, [MASK] * 3, CAMERAS, range(3)), tmp_path, np.eye(4))
    return tmp_path


def write_16_bit_png(path, values):
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    content = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(content))


def write_map(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, values, photometric="rgb" if values.ndim == 3 else None)
    elif values.dtype == np.uint16 and values.ndim == 3:
        write_16_bit_png(path, values)
    else:
        Image.fromarray(values).save(path, "PNG")
    return path


@pytest.mark.parametrize(
    ("name", "stored", "expected", "tolerance"),
    [
        ("normal/1.npy", np.nan_to_num(NORMALS).astype(float), NORMALS, 1e-5),
        ("normal/1.npy", ENCODED, NORMALS, 1e-5),
        ("normal/1.png", ENCODED_8_BIT, NORMALS, 1e-2),
        ("normal/1.png", np.dstack([ENCODED_8_BIT, MASK]), NORMALS, 1e-2),
        ("normal/1.png", ENCODED_16_BIT, NORMALS, 5e-5),
        ("normal/1.tif", ENCODED_16_BIT, NORMALS, 5e-5),
        ("normal/1.tif", ENCODED, NORMALS, 1e-5),
        ("normal/1.tif", NORMALS, NORMALS, 1e-5),
        ("depth/1.npy", np.nan_to_num(DEPTHS[..., 0], nan=np.inf), DEPTHS, 0),
        ("depth/1.tif", np.nan_to_num(DEPTHS[..., 0], nan=-1), DEPTHS, 0),
        ("depth/1.png", np.nan_to_num(1000 * DEPTHS[..., 0]).astype("u2"), 1000 * DEPTHS, 1),
        ("cues/skin/1.png", MASK[::2, ::2], MASK[::2, ::2, None] / 255, 0),
        ("cues/skin/1.png", ENCODED_16_BIT, ENCODED, 1e-5),
        ("cues/features/1.npy", np.full((8, 8, 5), -7), np.full((8, 8, 5), -7), 0),
    ],
)
def test_formats_decode_to_analytic_values(directory, name, stored, expected, tolerance):
    path = write_map(directory / name, stored)
    missing, values = h3dnet.load_scene(directory, [0, 1]).cues[path.parent.name]
    np.testing.assert_allclose(values, expected, atol=tolerance)
    np.testing.assert_array_equal(missing, np.full((1, 1, expected.shape[2]), np.nan, np.float32), strict=True)
    assert values.dtype == np.float32


@pytest.mark.parametrize(
    ("name", "stored", "message"),
    [
        ("normal/1.npy", NORMALS * [-1, 1, 1], "convention: x should point right.$"),
        ("normal/1.npy", NORMALS * [1, -1, 1], "convention: y should point up.$"),
        ("normal/1.npy", NORMALS * [1, -1, -1], "y should point up, and z should point toward the camera"),
        ("normal/1.npy", NORMALS[..., ::-1], "z should point"),
        ("normal/1.npy", 100 * NORMALS, "no unit vectors"),
        ("normal/1.png", MASK, "has 1 channels"),
        ("depth/1.png", ENCODED_8_BIT, "has 3 channels"),
        ("depth/1.npy", DEPTHS[:40], "64 x 40, and its image is 64 x 64"),
        ("depth/1.npy", np.ones(64), "of shape"),
        ("depth/1.npy", np.full((64, 64), None), "cannot be read as a cue"),
        ("depth/7.npy", DEPTHS, "no image with the same number"),
        ("depth/1.exr", MASK, "unsupported format"),
        ("cues/1.npy", DEPTHS, "no cue name"),
    ],
)
def test_invalid_file_is_named_with_cause(directory, name, stored, message):
    write_map(directory / name, stored)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        h3dnet.load_scene(directory)


@pytest.mark.parametrize("name", ["image", "mask", "normal"])
def test_reserved_name_is_rejected(directory, name):
    write_map(directory / "cues" / name / "0.npy", DEPTHS)
    with pytest.raises(InputError, match="reserved name"):
        h3dnet.load_scene(directory)


def test_channel_counts_must_match(directory):
    write_map(directory / "cues/a/0.npy", DEPTHS)
    write_map(directory / "cues/a/1.npy", NORMALS)
    with pytest.raises(InputError, match=r"0.npy has 1, .*1.npy has 3"):
        h3dnet.load_scene(directory)


def test_only_selected_views_are_read_hashed_and_counted(directory, monkeypatch):
    selected = write_map(directory / "normal/0.npy", NORMALS)
    (directory / "normal/1.npy").write_bytes(b"corrupt")
    assert {*SceneDirectory(directory).list_files([0, 2])} & {*directory.glob("normal/*")} == {selected}
    assert selected in open_input(directory).files
    monkeypatch.setattr(limits, "SCENE", limits.Limit(5 * 64 * 64, "pixels"))
    h3dnet.load_scene(directory, [0, 2])
    write_map(directory / "depth/2.npy", DEPTHS)
    with pytest.raises(InputError, match="has 24,576 pixels"):
        h3dnet.load_scene(directory, [0, 2])


def test_selection_and_storage_preserve_cues(directory):
    write_map(directory / "normal/2.png", ENCODED_8_BIT)
    write_map(directory / "cues/skin/0.png", MASK)
    scene = h3dnet.load_scene(directory).select_views([0, 2])
    assert [values.shape for values in scene.cues["normal"]] == [(1, 1, 3), (64, 64, 3)]
    write_scene(scene, directory / "copy", np.eye(4))
    np.testing.assert_equal(h3dnet.load_scene(directory / "copy").cues, simulate_storage(scene).cues)


@pytest.mark.parametrize("is_upright", [True, False])
@pytest.mark.parametrize("tag", range(1, 9))
def test_normals_follow_exif_orientation(tmp_path, tag, is_upright):
    stored_normals, depths = compute_sphere_cues(72, 96, (9, -3))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = tag
    Image.fromarray(255 * np.isfinite(depths[..., 0]).astype("u1")).save(tmp_path / "a.png", exif=exif)
    mask = np.array(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    expected, _ = compute_sphere_cues(*mask.shape, np.argwhere(mask).mean(axis=0)[::-1] - 31.5)
    path = write_map(tmp_path / "a.npy", expected if is_upright else stored_normals)
    cues = ImageFile(tmp_path / "a.png", cue_paths={"normal": path}).read_cues(mask, (0, 0))
    np.testing.assert_allclose(cues["normal"], expected, atol=1e-5)


def test_uncalibrated_cues_pair_by_name_and_are_not_captures(directory):
    (directory / "cameras.npz").unlink()
    paths = [write_map(directory / name, MASK) for name in ("normal/normal_0001.png", "cues/a/img_0001.jpg.png")]
    write_map(directory / "normal/other.png", MASK)
    source = open_input(directory)
    assert [list(image.cue_paths.values()) for image in source.images.values()] == [[], paths, []]
    assert "not normal/other.png" in source.warnings[0]
    assert not layout.list_nested_captures(directory)


def test_video_with_cues_is_rejected(directory):
    (directory / "cameras.npz").unlink()
    shutil.rmtree(directory / "image")
    (directory / "clip.mp4").touch()
    write_map(directory / "depth/0.npy", DEPTHS)
    with pytest.raises(InputError, match="frames of a video cannot have cues"):
        open_input(directory)


@pytest.mark.parametrize("winding", [1, -1])
def test_rendered_cues_match_analytic_sphere(winding):
    sphere = trimesh.creation.icosphere(5)
    cues = render_cues(Surface(sphere.vertices, sphere.faces[:, ::winding]), CAMERAS, 2, (64, 64))
    is_interior = NORMALS[..., 2] > 0.35  # The tessellation moves the silhouette.
    for name, expected in {"normal": NORMALS, "depth": DEPTHS}.items():
        np.testing.assert_allclose(cues[name][is_interior], expected[is_interior], atol=0.005)
        assert np.isnan(cues[name][MASK == 0]).all()


def test_inside_of_open_mesh_has_no_cues():
    sphere = trimesh.creation.icosphere(2)
    far_half = Surface(sphere.vertices, sphere.faces[sphere.triangles_center[:, 2] < 0])
    assert all(np.isnan(values).all() for values in render_cues(far_half, CAMERAS, 0, (64, 64)).values())


def test_flipped_axis_is_detected_without_outward_normals():
    rows, columns = np.indices((64, 64)) * np.pi / 21
    slopes = np.dstack([-np.cos(columns) * np.sin(rows), np.sin(columns) * np.cos(rows), np.full((64, 64), 2)])
    normals = (slopes / np.linalg.norm(slopes, axis=2, keepdims=True)).astype(np.float32)
    check_normal_axes(normals, MASK, "a.npy")
    with pytest.raises(InputError, match="another convention"):
        check_normal_axes(normals * np.float32([1, -1, 1]), MASK, "a.npy")
