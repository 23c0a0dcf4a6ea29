"""Perspective-n-point (PnP) camera estimation from landmarks or dense correspondences, for uncalibrated images."""

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from h3dnet.geometry.arrays import Array
from h3dnet.geometry.cameras import Cameras, compute_yaws
from h3dnet.geometry.transforms import fit_similarity, get_scale
from h3dnet.io.faces import Face
from h3dnet.prior.prior import Anchors

DEFAULT_DISTANCE_MM, DEFAULT_FOCAL_RATIO = 650.0, 1.3
"""The default focal length is the geometric mean of the one for this distance and this multiple of the longer side."""
EXIF_SIGMA, ESTIMATED_FOCAL_SIGMA = 0.1, 1.5
MAX_FOCAL_RATIO = 5.0
"""An EXIF focal length that differs from the estimate by a larger ratio is ignored, as a fit cannot correct it."""


class IntrinsicsEstimator:
    """Estimates intrinsics, assuming that images with equal size and EXIF focal length use the same lens."""

    def __init__(self, anchors: Anchors) -> None:
        self.anchors, self._lenses = anchors, dict[object, tuple[float, float]]()

    def get_intrinsics(
        self, hypotheses: tuple[float, ...], shape: tuple[int, ...], face: Face | None = None
    ) -> tuple[Array, int, float]:
        """Return the intrinsics, lens index and relative focal sigma. `hypotheses` are EXIF focal lengths in pixels."""
        if (key := (hypotheses, *sorted(shape))) not in self._lenses:
            estimate = self._estimate_focal(shape, face)
            focal = min(hypotheses, key=lambda hypothesis: abs(np.log(hypothesis / estimate)), default=estimate)
            is_plausible = 1 / MAX_FOCAL_RATIO < focal / estimate < MAX_FOCAL_RATIO
            sigma = EXIF_SIGMA if is_plausible and len(hypotheses) == 1 else ESTIMATED_FOCAL_SIGMA
            self._lenses[key] = focal if is_plausible else estimate, sigma
        focal, sigma = self._lenses[key]
        intrinsics = np.array([[focal, 0, (shape[1] - 1) / 2], [0, focal, (shape[0] - 1) / 2], [0, 0, 1]])
        return intrinsics, list(self._lenses).index(key), sigma

    def _estimate_focal(self, shape: tuple[int, ...], face: Face | None) -> float:
        if not face:
            return DEFAULT_FOCAL_RATIO * max(shape)
        pixels_per_mm = get_scale(fit_similarity(self.anchors.interpolate_yaw(0)[0], face.points))
        return float(np.sqrt(pixels_per_mm * DEFAULT_DISTANCE_MM * DEFAULT_FOCAL_RATIO * max(shape)))


def fit_unprojected_landmarks(face: Face, directions: Array, focal: float, anchors: Anchors) -> Array:
    """Return the similarity from the frontal anchors to the landmarks, unprojected along `directions` to depth ~1."""
    return fit_similarity(anchors.interpolate_yaw(0)[0], directions * (1 + face.points[:, 2:] / focal))


def solve_pnp(face: Face, intrinsics: Array, anchors: Anchors) -> Cameras:
    """Return the camera in the head frame."""
    normalised = _normalise_pixels(face.points[:, :2], intrinsics)
    initial = fit_unprojected_landmarks(face, np.c_[normalised, np.ones(len(normalised))], intrinsics[0, 0], anchors)
    scale = get_scale(initial)
    rotation = initial[:3, :3] / scale
    camera = Cameras.from_single_view(intrinsics, rotation, -rotation.T @ initial[:3, 3] / scale)
    for _ in range(3):  # The anchors depend on the yaw.
        points, sigmas = anchors.interpolate_yaw(compute_camera_yaw(camera))
        camera = refine_camera(camera, points, face.points[:, :2], sigmas)
    return camera


def estimate_weak_perspective(points: Array, pixels: Array, sigmas: Array, intrinsics: Array) -> Cameras:
    """Return the camera nearest to the affine map from `points` to `pixels`, by weighted least squares."""
    normalised, weights = _normalise_pixels(pixels, intrinsics), 1 / sigmas[:, None]
    centroid = np.average(points, axis=0, weights=sigmas**-2)
    affine = np.linalg.lstsq(weights * np.c_[points - centroid, np.ones(len(points))], weights * normalised)[0].T
    left, scales, right = np.linalg.svd(affine[:, :3], full_matrices=False)
    rotation = np.vstack([left @ right, np.cross(*(left @ right))])
    return Cameras.from_single_view(
        intrinsics, rotation, centroid - rotation.T @ np.r_[affine[:, 3], 1] / scales.mean()
    )


def refine_camera(camera: Cameras, points: Array, pixels: Array, sigmas: Array) -> Cameras:
    """Minimise the robust distances, in `sigmas` of mm, from `points` to the rays through `pixels`."""
    intrinsics, rotation = camera.intrinsics[0].numpy(), camera.rotations[0].numpy()
    normalised = _normalise_pixels(pixels, intrinsics)

    def compute_residuals(pose: Array) -> Array:
        camera_points = Rotation.from_rotvec(pose[:3]).apply(points) + 100 * pose[3:]
        return ((camera_points[:, :2] - normalised * camera_points[:, 2:]) / sigmas[:, None]).ravel()

    initial = np.r_[Rotation.from_matrix(rotation).as_rotvec(), -rotation @ camera.centres[0].numpy() / 100]
    pose = least_squares(compute_residuals, initial, loss="soft_l1", ftol=1e-4).x
    rotation = Rotation.from_rotvec(pose[:3]).as_matrix()
    return Cameras.from_single_view(intrinsics, rotation, -100 * rotation.T @ pose[3:])


def _normalise_pixels(pixels: Array, intrinsics: Array) -> Array:
    return np.linalg.solve(intrinsics[:2, :2], (pixels - intrinsics[:2, 2]).T).T


def compute_camera_yaw(camera: Cameras) -> float:
    return float(compute_yaws(camera.centres.numpy())[0])
