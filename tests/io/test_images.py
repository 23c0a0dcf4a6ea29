"""Image decoding: colour spaces, orientation, alpha and size limits."""

import shutil
import struct
import zlib
from unittest.mock import patch

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

import h3dnet
from h3dnet.io.frames import Frame, ImageFile
from tests.shapes import DEMO_DIRECTORY, STORED_DIRECTORY

NOISE = np.random.default_rng(0).integers(40, 220, (24, 16, 3), np.uint8)
P3_COLORANTS = [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)]
P3_FROM_SRGB = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def build_display_p3_profile():
    """Return an ICC profile with the sRGB transfer function and Display P3 primaries."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, colorant in zip((b"rXYZ", b"gXYZ", b"bXYZ"), P3_COLORANTS, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(65536 * component) for component in colorant))
    return bytes(profile)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_icc_profile_is_applied(tmp_path, name):
    linear = ((NOISE / 255 + 0.055) / 1.055) ** 2.4 @ P3_FROM_SRGB.T
    stored = (255 * (1.055 * linear ** (1 / 2.4) - 0.055)).round().astype(np.uint8)
    Image.fromarray(stored).save(tmp_path / name, icc_profile=build_display_p3_profile(), lossless=True)
    assert (
        np.abs(ImageFile(tmp_path / name).read_frame().image.astype(int) - NOISE).mean()
        < 0.7
        < 5
        < np.abs(stored.astype(int) - NOISE).mean()
    )


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, orientation, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(NOISE).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(
        ImageFile(tmp_path / name).read_frame().image, ImageOps.exif_transpose(Image.open(tmp_path / name))
    )


@pytest.mark.parametrize("white", [1, 255, 65535])
@pytest.mark.parametrize("variant", ["rgb", "planar", "grey"])
def test_float_tiff_is_scaled_to_uint8(tmp_path, white, variant):
    pixels = {"rgb": NOISE, "planar": NOISE.transpose(2, 0, 1), "grey": NOISE[..., 0]}[variant]
    options = (
        {}
        if variant == "grey"
        else {"photometric": "rgb", "planarconfig": "separate" if variant == "planar" else "contig"}
    )
    tifffile.imwrite(tmp_path / "a.tif", (pixels / 255 * white).astype(np.float32), **options)
    np.testing.assert_array_equal(
        ImageFile(tmp_path / "a.tif").read_frame().image, NOISE[..., [0] * 3] if variant == "grey" else NOISE
    )


@pytest.mark.parametrize("name", ["a.heic", "a.jpg", "a.HIF"])
def test_heic_is_read_upright_with_focal_length_for_any_suffix(tmp_path, name):
    """portrait.heic is stored rotated by 90 degrees. Upright, its top is red and its bottom is blue."""
    shutil.copy(STORED_DIRECTORY / "portrait.heic", path := tmp_path / name)
    image = ImageFile(path).read_frame().image
    assert image.shape == (96, 64, 3)
    assert (image[10, 30].argmax(), image[80, 30].argmax()) == (0, 2)
    assert ImageFile(path).read_focal_hypotheses() == pytest.approx([26 / 43.27 * np.hypot(96, 64)])


@pytest.mark.parametrize(("unit", "resolution"), [(2, 6000 / 36 * 25.4), (3, 6000 / 3.6)])
def test_focal_plane_resolution_gives_focal_length_of_resized_image(tmp_path, unit, resolution):
    exif, tags = Image.Exif(), ExifTags.Base
    exif.get_ifd(ExifTags.IFD.Exif).update(
        {tags.FocalLength: 85.0, tags.FocalPlaneXResolution: resolution, tags.FocalPlaneResolutionUnit: unit}
        | {tags.ExifImageWidth: 6000, tags.ExifImageHeight: 4000}
    )
    Image.fromarray(NOISE).save(tmp_path / "a.jpg", exif=exif)
    assert ImageFile(tmp_path / "a.jpg").read_focal_hypotheses()[0] == pytest.approx(
        85 / 43.27 * np.hypot(24, 16), rel=1e-3
    )


@pytest.mark.parametrize("transparent_rows", [1, 12])
def test_transparent_pixels_are_filled(tmp_path, transparent_rows):
    pixels = np.dstack([NOISE, np.full(NOISE.shape[:2], 255, np.uint8)])
    pixels[:transparent_rows, :8, 3] = 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    for frame in (ImageFile(tmp_path / "a.png").read_frame(), Frame.from_array("a", pixels)):
        assert np.ptp(frame.image[:transparent_rows, :8]) == 0
        np.testing.assert_array_equal(frame.image[transparent_rows:], NOISE[transparent_rows:])


def write_with_colour_codes(path, colour, primaries, transfer):
    codes = b"nclx" + struct.pack(">HH", primaries, transfer)
    if path.suffix == ".hif":
        shutil.copy(STORED_DIRECTORY / "portrait.heic", path)
    else:
        (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([primaries, transfer, 0, 1]))
        Image.new("RGB", (32, 32), tuple(colour)).save(path, quality=100, pnginfo=chunks)
    path.write_bytes(path.read_bytes().replace(b"nclx\0\1\0\x0d", codes))
    return ImageFile(path)


@pytest.mark.parametrize("name", ["a.avif", "a.png", "a.hif"])
@pytest.mark.parametrize("codes", [(12, 13), (1, 16), (9, 16)])
def test_h273_colour_codes_reach_converter(tmp_path, name, codes):
    """FFmpeg takes seconds to build a conversion, so the next test and test_video.py check each one only once."""
    with patch("h3dnet.io.images.ColourConverter") as converter:
        converter.return_value.return_value = NOISE
        image = write_with_colour_codes(tmp_path / name, (210, 110, 60), *codes).read_frame().image
    assert converter.call_args.args[1:] == codes
    np.testing.assert_array_equal(image, NOISE)


def test_display_p3_colour_codes_are_converted_to_srgb(tmp_path):
    expected = np.array([210, 110, 60])
    linear = ((expected / 255 + 0.055) / 1.055) ** 2.4 @ P3_FROM_SRGB.T
    stored = (255 * (1.055 * linear ** (1 / 2.4) - 0.055)).round().astype(np.uint8)
    image = write_with_colour_codes(tmp_path / "a.avif", stored, 12, 13).read_frame().image
    assert np.abs(image[16, 16] - expected).max() < 6 < np.abs(stored - expected).max()


def write_png_header(path, side):
    """Write a PNG whose header declares `side` x `side` pixels but whose data is 1 x 1, so that decoding fails."""
    Image.new("L", (1, 1)).save(path, "PNG")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize("side", [13_000, 14_200])
def test_oversized_image_error_states_pixel_limit(tmp_path, side):
    write_png_header(tmp_path / "a.png", side)
    with pytest.raises(h3dnet.InputError, match=f"has {side**2:,} pixels, and the limit is 150,000,000"):
        ImageFile(tmp_path / "a.png").read_frame()


@pytest.mark.parametrize("variant", ["white masks", "no masks", "no cameras"])
def test_oversized_scene_is_rejected_before_decoding(tmp_path, variant):
    for name in ("image", *["mask"] * (variant == "white masks")):
        (tmp_path / name).mkdir()
    for view in range(8):
        write_png_header(tmp_path / f"image/{view}.png", 12_000)
        if variant == "white masks":
            Image.new("L", (8, 8), 255).save(tmp_path / f"mask/{view}.png")
    if variant != "no cameras":
        matrices = np.load(DEMO_DIRECTORY / "cameras.npz")
        np.savez(
            tmp_path / "cameras.npz", **{f"world_mat_{view}": matrices[f"world_mat_{view % 3}"] for view in range(8)}
        )
    with pytest.raises(h3dnet.InputError, match="1,152,000,000 pixels in the selected views"):
        h3dnet.reconstruct(tmp_path)


def test_heif_decoder_has_current_security_fixes():
    assert tuple(map(int, pillow_heif.libheif_version().split(".")[:3])) >= (1, 23, 7)


def test_avif_above_pillow_pixel_limit_is_read(monkeypatch, tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a.avif")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 64 * 64)
    assert ImageFile(tmp_path / "a.avif").read_frame().image[0, 0, 0] > 240
    assert Image.MAX_IMAGE_PIXELS == 64 * 64
