"""Focal length hypotheses from EXIF tags."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IFDRational

from h3dnet.io.exif import list_focal_hypotheses
from h3dnet.io.frames import ImageFile

Tag = ExifTags.Base
PHONE_TAGS = {Tag.FocalLengthIn35mmFilm: 26, Tag.ExifImageWidth: 4000, Tag.ExifImageHeight: 3000}
PHONE_FOCAL = 26 / 43.27 * 5000
PIXELS = np.random.default_rng(0).integers(0, 255, (16, 24, 3), np.uint8)


def encode_exif(tags):
    (exif := Image.Exif()).get_ifd(ExifTags.IFD.Exif).update(tags)
    return exif.tobytes()


@pytest.mark.parametrize(
    ("size", "tags", "factors"),
    [
        ((4000, 3000), {}, [1]),
        ((3000, 4000), {Tag.DigitalZoomRatio: 0}, [1]),
        ((3000, 3000), {}, [1]),
        ((1000, 750), {}, [0.25, 1]),
        ((1000, 1000), {}, [1 / 3, 1]),
        ((8000, 6000), {}, [2]),
        ((4000, 3000), {Tag.DigitalZoomRatio: 3}, [3, 1]),
    ],
)
def test_hypotheses_cover_crop_resize_and_digital_zoom(size, tags, factors):
    assert list_focal_hypotheses(PHONE_TAGS | tags, size) == pytest.approx(PHONE_FOCAL * np.array(factors))


@pytest.mark.parametrize("value", ["wide", (26, 28), b"\xff\xfe", IFDRational(26, 0), -26, 0, 65535, float("nan")])
def test_malformed_focal_length_is_ignored(value):
    assert (
        list_focal_hypotheses(PHONE_TAGS | {Tag.FocalLengthIn35mmFilm: value, Tag.FocalLength: value}, (40, 30)) == ()
    )


@given(edits=st.lists(st.tuples(st.integers(6, 69), st.integers(0, 255)), min_size=1, max_size=4))
def test_corrupt_exif_does_not_prevent_decoding(tmp_path_factory, edits):
    content, path = bytearray(encode_exif(PHONE_TAGS)), tmp_path_factory.getbasetemp() / "damaged.jpg"
    for index, byte in edits:
        content[index] = byte
    Image.fromarray(PIXELS).save(path, exif=bytes(content))
    assert ImageFile(path).read_frame().image.size == PIXELS.size
    assert all(0 < focal < np.inf for focal in ImageFile(path).read_focal_hypotheses())
