"""Transfer of the template's 52 face units (ARKit blend shapes) to a registered head."""

import numpy as np
from scipy.interpolate import RBFInterpolator

from h3dnet.geometry.arrays import Array
from h3dnet.rigging.registration import EYELID_CLEARANCE_MM, Registration
from h3dnet.rigging.template import EYE_RADIUS_MM, Part

EYE_REGION_RADIUS_MM = 27.0


def adapt_face_units(head: Registration) -> dict[str, Array]:
    """Transform offsets by the registration's Jacobian. Eyelids use the full deformation, so that they still close."""
    template, rest = head.template, head.template.vertices
    skin, eyes = template.outer_skin_mask, template.get_vertex_mask(Part.EYES)
    coarse_warp = RBFInterpolator(rest[skin][::16], head.vertices[skin][::16], smoothing=2e4)
    jacobians = np.stack([(coarse_warp(rest + step) - coarse_warp(rest - step)) / 10 for step in 5 * np.eye(3)], axis=1)
    jacobians[eyes] = np.eye(3)
    units = {name: np.einsum("na,nab->nb", offsets, jacobians) for name, offsets in template.face_units.items()}
    for side, rest_centre, centre in zip(("Left", "Right"), template.eye_centres, head.joints[-2:], strict=True):
        region = ~eyes & (np.linalg.norm(rest - rest_centre, axis=1) < EYE_REGION_RADIUS_MM)
        warp = RBFInterpolator(rest[region & skin], head.vertices[region & skin], kernel="linear", degree=1)
        for name in (name for name in units if name.startswith("eye") and name.endswith(side)):
            units[name][region] = warp(rest[region] + template.face_units[name][region]) - warp(rest[region])
        for offsets in units.values():
            offsets[region & skin] = _avoid_eye_collision(head.vertices[region & skin] - centre, offsets[region & skin])
    return units


def _avoid_eye_collision(points: Array, offsets: Array) -> Array:
    """Extend `offsets` along +z so that the linear path of each eye-centred point stays outside the eyeball."""
    z_shifts = np.zeros(len(points))
    for fraction in (0.4, 0.7, 1):
        morphed = points + fraction * offsets
        z_squared = (EYE_RADIUS_MM + EYELID_CLEARANCE_MM - 0.01) ** 2 - np.square(morphed[:, :2]).sum(axis=1)
        z_shifts = np.maximum(z_shifts, (z_squared > 0) * (np.sqrt(z_squared.clip(min=0)) - morphed[:, 2]) / fraction)
    return offsets + np.outer(np.minimum(z_shifts, np.linalg.norm(offsets, axis=1)), [0, 0, 1])
