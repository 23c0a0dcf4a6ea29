"""Random material parameters. A subject's mesh is rendered with new materials in every image."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from h3dnet.geometry.arrays import Array
from h3dnet.geometry.parts import Part
from h3dnet.synthetic.renderer import GAMMA

# Ramps of sRGB colours, from light to dark.
SKIN_TONES = [(246, 216, 200), (232, 188, 164), (206, 158, 124), (168, 118, 84), (118, 78, 56), (66, 44, 36)]
HAIR_TONES = [(228, 204, 158), (178, 140, 96), (124, 86, 56), (76, 54, 40), (46, 36, 31), (30, 27, 26), (19, 18, 19)]
IRIS_TONES = [(130, 155, 175), (110, 125, 100), (105, 72, 40), (58, 38, 26), (30, 22, 20)]
STATUE_PROBABILITY = 0.06


class Material(IntEnum):
    SKIN = 0
    EAR = 1
    HAND = 2
    BROW = 3
    SCLERA = 4
    IRIS = 5
    MOUTH = 6
    HAIR = 7
    SCALP = 8
    BEARD = 9
    SHIRT = 10
    JACKET = 11
    HAT = 12
    BRIM = 13
    FRAME = 14
    LENS = 15
    OBJECT = 16


class MaterialParameters(NamedTuple):
    part: Part
    colour: Array  # Linear RGB.
    pattern_colour: Array
    pattern_frequencies: Array = np.full(3, 0.05)  # Per mm, along each axis of the head frame.
    pattern_edges: tuple[float, float] = (-2, 2)  # The noise values between which `colour` becomes `pattern_colour`.
    grain: float = 0.0  # The relative amplitude of fine albedo noise.
    bump: float = 0.0
    bump_frequencies: Array = np.full(3, 0.5)
    specular: float = 0.0
    exponent: float = 20.0
    scattering: float = 0.0  # The strength of the red subsurface glow in shadows.

    def to_row(self) -> Array:
        return np.hstack(self)


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_colour(rng: np.random.Generator) -> Array:
    """Return the linear RGB of an everyday object: often white, black or pale, and sometimes saturated."""
    value = rng.choice([rng.uniform(0.85, 0.97), rng.uniform(0.08, 0.22), rng.uniform(0.15, 0.9)], p=[0.22, 0.2, 0.58])
    return (value * (1 - rng.beta(0.5, 1.1) * rng.beta(0.7, 0.7, 3))) ** GAMMA


def sample_materials(rng: np.random.Generator, allows_statue: bool) -> Array:
    """Return one row of MaterialParameters per Material."""
    skin_position = rng.uniform(0, 1)
    skin = _interpolate_tone(SKIN_TONES, skin_position) * np.exp(rng.normal(0, 0.05, 3))
    hair = _interpolate_tone(HAIR_TONES, rng.beta(1 + 2 * skin_position, 1.1)) * np.exp(rng.normal(0, 0.07, 3))
    grey, ginger = np.full(3, rng.uniform(0.08, 0.7)), np.array([0.36, 0.11, 0.035]) * rng.uniform(0.3, 1.2)
    hair = [hair, grey, ginger, sample_colour(rng)][rng.choice(4, p=[0.8, 0.1, 0.06, 0.04])]
    highlights = hair * rng.uniform(1, 1.8) + (rng.random() < 0.15) * rng.uniform(0, 1) * np.array([0.4, 0.3, 0.17])
    skin_material = MaterialParameters(
        Part.SKIN, skin, skin * (1 - rng.uniform(0, 1) * np.array([0.12, 0.27, 0.27])),
        np.full(3, sample_log_uniform(rng, 0.03, 0.3)), (-1, 2), rng.uniform(0.01, 0.09), rng.uniform(0.01, 0.1),
        np.array([0.3, 1, 0.5]) * rng.uniform(0.3, 1), rng.uniform(0.01, 0.14), rng.uniform(8, 45), rng.uniform(0.3, 1),
    )  # fmt: skip
    hair_material = MaterialParameters(
        Part.HAIR, hair, highlights.clip(max=0.9), np.array([0.05, 0.012, 0.05]), (-0.5, 2), 0.1,
        specular=sample_log_uniform(rng, 0.008, 0.13), exponent=rng.uniform(30, 140),
    )  # fmt: skip
    iris, frame = _interpolate_tone(IRIS_TONES, rng.beta(1 + 3 * skin_position, 1)), sample_colour(rng)
    frame = frame if rng.random() < 0.5 else np.full(3, rng.uniform(0.004, 0.04))
    sclera, hat = np.array([0.66, 0.58, 0.53]) * rng.uniform(0.5, 1.1), _sample_fabric(rng)
    brow, lens = np.minimum(hair * rng.uniform(0.4, 1), 0.6 * skin), 0.06 * sample_colour(rng)
    table = {
        Material.SKIN: skin_material,
        Material.EAR: skin_material._replace(part=Part.EAR),
        Material.HAND: skin_material._replace(part=Part.OCCLUDER),
        Material.BROW: MaterialParameters(Part.SKIN, brow, brow),
        Material.SCLERA: MaterialParameters(Part.EYE, sclera, sclera, specular=0.5, exponent=200),
        Material.IRIS: MaterialParameters(Part.EYE, iris, iris, grain=0.2, specular=1.5, exponent=250),
        Material.MOUTH: MaterialParameters(Part.MOUTH, np.ones(3), np.ones(3), specular=0.1),
        Material.HAIR: hair_material,
        Material.SCALP: hair_material._replace(grain=0.4, specular=0.005),
        Material.BEARD: hair_material._replace(part=Part.FACIAL_HAIR, grain=0.4, specular=0.005),
        Material.SHIRT: _sample_fabric(rng),
        Material.JACKET: _sample_fabric(rng),
        Material.HAT: hat,
        Material.BRIM: hat._replace(part=Part.OCCLUDER),
        Material.FRAME: MaterialParameters(Part.OCCLUDER, frame, frame, specular=rng.uniform(0, 0.5), exponent=50),
        Material.LENS: MaterialParameters(Part.OCCLUDER, lens, lens, specular=1.0, exponent=150),
        Material.OBJECT: _sample_fabric(rng)._replace(part=Part.OCCLUDER),
    }
    if allows_statue and rng.random() < STATUE_PROBABILITY:
        stone = rng.uniform(0.15, 0.85) * np.array([1, 0.9, 0.75]) ** rng.uniform(0, 1.5)
        table = {
            name: row._replace(colour=stone, pattern_colour=0.9 * stone, grain=0.02) for name, row in table.items()
        }
    return np.stack([table[material].to_row() for material in Material]).astype(np.float32)


def _interpolate_tone(tones: list[tuple[int, int, int]], position: float) -> Array:
    positions = np.linspace(0, 1, len(tones))
    return np.array([np.interp(position, positions, channel) / 255 for channel in zip(*tones, strict=True)]) ** GAMMA


def _sample_fabric(rng: np.random.Generator) -> MaterialParameters:
    """Return a plain, striped or printed fabric."""
    colour, edge = sample_colour(rng), rng.uniform(-0.3, 0.9)
    pattern_colour = sample_colour(rng) if rng.random() < 0.35 else colour * rng.uniform(0.93, 1)
    axes = [np.ones(3), np.array([0.01, 1, 0.01]), np.array([1, 0.01, 0.01])][rng.choice(3, p=[0.6, 0.25, 0.15])]
    return MaterialParameters(
        Part.CLOTHING, colour, pattern_colour, axes * sample_log_uniform(rng, 0.015, 0.3), (edge, edge + 0.1),
        sample_log_uniform(rng, 0.005, 0.2), rng.uniform(0.02, 0.3), np.exp(rng.uniform(-4.6, -2.4, 3)),
        sample_log_uniform(rng, 0.001, 0.04),
    )  # fmt: skip
