"""Colour conversion to sRGB: LittleCMS for ICC profiles, FFmpeg for H.273 colour codes."""

from contextlib import suppress
from fractions import Fraction
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageCms, ImageEnhance

from h3dnet.geometry.arrays import ImageArray

if TYPE_CHECKING:
    import av

LUMA = (0.3, 0.55, 0.15)
BLACK_LEVEL = 0.03
"""The offset added to an intensity before taking its logarithm."""
PQ, HLG, SRGB = 16, 18, 13
WIDE_PRIMARIES = (9, 11, 12)
"""BT.2020, DCI-P3 and Display P3."""
HIGHLIGHT_THRESHOLDS = {PQ: 0.61, HLG: 0.78}
"""Signal levels just above 203 nits, the SDR reference white."""
MAX_CLIPPED_FRACTION = 0.01
HLG_SATURATION = 1.04
"""Encoders apply HLG's gamma per channel or to luminance, which differ by 1/8 in saturation. This is a compromise."""


def apply_icc_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert `image` to sRGB. Like image viewers, ignore a `profile` that is corrupt or for another colour space."""
    with suppress(ImageCms.PyCMSError):
        if profile:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, BytesIO(profile), srgb, outputMode="RGB") or image
    return image.convert("RGB")


def needs_conversion(primaries: int, transfer: int) -> bool:
    return primaries in WIDE_PRIMARIES or transfer in HIGHLIGHT_THRESHOLDS


class ColourConverter:
    """Converts frames to sRGB. Tone mapping darkens the image, so it applies only if `first_frame` has highlights."""

    def __init__(self, first_frame: "av.VideoFrame", primaries: int, transfer: int) -> None:
        from av.filter import Graph

        signals = first_frame.to_ndarray(format="rgb24")[::4, ::4].max(axis=2) / 255
        has_highlights = np.mean(signals > HIGHLIGHT_THRESHOLDS.get(transfer, 1)) > MAX_CLIPPED_FRACTION
        transfers = (transfer, SRGB) if transfer in HIGHLIGHT_THRESHOLDS else (SRGB, SRGB)
        options = {
            "in_primaries": primaries if primaries in WIDE_PRIMARIES else 1,
            "out_primaries": 1,
            **dict(zip(("in_transfer", "out_transfer"), transfers, strict=True)),
            "intent": "perceptual" if has_highlights else "relative_colorimetric",
        }
        self._graph = graph = Graph()
        width, height = first_frame.width, first_frame.height
        graph.link_nodes(
            graph.add_buffer(width=width, height=height, format=first_frame.format, time_base=Fraction(1)),
            graph.add("scale", ":".join(f"{name}={value}" for name, value in options.items())),
            graph.add("format", "rgb24"),
            graph.add("buffersink"),
        ).configure()
        self._saturation = HLG_SATURATION if transfer == HLG else 1

    def __call__(self, frame: "av.VideoFrame") -> ImageArray:
        self._graph.vpush(frame)
        return np.asarray(ImageEnhance.Color(self._graph.vpull().to_image()).enhance(self._saturation))
