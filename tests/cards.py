"""Renders a reference card, with fingers over its edges, onto the forehead in an image of a known head."""

import numpy as np
import scipy.ndimage
from scipy.spatial.transform import Rotation

from h3dnet.geometry.cameras import make_pixel_grid
from h3dnet.geometry.landmarks import fit_head_frame
from h3dnet.geometry.transforms import get_scale

HALF_SIZE_MM, CORNER_RADIUS_MM, THICKNESS_MM = np.array([85.6, 53.98]) / 2, 3.18, 0.76


def render_card(image, camera, head, landmarks, colour, tilt_deg=(0, 0, 0), finger_count=2, has_stripe=False):
    """Return `image` with the card composited onto it. `head` and `camera` are in mm."""
    head_from_world = fit_head_frame(landmarks)
    head_axes = head_from_world[:3, :3].T / get_scale(head_from_world)
    axes = head_axes @ Rotation.from_euler("xyz", tilt_deg, degrees=True).as_matrix()
    local_vertices = (head.vertices - (centre := np.linalg.solve(head_from_world, [0, 88, 100, 1])[:3])) @ axes
    centre += axes[:, 2] * (
        local_vertices[(np.abs(local_vertices[:, :2]) < HALF_SIZE_MM).all(axis=1), 2].max() + THICKNESS_MM
    )
    oversampling = 1 + 1200 // len(image)
    shape = oversampling * np.array(image.shape[:2])
    rays = camera.scale_intrinsics(oversampling).generate_rays(0, make_pixel_grid(*shape).double())
    origins, directions = (rays.origins.numpy() - centre) @ axes, rays.directions.numpy() @ axes
    points = (origins - directions * origins[:, 2:] / directions[:, 2:])[:, :2]
    on_card = np.linalg.norm((np.abs(points) - HALF_SIZE_MM + CORNER_RADIUS_MM).clip(min=0), axis=1) < CORNER_RADIUS_MM
    layer = np.c_[np.outer(on_card * (1 + points[:, 0] / 600), colour), on_card]
    layer[on_card & has_stripe & (np.abs(points[:, 1] - 16) < 6), :3] = 25
    skin_colour = np.median(image[image.shape[0] // 2, image.shape[1] // 2 - 20 : image.shape[1] // 2 + 20], axis=0)
    for tip, root in np.array([[(-38, 8), (-120, -10)], [(12, 22), (40, 110)], [(39, -10), (120, -40)]])[:finger_count]:
        axial = ((points - tip) @ (root - tip) / np.square(root - tip).sum()).clip(0, 1)
        radial = np.linalg.norm(points - tip - np.outer(axial, root - tip), axis=1) / 8
        layer[radial < 1] = np.c_[np.outer(1.05 - 0.4 * radial**2, skin_colour), radial**0][radial < 1]
    layer = layer.reshape(image.shape[0], oversampling, image.shape[1], oversampling, 4).mean(axis=(1, 3))
    layer = scipy.ndimage.gaussian_filter(layer, 0.5, axes=(0, 1))
    noise = np.random.default_rng(0).normal(0, 2, image.shape) * layer[..., 3:]
    return (layer[..., :3] + (1 - layer[..., 3:]) * image + noise).clip(0, 255).astype(np.uint8)
