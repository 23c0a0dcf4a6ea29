"""Procedural backgrounds, and the degradations of real cameras and files."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.synthetic.portraits.materials import sample_colour, sample_log_uniform
from h3dnet.synthetic.renderer import GAMMA

PLAIN_BACKGROUND_PROBABILITY, GREYSCALE_PROBABILITY = 0.25, 0.12


def sample_background(size: int, subject_colours: Array, rng: np.random.Generator) -> Array:
    """Return linear RGB of a plain wall or of clutter, some of which has one of the linear `subject_colours`."""

    def sample_fill() -> tuple[int, ...]:
        colour = rng.choice(subject_colours) * rng.uniform(0.6, 1.4) if rng.random() < 0.15 else sample_colour(rng)
        return tuple((255 * colour.clip(0, 1) ** (1 / GAMMA)).astype(int).tolist())

    image = Image.new("RGB", (2 * size, 2 * size), sample_fill())
    draw, is_plain = ImageDraw.Draw(image), rng.random() < PLAIN_BACKGROUND_PROBABILITY
    extents = np.sort(np.exp(rng.uniform(2, 6.3, 0 if is_plain else int(sample_log_uniform(rng, 3, 150)))))[::-1]
    for extent in extents:  # The dead leaves model, with the repeated rectangles of shelves and windows.
        corner, shape = rng.uniform(-0.2, 2, 2) * size, extent * np.exp(rng.normal(0, 0.7, 2))
        kind, fill, axis = rng.random(), sample_fill(), np.eye(2)[rng.integers(2)]
        for repeat in range(rng.integers(2, 12) if rng.random() < 0.25 else 1):
            origin = corner + 1.25 * repeat * axis * shape
            if kind < 0.55:
                draw.rectangle([*origin, *(origin + shape)], fill, sample_fill() if kind < 0.15 else None, 3)
            elif kind < 0.7:
                draw.ellipse([*origin, *(origin + shape)], fill)
            elif kind < 0.85:
                draw.polygon((origin + rng.normal(0, extent / 2, (4, 2))).ravel().tolist(), fill)
            else:
                draw.line((origin + rng.normal(0, extent, (3, 2))).ravel().tolist(), fill, int(rng.integers(1, 9)))
    image = image.rotate(rng.normal(0, 4), Image.Resampling.BILINEAR, fillcolor=sample_fill()).reduce(2)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(sample_log_uniform(rng, 0.2, 4))), np.float32) / 255
    texture = np.zeros((size, size), np.float32)
    for cell_count, amplitude in ((3, 0.3), (12, 0.12), (50, 0.1), (170, 0.1)):
        noise = rng.normal(0, amplitude * rng.random() ** (6 if is_plain else 2), (cell_count, cell_count))
        texture += np.asarray(Image.fromarray(noise.astype(np.float32)).resize((size, size), Image.Resampling.BICUBIC))
    return pixels**GAMMA * np.exp(texture)[..., None]


def develop_image(radiance: Array, rng: np.random.Generator) -> ImageArray:
    """Apply exposure, white balance, a tone curve, blur, noise, sharpening, greyscale and JPEG compression."""
    is_dim, size = rng.random() < 0.08, radiance.shape[1::-1]
    gains = np.exp(
        rng.normal(-1.5 * is_dim, 0.35) + rng.normal(0, 0.1) * np.array([1, 0, -1.3]) + rng.normal(0, 0.03, 3)
    )
    exposed = radiance * gains.astype(np.float32) + np.float32(rng.exponential(0.002))
    compressed = exposed / (1 + exposed**3) ** (1 / 3) * rng.uniform(1, 1.2)
    image = Image.fromarray((255 * compressed.clip(0, 1) ** (rng.uniform(0.85, 1.3) / GAMMA)).astype(np.uint8))
    image = ImageEnhance.Color(image).enhance(0 if rng.random() < GREYSCALE_PROBABILITY else rng.uniform(0.6, 1.25))
    if rng.random() < 0.3:  # Unequal radii imitate motion blur.
        image = image.filter(ImageFilter.GaussianBlur(tuple(rng.exponential(0.8, 2).tolist())))
    if rng.random() < 0.3:
        image = image.resize([int(size[0] * rng.uniform(0.3, 0.9))] * 2, Image.Resampling.BILINEAR)
    noise = rng.standard_normal((image.height, image.width, 1), np.float32) * sample_log_uniform(rng, 0.3, 5)
    image = Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))
    if rng.random() < 0.3:
        image = ImageEnhance.Sharpness(image).enhance(rng.uniform(1, 3))
    image.save(file := io.BytesIO(), "JPEG", quality=int(rng.uniform(25, 80) if rng.random() < 0.4 else 95))
    return np.array(Image.open(file).resize(size, Image.Resampling.BICUBIC))
