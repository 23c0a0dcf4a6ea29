"""Beards, clothing and collars as signed distance fields offset from the skin."""

import numpy as np

from h3dnet.geometry.arrays import Array, smooth_max, smooth_min, smoothstep
from h3dnet.geometry.head_frame import compute_neck_height
from h3dnet.synthetic.hair import SmoothNoise

HIDDEN_DEPTH_MM = 14.0
NECK_AXIS_Z = -8.0


class Outfit:
    def __init__(self, rng: np.random.Generator) -> None:
        self.beard_mm = (3 + rng.exponential(7)) * (rng.random() < 0.2)
        self.beard_width = float(rng.choice([32, 90], p=[0.25, 0.75]))
        self.cloth_mm = rng.uniform(2, 12) * (rng.random() < 0.75)
        self.neckline = rng.uniform(-150, -125)
        self.collar_mm = rng.uniform(18, 42) * (self.cloth_mm > 0 and rng.random() < 0.5)
        self.collar_radius, self.collar_opening = rng.uniform(66, 80), rng.uniform(-25, 35)
        self.fold_noise = SmoothNoise.from_rng(rng, (25, 40, 25))

    def compute_sdf(self, skin_sdf: Array, canonical_points: Array) -> Array:
        """Return the SDF. Regions are defined at `canonical_points`, the query points mapped to the mean head."""
        x, y, z = canonical_points.T
        height, abs_x = compute_neck_height(canonical_points), np.abs(x)
        jaw_mask = smoothstep(y - 0.55 * (abs_x - 22).clip(0, 55), -40, -62) * smoothstep(height, -88, -62)
        beard_mask = jaw_mask * smoothstep(z, 20, 45) * smoothstep(abs_x, self.beard_width + 10, self.beard_width - 10)
        chin_scale = 0.5 + 0.5 * smoothstep(abs_x, 65, 15)
        cloth_mask = smoothstep(height, self.neckline + 8, self.neckline - 8)
        cloth_mm = self.cloth_mm * (1 + 0.2 * self.fold_noise(canonical_points))
        beard_offset = beard_mask * self.beard_mm * chin_scale + np.minimum(4 * beard_mask, 1) * HIDDEN_DEPTH_MM
        offset = (self.beard_mm > 0) * beard_offset + (self.cloth_mm > 0) * cloth_mask * (cloth_mm + HIDDEN_DEPTH_MM)
        cover_sdf = skin_sdf + HIDDEN_DEPTH_MM - offset
        if not self.collar_mm:
            return cover_sdf
        collar_top = self.neckline + self.collar_mm + 8
        ring_sdf = np.hypot(x, z - NECK_AXIS_Z) - self.collar_radius - 0.2 * (collar_top - height)
        opening_sdf = np.minimum(self.collar_opening - 0.4 * (collar_top - height) - abs_x, z)
        collar_sdf = smooth_max(ring_sdf, np.maximum(height - collar_top, self.neckline - 25 - height), 8)
        return smooth_min(cover_sdf, smooth_max(collar_sdf, opening_sdf, 8), 6)
