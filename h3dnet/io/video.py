"""Video decoding to sRGB frames, with the pixel aspect ratio and the display matrix applied."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from h3dnet.geometry.arrays import ImageArray
from h3dnet.io.colour import ColourConverter, needs_conversion
from h3dnet.runs import limits
from h3dnet.runs.cpu_quota import get_thread_count
from h3dnet.runs.files import wrap_read_errors
from h3dnet.runs.resources import require_extra

if TYPE_CHECKING:
    from av import VideoStream
    from av.container import InputContainer

VIDEO_SUFFIXES = {
    *(".mp4", ".mov", ".qt", ".m4v", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx", ".wmv", ".asf", ".wtv"),
    *(".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".mpe", ".m1v", ".m2v", ".vob", ".tod", ".flv", ".ogv", ".ogm", ".mxf"),
    *(".dv", ".rm", ".rmvb", ".nut", ".y4m", ".ivf", ".dav"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
}
AMBIGUOUS_VIDEO_SUFFIXES = {".ts", ".mod", ".ogg", ".gif"}
"""These suffixes also denote source code, audio or stills, so they apply only if a directory has no other media."""
TEXT_CODECS = {"ansi", "bintext", "xbin", "idf"}
"""FFmpeg renders plain text as video with these."""
FRAMES_PER_SECOND, MAX_FRAMES = 5, 300
MAX_DECODER_THREADS = 16


def list_videos(directory: Path, suffixes: Container[str] = VIDEO_SUFFIXES) -> list[Path]:
    return sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in suffixes and not path.is_dir())


@contextmanager
def _open_video(path: Path, description: str) -> Iterator[tuple["InputContainer", "VideoStream", float]]:
    """Yield the container, the default video stream, and the duration in seconds."""
    with require_extra("capture", f"Reading {path}"):
        import av
    # FFmpeg reads the open file alone. With no protocol allowed, a playlist cannot reach other files or hosts.
    options = {"protocol_whitelist": "none"}
    with (
        wrap_read_errors(path, description),
        path.open("rb") as file,
        av.open(file, "r", container_options=options) as video,
    ):
        if not (streams := [stream for stream in video.streams.video if stream.name not in TEXT_CODECS]):
            raise ValueError("it has no video stream")
        cover, default = av.stream.Disposition.attached_pic, av.stream.Disposition.default
        stream = max(streams, key=lambda track: (cover not in track.disposition, default in track.disposition))
        duration, start = video.duration or 0, max(video.start_time or 0, 0)
        ticks = duration - start if duration > start else duration  # Formats may include start_time in it.
        yield video, stream, ticks / av.time_base


def read_colour_codes(path: Path) -> tuple[int, int]:
    """Return the H.273 primaries and transfer of an image in an ISO container, such as AVIF."""
    with _open_video(path, "an image") as (_, stream, _):
        return stream.codec_context.color_primaries, stream.codec_context.color_trc


def read_duration(path: Path, description: str = "a video") -> float:
    with _open_video(path, description) as (*_, seconds):
        return seconds


def read_frames(path: Path, indices: Container[int] | None = None) -> Iterator[tuple[float, ImageArray]]:
    """Yield (seconds from the start, frame), sampled more sparsely in a long video. `indices` selects samples."""
    with _open_video(path, "a video") as (container, stream, seconds):
        aspect = float(stream.sample_aspect_ratio or 1)
        limits.VIDEO.check_size(seconds, path)
        limits.IMAGE.check_size(stream.cctx.width * stream.cctx.height * max(aspect, 1 / aspect), path)
        stream.cctx.thread_type, stream.cctx.thread_count = "AUTO", min(get_thread_count(), MAX_DECODER_THREADS)
        rate, last_interval, sample_index = min(FRAMES_PER_SECOND, MAX_FRAMES / max(seconds, 1)), -1, -1
        start, convert = None, None
        for frame_index, frame in enumerate(container.decode(stream)):
            if (timestamp := frame.time) is None:  # An elementary stream has no timestamps.
                timestamp = frame_index / float(stream.guessed_rate or FRAMES_PER_SECOND)
            if start is None:
                start, codes = timestamp, (frame.color_primaries, frame.color_trc)
                convert = ColourConverter(frame, *codes) if needs_conversion(*codes) else None
            limits.VIDEO.check_size(time := timestamp - start, path)
            if (interval := int(time * rate + 1e-6)) > last_interval:
                last_interval, sample_index = interval, sample_index + 1
                if indices is None or sample_index in indices:
                    pixels = convert(frame) if convert else np.asarray(frame.to_ndarray(format="rgb24"), np.uint8)
                    yield time, _apply_display_transform(pixels, aspect, frame.side_data.get("DISPLAYMATRIX"))


def _apply_display_transform(pixels: ImageArray, aspect: float, display_matrix: Any) -> ImageArray:
    """Resample `pixels` to square pixels and apply `display_matrix`, whose scale is already part of `aspect`."""
    if aspect == 1 and display_matrix is None:
        return pixels
    image = Image.fromarray(pixels)
    image = image.resize((round(image.width * max(aspect, 1)), round(image.height / min(aspect, 1))))
    if display_matrix is None:
        return np.array(image)
    matrix = np.frombuffer(bytes(display_matrix), np.int32).reshape(3, 3)[:2, :2].T.astype(float)
    matrix /= np.linalg.norm(matrix, axis=0)
    size, inverse = (np.abs(matrix) @ image.size).round(), np.linalg.inv(matrix)
    affine = np.column_stack([inverse, (image.size - inverse @ size) / 2]).ravel().tolist()
    return np.array(image.transform((int(size[0]), int(size[1])), Image.Transform.AFFINE, affine))
