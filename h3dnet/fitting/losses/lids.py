"""Aligns the prior's eyelids with the detected eyelids, so that the eye opening matches the subject's."""

from dataclasses import dataclass

import numpy as np

from h3dnet.fitting.losses import Residuals, SurfaceLoss, SurfaceSamples
from h3dnet.fitting.losses.landmarks import compute_ray_residuals
from h3dnet.fitting.readings import compute_pseudo_huber_weight
from h3dnet.geometry.cameras import compute_yaws
from h3dnet.geometry.keypoints import CONTOUR_KEYPOINTS

LID_POINTS = [3, 5]
LID_NAMES = [f"left_{lid}_lid_{end}" for lid in ("upper", "lower") for end in ("outer", "inner")]
LEFT_LIDS = np.array([CONTOUR_KEYPOINTS[name] for name in LID_NAMES])


@dataclass
class Lids(SurfaceLoss):
    sigma_mm: float
    side_sigma_mm: float
    """Sigma in all but the most frontal view, where `sigma_mm` applies. A small value would fit a squint per view."""
    max_yaw_deg: float
    """The far eye is ignored beyond this yaw."""

    def __call__(self, samples: SurfaceSamples) -> Residuals | None:
        views, rows = samples.state.views, []
        yaws = compute_yaws(views.cameras.centres.cpu().numpy())
        for view, eyes in views.observations.eyes.items():
            for side, eye in zip((-1, 1), eyes, strict=True):
                if eye.confidence and side * yaws[view] > -self.max_yaw_deg:
                    lid_pixels = np.r_[eye.upper_lid[LID_POINTS], eye.lower_lid[LID_POINTS]]
                    pixels = views.batch.to_crop_pixels(view, lid_pixels)
                    anchors = LEFT_LIDS * [side, 1, 1]
                    sigma = (self.sigma_mm if view == views.batch.frontal_view else self.side_sigma_mm) / eye.confidence
                    rows += [[view, *pixel, *anchor, sigma] for pixel, anchor in zip(pixels, anchors, strict=True)]
        if not rows:
            return None
        residuals, reading = compute_ray_residuals(samples, views.to_tensor(rows))
        # Down-weight errors along the nearly horizontal lid, which appear in the y component of the cross product.
        residuals = residuals * residuals.new_tensor([1, 0.3, 1])
        return Residuals(residuals.T * compute_pseudo_huber_weight(residuals.norm(dim=1), 2).sqrt(), reading)
