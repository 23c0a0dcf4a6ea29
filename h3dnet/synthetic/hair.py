"""Procedural hair and headwear as a signed distance field around a skull proxy."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from h3dnet.geometry.arrays import Array, BoolMask, smooth_max, smooth_min, smoothstep

SKULL_CENTRE = np.array([0.0, 50.0, 10.0])


class Style(NamedTuple):
    probability: float
    thickness_mm: tuple[float, float]  # Range of the thickness over the scalp.
    over_ears_probability: float = 0.0
    fringe_probability: float = 0.0
    ends_mm: tuple[float, float] | None = None  # Range of the height at which loose hair ends.
    tie_elevation: tuple[float, float] | None = None  # Range in radians, from the back of the head.


STYLES = {
    "bald": Style(0.08, (0, 0)),
    "cropped": Style(0.09, (2, 7)),
    "short": Style(0.15, (7, 20), 0.1, 0.3),
    "shaggy": Style(0.08, (17, 36), 0.7, 0.5),
    "afro": Style(0.05, (28, 58), 0.4),
    "bob": Style(0.08, (10, 28), 0.8, 0.35, ends_mm=(-95, -15)),
    "long": Style(0.07, (6, 20), 0.4, 0.25, ends_mm=(-250, -120)),
    "long_forward": Style(0.06, (8, 24), 1.0, 0.25, ends_mm=(-230, -110)),
    "low_ponytail": Style(0.06, (4, 13), 0.15, 0.25, tie_elevation=(-0.8, -0.1)),
    "high_ponytail": Style(0.06, (3, 11), 0.0, 0.2, tie_elevation=(-0.1, 0.95)),
    "low_bun": Style(0.04, (5, 16), 0.25, 0.3, tie_elevation=(-0.75, 0.1)),
    "high_bun": Style(0.04, (4, 14), 0.0, 0.2, tie_elevation=(0.1, 1.25)),
    "puff": Style(0.05, (6, 20), 0.2, 0.1, tie_elevation=(-0.35, 0.9)),
    "braids": Style(0.03, (4, 11), 0.2, 0.2),
    "headscarf": Style(0.03, (7, 18), 1.0),
    "cap": Style(0.03, (10, 26)),
}

# Hairline height in mm, by azimuth in degrees from the nose.
HAIRLINE_DEG = np.array([0, 30, 48, 62, 76, 84, 100, 114, 135, 180])
HAIRLINE_MM = np.array([108, 106, 92, 62, 26, 44, 44, 16, -22, -36])
DROP_OVER_EARS_MM = np.array([0, 0, 0, 10, 25, 55, 60, 40, 12, 8])
BRAID_BEHIND = [[42, -5, -62], [52, -90, -85], [55, -210, -128]]
MAX_TOP_GAIN = {"cropped": 1.5, "short": 1.4, "cap": 1.2, "shaggy": 0.5}  # Extra thickness on top of the head.


def _compute_monomials(directions: Array) -> Array:
    powers = [list(axes) for degree in (3, 4) for axes in combinations_with_replacement(range(3), degree)]
    return np.stack([directions[:, axes].prod(axis=1) for axes in powers], axis=1)


def compute_scalp_mask(vertices: Array) -> BoolMask:
    """Return the mask of the `vertices` on the scalp, excluding the face and ears."""
    x, y, z = vertices.T
    return (y > -45) & (z < 30 + y) & (np.linalg.norm([np.abs(x) - 82, y - 8, z - 3], axis=0) > 36)


class Skull:
    """A smooth head proxy without ears: a polynomial fit of the radius by direction from SKULL_CENTRE."""

    def __init__(self, vertices: Array) -> None:
        offsets = vertices - SKULL_CENTRE
        radii = np.linalg.norm(offsets, axis=1)
        self._coefficients = np.linalg.lstsq(_compute_monomials(offsets / radii[:, None]), radii, rcond=None)[0]

    def compute_sdf(self, points: Array) -> Array:
        offsets = points - SKULL_CENTRE
        radii = np.linalg.norm(offsets, axis=1).clip(min=1e-6)
        return radii - self.compute_radii(offsets / radii[:, None])

    def compute_radii(self, directions: Array) -> Array:
        return (_compute_monomials(directions) @ self._coefficients).clip(60, 135)


@dataclass(frozen=True)
class SmoothNoise:
    """A sum of random sinusoids with approximately unit variance."""

    frequencies: Array
    phases: Array

    @classmethod
    def from_rng(cls, rng: np.random.Generator, scale_mm: tuple[float, float, float]) -> "SmoothNoise":
        return cls(rng.normal(size=(3, 12)) / np.array(scale_mm)[:, None], rng.uniform(0, 2 * np.pi, 12))

    def __call__(self, points: Array) -> Array:
        return np.sin(points @ self.frequencies + self.phases).sum(axis=1) / np.sqrt(6)


def _compute_tube_sdf(points: Array, control_points: Array) -> Array:
    """Return the SDF of a ponytail, braid or bun: a quadratic Bezier tube with `control_points` (x, y, z, radius)."""
    t = np.linspace(0, 1, 32)[:, None]
    spheres = np.hstack([(1 - t) ** 2, 2 * t * (1 - t), t**2]) @ control_points
    return (cdist(points, spheres[:, :3]) - spheres[:, 3]).min(axis=1)


class Hair:
    def __init__(self, skull: Skull, rng: np.random.Generator) -> None:
        self.skull = skull
        self.style = str(rng.choice(list(STYLES), p=[style.probability for style in STYLES.values()]))
        style = STYLES[self.style]
        self.thickness = rng.uniform(*style.thickness_mm)
        self.top_gain = rng.uniform(-0.1, MAX_TOP_GAIN.get(self.style, 0.3))
        self.quiff_mm = rng.uniform(0, 22) * (self.style == "short" and rng.random() < 0.4)
        fringe = rng.uniform(20, 52) * (rng.random() < style.fringe_probability)
        self.fringe_mm = rng.uniform(2, 9) * (fringe > 0)
        recession_mm = rng.exponential(9 if self.style in ("cropped", "short") else 3)
        over_ears = rng.uniform(0.4, 1) * (rng.random() < style.over_ears_probability)
        self.over_ears_mm = over_ears * max(20 - self.thickness, 0)
        forehead_mask = smoothstep(HAIRLINE_DEG.astype(float), 62, 25)
        self.hairline = HAIRLINE_MM + forehead_mask * (recession_mm - fringe) - over_ears * DROP_OVER_EARS_MM
        self.hairline += rng.normal(0, 3)
        if self.style == "cap":
            self.hairline = np.interp(HAIRLINE_DEG, [0, 180], rng.uniform([65, -20], [95, 25]))
        self.parting = rng.normal(0, 0.004) * (10 + fringe)
        self.bottom = rng.uniform(*(style.ends_mm or (0, 0)))
        self.flare, self.front_z = rng.normal(-0.06, 0.09), rng.uniform(*((15, 58) if over_ears else (-22, -2)))
        self.tubes = self._sample_tubes(style, rng)
        self.noise, self.roughness = SmoothNoise.from_rng(rng, (30, 55, 30)), rng.uniform(0.03, 0.12)

    def _sample_tubes(self, style: Style, rng: np.random.Generator) -> list[Array]:
        if self.style in ("braids", "long_forward"):
            radius = rng.uniform(*((11, 18) if self.style == "braids" else (18, 32)))
            end_y = self.bottom or rng.uniform(-240, -150)
            is_forward = self.style == "long_forward" or rng.random() < 0.6
            curve = [[66, -5, -22], [88, -110, 10], [88, end_y, -0.36 * end_y]] if is_forward else BRAID_BEHIND
            control_points = np.c_[rng.normal(np.array(curve), 5), radius * np.array([1, 1.2, 0.7])]
            return [control_points * [side, 1, 1, 1] for side in (-1, 1)]
        if not style.tie_elevation:
            return []
        angle = rng.uniform(*style.tie_elevation)
        direction = np.array([0, np.sin(angle), -np.cos(angle)])
        root = SKULL_CENTRE + (self.skull.compute_radii(direction[None])[0] + self.thickness) * direction
        if "ponytail" in self.style:
            radius, extension, length = rng.uniform([15, 25, 110], [34, 70, 270])
            bend = root + extension * direction + [0, 0, -0.7 * extension * max(direction[1], 0)]
            tip = [rng.normal(0, 14), max(root[1] - length, -250), min(0.6 * bend[2] - 50, -100) + rng.normal(0, 10)]
            return [np.c_[[root, bend, tip], radius * np.array([0.7, 1.7, 0.5])]]
        radius, drop_mm = rng.uniform(*(([48, 0], [75, 70]) if self.style == "puff" else ([22, 0], [42, 8])))
        centre = root + (rng.uniform(15, 45) - 0.5 * radius) * direction + [rng.normal(0, 4), 0, 0]
        centres = centre - np.outer([0, 0.5, 1], [0, drop_mm, 0.25 * drop_mm])
        return [np.c_[centres, radius * np.array([1, 1.1, 0.85])]]

    def compute_sdf(self, points: Array) -> Array:
        if self.style == "bald":
            return np.full(len(points), 1e3)
        x, y, z = (points - SKULL_CENTRE).T
        thickness = self.thickness * (1 + self.roughness * self.noise(points))
        if self.style == "headscarf":
            opening_sdf = np.maximum(np.hypot(x / 64, (y + 42) / 84) * 70 - 70, 25 - z)
            return smooth_max(self._compute_drape_sdf(points, thickness + 6, -150 - 0.3 * z), -opening_sdf, 12)
        styled_mm = thickness * (1 + self.top_gain * (smoothstep(y, 0, 90) - 0.3))
        styled_mm += self.fringe_mm * smoothstep(z, 40, 90)
        styled_mm += self.quiff_mm * np.exp(-((x / 45) ** 2) - ((y - 80) / 40) ** 2 - ((z - 70) / 40) ** 2)
        hairline = np.interp(np.degrees(np.abs(np.arctan2(x, z))), HAIRLINE_DEG, self.hairline) + self.parting * x
        hairline -= 25 * smoothstep(np.hypot(x, z), 70, 0)  # Azimuth is singular at the vertical axis.
        hairline_sdf = 0.8 * (hairline - points[:, 1])
        tapered_mm = styled_mm * (0.35 + 0.65 * smoothstep(hairline_sdf, 0, -25 - self.thickness))
        ear_mm = self.over_ears_mm * np.exp(-(((y + 35) / 45) ** 2) - ((z + 12) / 45) ** 2)
        shell_sdf = self.skull.compute_sdf(points) - tapered_mm - ear_mm
        sdf = smooth_max(shell_sdf, hairline_sdf - 2, 4 + 0.6 * self.thickness)
        if self.bottom:
            opening_sdf = points[:, 2] - self.front_z + 0.14 * (-y).clip(min=0)
            drape_sdf = self._compute_drape_sdf(points, thickness + 0.6 * ear_mm, self.bottom)
            sdf = smooth_min(sdf, smooth_max(drape_sdf, opening_sdf, 25), 8)
        for tube in self.tubes:
            sdf = smooth_min(sdf, _compute_tube_sdf(points, tube), 14)
        return sdf

    def _compute_drape_sdf(self, points: Array, thickness: Array, bottom: Array | float) -> Array:
        """Return the SDF of the skull's widest section, offset by `thickness` and extruded down to `bottom`."""
        depth = (SKULL_CENTRE[1] - points[:, 1]).clip(min=0)
        extrusion_sdf = self.skull.compute_sdf(points + np.outer(depth, [0, 1, 0.04])) - thickness - self.flare * depth
        return smooth_max(extrusion_sdf, bottom - points[:, 1], 30)
