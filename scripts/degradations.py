"""Degradations of the benchmark's images. Each reads `source` and writes the JPEG file `target`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

type Degradation = Callable[[Path, Path], None]

FRAME_COLOUR, FRAME_WIDTH_MM, SUPERSAMPLING = (28, 24, 24), 3.5, 2


def resize_image(size: int, quality: int, source: Path, target: Path) -> None:
    image = Image.open(source)
    image.thumbnail((size, size), Image.Resampling.LANCZOS)
    image.save(target, quality=quality)


def convert_to_greyscale(source: Path, target: Path) -> None:
    Image.open(source).convert("L").save(target, quality=95)


def draw_spectacles(source: Path, target: Path) -> None:
    """Draw dark frames 20 mm in front of the eyes, with the temple that faces the camera, as flat lines."""
    import torch

    from h3dnet import load_prior
    from h3dnet.predictors.detection import find_faces
    from h3dnet.preprocess.pnp import IntrinsicsEstimator, solve_pnp

    image, anchors = Image.open(source).convert("RGB"), load_prior().anchors
    face = find_faces(np.asarray(image))[0]
    camera = solve_pnp(face, IntrinsicsEstimator(anchors).get_intrinsics((), image.size[::-1], face)[0], anchors)
    angles = np.linspace(0, 2 * np.pi, 40)
    circle = np.c_[np.cos(angles), np.sin(angles)]
    rim = np.c_[np.sign(circle) * np.abs(circle) ** 0.6 * [26, 18] + [35, 33], np.full(len(angles), 115.0)]
    curves = [rim, rim * [-1, 1, 1], np.array([[-10, 40, 116], [10, 40, 116.0]])]
    sides = [side for side in (1, -1) if side * camera.centres[0, 0] > -80]
    curves += [np.array([[61, 41, 115], [71, 41, 105], [77, 36, 8.0]]) * [side, 1, 1] for side in sides]
    overlay = Image.new("L", (SUPERSAMPLING * image.width, SUPERSAMPLING * image.height))
    for curve in curves:
        pixels, depths = camera.scale_intrinsics(SUPERSAMPLING).project_points(torch.from_numpy(curve))
        width = round(SUPERSAMPLING * FRAME_WIDTH_MM * float(camera.focals / depths.mean()))
        ImageDraw.Draw(overlay).line(pixels.flatten().tolist(), 255, width, "curve")
    image.paste(FRAME_COLOUR, mask=overlay.reduce(SUPERSAMPLING))
    image.save(target, quality=95)
