"""Metric scale from an extra image that shows a reference card on the forehead."""

from collections.abc import Callable

import numpy as np
import scipy.ndimage
import torch
from PIL import Image
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from h3dnet.errors import InputError
from h3dnet.fitting.camera_model import DOFS, CameraModel
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.cameras import Cameras
from h3dnet.geometry.head_frame import compute_face_radii
from h3dnet.geometry.transforms import fit_similarity
from h3dnet.postprocess.meshing import MeshedHead
from h3dnet.preprocess.card_outline import CARD_SIZE_MM, SIDE_NORMALS
from h3dnet.preprocess.observations import ESTIMATED_POSE_SIGMA
from h3dnet.preprocess.reference_card import FOREHEAD_POINT, CardDetection

BLURS_MM, MAX_POINTS, EFFECTIVE_SAMPLES, MIN_TEXTURE_NCC = (3.0, 1.5, 0.8), 5000, 500, 0.3
SAME_LENS_TOLERANCE, SAME_LENS_SIGMA = 0.2, 0.02
CARD_THICKNESS_MM, TILT_SIGMA_RAD, EDGE_SIGMA_MM = 0.76, 0.25, 0.5
"""`EDGE_SIGMA_MM` exceeds the per-point error because errors along an edge are correlated."""
MEAN_TILT_RAD = (-0.17, 0.0)
"""The forehead slopes backwards."""


def estimate_scale_from_card(detection: CardDetection, head: MeshedHead) -> float:
    """Return the mm per head-frame unit at which the card touches the head and has its observed image size."""
    camera = _register_camera(detection, head)
    rotation, translation = _estimate_card_pose(detection, camera)
    camera_centre, points = camera.centres[0].numpy(), head.surface.vertices
    local, scale = (points[points[:, 2] > 0] - camera_centre) @ rotation, 1.0
    for _ in range(4):
        offsets = scale * local - translation @ rotation
        if not (covered := (np.abs(offsets[:, :2]) < CARD_SIZE_MM / 2).all(axis=1)).any():
            raise InputError(f"The card in {detection.name} does not overlap the head.")
        scale = (translation @ rotation[:, 2] - CARD_THICKNESS_MM) / local[covered, 2].max()
    return float(scale)


def _register_camera(detection: CardDetection, head: MeshedHead) -> Cameras:
    """Fit the card image's camera by aligning the face texture below the card with the most frontal view."""
    views, points = head.fitted.views, head.appearance.points
    view, card_bottom = views.batch.frontal_view, FOREHEAD_POINT[1] + detection.corners[:, 1].min()
    is_visible = head.appearance.visibility[view] > 0.3
    points = points[is_visible & (compute_face_radii(points) < 0.9) & (points[:, 1] < card_bottom - 5)]
    posed = views.select_view(view).apply_motion(points[:: len(points) // MAX_POINTS + 1]).view(-1, 3).cpu().double()
    front_camera, front_image = views.get_uncropped_cameras()[[view]], views.observations.scene.images[view]
    model = _build_camera_model(detection, views)
    sigmas = model.compute_precision().diagonal().rsqrt()

    def build_camera(offsets: Array) -> Cameras:
        return model.build_cameras(sigmas * torch.from_numpy(offsets)[None].clamp(min=-0.85 / sigmas))

    def compute_residuals(offsets: Array, sampler: Callable[[Cameras], Array], target: Array) -> Array:
        return np.r_[(sampler(build_camera(offsets)) - target) * (EFFECTIVE_SAMPLES / len(target)) ** 0.5, offsets]

    offsets = np.zeros(DOFS)
    for blur_mm in BLURS_MM:
        sampler = _build_texture_sampler(detection.image, detection.camera, posed, blur_mm)
        target = _build_texture_sampler(front_image, front_camera, posed, blur_mm)(front_camera)
        offsets = least_squares(compute_residuals, offsets, args=(sampler, target), x_scale="jac", max_nfev=30).x
    if not np.corrcoef(sampler(camera := build_camera(offsets)), target)[0, 1] > MIN_TEXTURE_NCC:
        advice = "use a frontal view with the same lighting"
        raise InputError(f"The face in {detection.name} does not match the other images: {advice}.")
    return camera


def _build_camera_model(detection: CardDetection, views: PosedViews) -> CameraModel:
    """Use the frontal view's refined focal length if the initial focal lengths are within `SAME_LENS_TOLERANCE`."""
    view, camera = views.batch.frontal_view, detection.camera
    model = CameraModel(camera, ESTIMATED_POSE_SIGMA, [0], [detection.focal_sigma])
    if abs(float(camera.focals / views.observations.scene.cameras.focals[view]) - 1) > SAME_LENS_TOLERANCE:
        return model
    offsets = torch.zeros_like(model.offsets)
    offsets[:, -1] = camera.focals / views.get_uncropped_cameras().focals[view] - 1
    return CameraModel(model.build_cameras(offsets), ESTIMATED_POSE_SIGMA, [0], [SAME_LENS_SIGMA])


def _build_texture_sampler(
    image: ImageArray, initial_camera: Cameras, points: torch.Tensor, blur_mm: float
) -> Callable[[Cameras], Array]:
    """Return a function that samples band-passed log brightness at `points`, for a camera near `initial_camera`."""
    sigma = blur_mm * float(initial_camera.focals / initial_camera.project_points(points)[1].mean())
    stride = max(int(sigma / 1.5), 1)
    brightness = np.log(np.array(Image.fromarray(image).convert("L").reduce(stride), np.float32) + 10)
    fine, coarse = (scipy.ndimage.gaussian_filter(brightness, factor * sigma / stride) for factor in (1, 2.5))
    band = np.tanh((fine - coarse) / 0.03)

    def sample_texture(camera: Cameras) -> Array:
        pixels = camera.scale_intrinsics(1 / stride).project_points(points)[0][0].numpy()
        return scipy.ndimage.map_coordinates(band, pixels.T[::-1], float, order=1)

    return sample_texture


def _estimate_card_pose(detection: CardDetection, camera: Cameras) -> tuple[Array, Array]:
    """Return the card's rotation matrix and its centre's offset from `camera` in mm, in head-frame axes."""
    model_corners = np.pad(CARD_SIZE_MM / 2 * [[1, 1], [-1, 1], [-1, -1], [1, -1]], [(0, 0), (0, 1)])
    initial = fit_similarity(model_corners, np.pad(detection.corners, [(0, 0), (0, 1)]))
    rays = camera.generate_rays(0, torch.from_numpy(np.concatenate(detection.sides))).directions.numpy()
    normals = SIDE_NORMALS.repeat([len(edge) for edge in detection.sides], axis=0)

    def compute_residuals(pose: Array) -> Array:
        axes = Rotation.from_rotvec(pose[:3]).as_matrix()
        hits = (rays * (pose[3:] @ axes[:, 2] / (rays @ axes[:, 2]))[:, None] - pose[3:]) @ axes[:, :2]
        distances = (hits * normals).sum(axis=1) - np.abs(normals) @ CARD_SIZE_MM / 2
        return np.r_[distances / EDGE_SIGMA_MM, (pose[:2] - MEAN_TILT_RAD) / TILT_SIGMA_RAD]

    scale, roll = np.linalg.norm(initial[:3, 0]), np.arctan2(initial[1, 0], initial[0, 0])
    translation = (FOREHEAD_POINT + initial[:3, 3] - camera.centres[0].numpy()) / scale
    # Opposite tilts project almost identically, so start from both signs of each tilt angle.
    starts = (np.r_[tilt, roll, translation] for tilt in ([-0.25, 0.15], [-0.25, -0.15], [0.25, 0.15], [0.25, -0.15]))
    pose = min((least_squares(compute_residuals, start, x_scale="jac") for start in starts), key=lambda fit: fit.cost).x
    return Rotation.from_rotvec(pose[:3]).as_matrix(), pose[3:]
