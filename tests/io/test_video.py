"""Video decoding: sampling, display transforms, HDR and container formats."""

import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from skimage.color import rgb2hsv

from h3dnet import InputError
from h3dnet.io.input_source import open_input
from h3dnet.io.video import read_frames
from tests.input_files import write_video

MARKER_IMAGE = np.zeros((64, 32, 3), np.uint8)
MARKER_IMAGE[:16, :16, 0] = 255
BT2020_FROM_SRGB = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
PATCHES = np.array([[200, 150, 120], [110, 75, 55], [90, 120, 160], [128, 128, 128]])


def read_first_frame(path):
    return next(read_frames(path))[1].astype(int)


@pytest.mark.parametrize("rotation", [0, 90, -90, 180])
def test_video_is_read_upright_at_five_fps(tmp_path, rotation):
    times, frames = zip(
        *read_frames(write_video(tmp_path / "clip.MOV", [MARKER_IMAGE] * 30, 30, rotation)), strict=True
    )
    assert times == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])
    assert np.abs(frames[0].astype(int) - MARKER_IMAGE).mean() < 5


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("flip", ["hflip", "vflip"])
def test_display_matrix_flip_and_rotation_are_applied(tmp_path, quarter_turns, flip):
    path = write_video(
        tmp_path / "a.mov",
        [MARKER_IMAGE],
        configure=lambda stream: stream.set_display_rotation(90 * quarter_turns, **{flip: True}),
    )
    assert (
        np.abs(read_first_frame(path) - np.flip(np.rot90(MARKER_IMAGE, quarter_turns), int(flip == "hflip"))).mean() < 5
    )


@pytest.mark.parametrize(("aspect", "shape"), [(Fraction(2), (64, 64)), (Fraction(1, 2), (128, 32))])
def test_anamorphic_video_is_resampled_to_square_pixels(tmp_path, aspect, shape):
    path = write_video(
        tmp_path / "a.mov",
        [MARKER_IMAGE],
        configure=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", aspect),
    )
    assert read_first_frame(path).shape[:2] == shape


@pytest.mark.parametrize(("name", "container"), [("a.mov", "mov"), ("a.mkv", "matroska"), ("a.mts", "mpegts")])
def test_timestamps_are_relative_to_first_frame(tmp_path, name, container):
    path = write_video(tmp_path / name, [MARKER_IMAGE] * 5, start=3600, container_format=container)
    assert [time for time, _ in read_frames(path)] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])


def encode_hlg(nits, per_channel=False):
    """Encode `nits` as BT.2100 HLG for a 1,000-nit display."""
    display = nits / 1000
    scene = display / (display if per_channel else (display @ [0.2627, 0.678, 0.0593])[..., None]) ** (1 / 6)
    return np.where(scene < 1 / 12, np.sqrt(3 * scene), 0.17883 * np.log((12 * scene - 0.28467).clip(0.1)) + 0.55991)


def encode_pq(nits):
    power = (nits / 10000) ** 0.15930
    return ((0.83594 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.84375


def round_trip_hdr(path, nits, transfer, *encoders):
    """Write an HDR video with a patch per encoder and colour in `nits`, and return the decoded patch colours."""
    signals = np.concatenate([encode(nits @ BT2020_FROM_SRGB.T) for encode in encoders])
    signals = (65535 * signals).astype(np.uint16)[None].repeat(32, 0).repeat(32, 1)
    with av.open(path, "w") as container:
        stream = container.add_stream("prores", 5, height=32, width=signals.shape[1], pix_fmt="yuv422p10le")
        frame = av.VideoFrame.from_ndarray(signals, format="rgb48le").reformat(format="yuv422p10le", dst_colorspace=9)
        for target in (frame, stream.codec_context):
            target.color_primaries, target.color_trc, target.colorspace = 9, transfer, 9
        container.mux([*stream.encode(frame), *stream.encode()])
    return read_first_frame(path)[16, 16::32]


@pytest.mark.parametrize(
    ("transfer", "encoders"), [(18, [encode_hlg, lambda nits: encode_hlg(nits, per_channel=True)]), (16, [encode_pq])]
)
def test_hdr_video_decodes_to_sdr_colours(tmp_path, transfer, encoders):
    decoded = round_trip_hdr(tmp_path / "a.mov", 203 * ((PATCHES / 255 + 0.055) / 1.055) ** 2.4, transfer, *encoders)
    expected = np.tile(PATCHES, (len(encoders), 1))
    assert np.abs(decoded - expected).max() < 9
    assert rgb2hsv(decoded / 255)[:, 1] == pytest.approx(rgb2hsv(expected / 255)[:, 1], abs=0.05)


def test_highlights_are_compressed_and_not_clipped(tmp_path):
    greys = round_trip_hdr(tmp_path / "a.mov", np.outer([50, 200, 400, 800], np.ones(3)), 18, encode_hlg)[:, 1]
    assert np.diff(greys).min() > 10


def test_long_video_is_rejected_before_decoding(tmp_path):
    with pytest.raises(InputError, match="601 seconds"):
        read_first_frame(write_video(tmp_path / "long.mov", [np.zeros((16, 16, 3), np.uint8)] * 601, 1))


@pytest.mark.parametrize(
    ("name", "playlist"),
    [
        ("clip.mp4", "ffconcat version 1.0\nfile other.ts\n"),
        ("clip.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_playlist_is_not_followed(tmp_path, name, playlist):
    write_video(tmp_path / "other.ts", [MARKER_IMAGE] * 5, container_format="mpegts")
    (tmp_path / name).write_text(playlist)
    with av.open(tmp_path / name) as unrestricted:
        assert next(unrestricted.decode(video=0))
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read_first_frame(tmp_path / name)


def encode_tracks(path, codec, greys, default_index=0, container_format=None):
    """Write one second of video, with one track per level in `greys`."""
    with av.open(path, "w", format=container_format) as container:
        streams = [container.add_stream(codec, 25, width=64, height=48) for _ in greys]
        for index, stream in enumerate(streams):
            stream.disposition = av.stream.Disposition.default.value * (index == default_index)
        for pts in range(25):
            for stream, grey in zip(streams, greys, strict=True):
                frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), grey, np.uint8), format="rgb24")
                frame.pts = pts
                container.mux(stream.encode(frame))
        container.mux([packet for stream in streams for packet in stream.encode()])
    return path


@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
def test_default_track_is_read(tmp_path, name):
    assert read_first_frame(encode_tracks(tmp_path / name, "mpeg4", [40, 200, 120], 1)).mean() == pytest.approx(
        200, abs=4
    )


@pytest.mark.parametrize(
    ("name", "codec", "container_format"),
    [
        ("a.wmv", "wmv2", None),
        ("a.flv", "flv", None),
        ("a.mpg", "mpeg2video", None),
        ("a.ts", "mpeg2video", None),
        ("a.h264", "libx264", None),
        ("upload", "mpeg4", "mp4"),
    ],
)
def test_any_container_is_read(tmp_path, name, codec, container_format):
    path = encode_tracks(tmp_path / name, codec, [200], container_format=container_format)
    for source in [path, tmp_path] if path.suffix else [path]:
        assert [frame.image.mean() for frame in open_input(source).iter_images()] == pytest.approx([200] * 5, abs=4)


def test_text_file_is_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("This is plain text.\n" * 50)
    with pytest.raises(InputError, match="cannot be read as an image, a video"):
        open_input(tmp_path / "notes.txt")


def test_missing_extra_error_names_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r'pip install "\.\[capture\]"'):
        read_first_frame(tmp_path / "clip.mov")
