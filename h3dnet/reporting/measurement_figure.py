"""A figure that shows the path of each measurement."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from h3dnet.geometry.arrays import Array
from h3dnet.geometry.surface import Surface
from h3dnet.postprocess.measurements import Measurement, MeasurementPath

PANEL_SIZE, RENDER_SIZE, LEGEND_WIDTH, MARGIN = 640, 256, 400, 1.25
FRONT, LEFT = np.eye(3), np.array([[0, 0, -1.0], [0, 1, 0], [1, 0, 0]])
"""The right, up and backward axes of each view."""
SIDE_VIEW_MEASUREMENTS = {"head_circumference", "head_length", "face_height", "nose_length", "ear_length"}
COLOURS = ["#d62728", "#1f77b4", "#2ca02c", "#9467bd", "#ff7f0e", "#8c564b", "#e377c2", "#17becf", "#7f7f00", "#000000"]


def draw_measurements(skin: Surface, paths: Mapping[str, MeasurementPath], values: Mapping[str, Measurement]) -> bytes:
    """Return a PNG of `paths` on `skin`, which must be upright and face +Z."""
    points = np.concatenate([path.polylines.reshape(-1, 3) for path in paths.values()])
    low, high = points.min(axis=0), np.maximum(points.max(axis=0), [-np.inf, skin.vertices[:, 1].max(), -np.inf])
    centre, extent = (low + high) / 2, MARGIN * (high - low).max()
    image = Image.new("RGB", (2 * PANEL_SIZE + LEGEND_WIDTH, PANEL_SIZE), "white")
    for index, axes in enumerate((FRONT, LEFT)):
        image.paste(_render_orthographic(skin, axes, centre, extent), (index * PANEL_SIZE, 0))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(18)
    for row, ((name, path), colour) in enumerate(zip(paths.items(), COLOURS, strict=True)):
        is_side_view = name in SIDE_VIEW_MEASUREMENTS
        positions = (path.polylines[-1] - centre) @ (LEFT if is_side_view else FRONT)[:2].T * [1, -1] / extent
        pixels = PANEL_SIZE * (positions + np.array([0.5 + is_side_view, 0.5]))
        draw.line(pixels.ravel().tolist(), colour, 2)
        for end in pixels if len(pixels) == 2 else ():
            draw.circle(end.tolist(), 4, colour)
        text = f"{name}: {values[name].mm:.1f} ± {values[name].uncertainty_mm:.1f} mm"
        draw.text((2 * PANEL_SIZE + 10, 120 + 40 * row), text, colour, font)
    image.save(png := io.BytesIO(), "PNG", compress_level=3)
    return png.getvalue()


def _render_orthographic(skin: Surface, axes: Array, centre: Array, extent: float) -> Image.Image:
    y, x = (np.indices((RENDER_SIZE, RENDER_SIZE)).reshape(2, -1) + 0.5) / RENDER_SIZE - 0.5
    hit, points = skin.cast_rays(centre + extent * np.c_[x, -y, np.full_like(y, 2)] @ axes, -axes[2])
    greys = np.full(RENDER_SIZE**2, 255.0)
    greys[hit] = 120 + 120 * (points.interpolate_values(skin.normals) @ axes.T @ [-0.35, 0.4, 0.85]).clip(0, 1)
    image = Image.fromarray(greys.astype(np.uint8).reshape(RENDER_SIZE, RENDER_SIZE))
    return image.resize((PANEL_SIZE, PANEL_SIZE), Image.Resampling.BICUBIC)
