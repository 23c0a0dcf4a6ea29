"""Prediction of 468 face landmarks, and the sharpness and expression metrics derived from them."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, map_coordinates

from h3dnet.geometry.arrays import Array, ImageArray
from h3dnet.geometry.transforms import make_rotation_2d
from h3dnet.io.faces import POINT_COUNT, Face
from h3dnet.predictors.litert import run_model
from h3dnet.predictors.model_files import LANDMARKER
from h3dnet.predictors.roi import RotatedRoi, normalise_image

FACE_MARGIN = 1.5
JITTERS = [(0.932, 0.0644), (0.932, -0.0644), (1.072, 0.056), (1.072, -0.056)]
"""The (scale, roll) perturbations of the ROI for test-time augmentation."""
OUTER_EYE_CORNERS = [33, 263]
# Landmark pairs for the mouth opening, the mouth width, and the opening of each eye.
EXPRESSION_PAIRS = np.array([(13, 14), (61, 291), (159, 145), (386, 374)])
MEAN_FACE_SIZE_MM = 55.0  # `Face.size` of the mean head.


def find_landmarks(image: Image.Image, roi: RotatedRoi, score: float, exhaustive: bool = True) -> Face | None:
    """Return the face that approximately fills `roi`, or None if the model reports no face."""

    def predict_points(roi: RotatedRoi) -> tuple[Array, float]:
        roi_points, presence = run_model(LANDMARKER, roi.crop_image(image))
        return roi.to_image(roi_points.reshape(POINT_COUNT, 3)), presence.item()

    for _ in range(3):  # The landmarks give a more accurate ROI than the detector.
        points, presence = predict_points(roi)
        roi = compute_face_roi(points)
    if presence < 0:
        return None
    if not exhaustive:
        return Face(points - [0.5, 0.5, 0], score, presence)
    rois = (RotatedRoi(roi.centre, scale * roi.side, roi.roll + roll) for scale, roll in JITTERS)
    jittered, presences = zip(*map(predict_points, rois), strict=True)
    # The model's pixel centres are at half-integer coordinates.
    return Face(np.mean([points, *jittered], axis=0) - [0.5, 0.5, 0], score, float(np.mean(presences)))


def track_face(image: ImageArray, mask: ImageArray, expected: Face) -> Face | None:
    """Refine the landmarks of `expected` without running the detector."""
    return find_landmarks(normalise_image(image, mask), compute_face_roi(expected.points), expected.score)


def compute_face_roi(points: Array) -> RotatedRoi:
    """Return the ROI around the landmarks `points`, aligned with the eye axis."""
    right_eye, left_eye = points[OUTER_EYE_CORNERS]
    roll = np.arctan2(left_eye[1] - right_eye[1], left_eye[0] - right_eye[0])
    aligned = points[:, :2] @ make_rotation_2d(roll)
    centre = (aligned.min(axis=0) + aligned.max(axis=0)) / 2
    return RotatedRoi(make_rotation_2d(roll) @ centre, FACE_MARGIN * max(*np.ptp(aligned, axis=0), 1), roll)


def measure_sharpness(image: ImageArray, face: Face) -> float:
    """Return the ratio of fine-scale to coarse-scale contrast on `face`, at a fixed face resolution."""
    face_roi = compute_face_roi(face.points)
    roi = RotatedRoi(face_roi.centre, 0.7 * face_roi.side, face_roi.roll)
    grey, (x, y) = roi.crop_image(Image.fromarray(image)).mean(axis=2), roi.from_image(face.points).T
    # Sample only at the landmarks, because the background may be sharper than the face.
    blurred = [map_coordinates(gaussian_filter(grey, sigma), [y, x], order=1) for sigma in (0.7, 1.4, 4, 8)]
    return float(np.median(np.abs(blurred[0] - blurred[1])) / (np.median(np.abs(blurred[2] - blurred[3])) + 1e-4))


def measure_expression(face: Face) -> Array:
    """Return the mouth opening, the mouth width and the opening of each eye, in approximate mm."""
    offsets = face.points[EXPRESSION_PAIRS[:, 0]] - face.points[EXPRESSION_PAIRS[:, 1]]
    return np.linalg.norm(offsets, axis=1) * MEAN_FACE_SIZE_MM / face.size
