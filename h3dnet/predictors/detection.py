"""Face detection at any scale and roll angle."""

from collections.abc import Iterator, Sequence
from itertools import product
from operator import itemgetter

import numpy as np
from PIL import Image
from scipy.special import expit

from h3dnet.geometry.arrays import ImageArray
from h3dnet.io.faces import Face
from h3dnet.predictors.landmarks import FACE_MARGIN, compute_face_roi, find_landmarks
from h3dnet.predictors.litert import run_model
from h3dnet.predictors.model_files import DETECTOR
from h3dnet.predictors.roi import INPUT_SIZE, RotatedRoi, normalise_image

ANCHOR_STRIDE = 4
MIN_SCORE, CONFIRMED_SCORE = 0.25, 0.5  # Minimum scores of a candidate and of a confirmed face.
CONFIDENT_PRESENCE = 10.0
MAX_DETECTIONS = 100
OPTIMAL_ZOOM = 2.5  # The ratio of ROI size to face ROI size at which the detector scores highest.
SEARCH_SIZE = 1536  # Larger images are downsampled to about this size for detection.


def find_face(
    image: ImageArray, mask: ImageArray, quarter_turns: Sequence[int] = (0,), zoom: float = 1.0
) -> Face | None:
    """Return the highest-scoring face in `mask`, searching at each of `quarter_turns` in an ROI scaled by `zoom`."""
    rows, columns = np.flatnonzero(mask.max(axis=1) > 127), np.flatnonzero(mask.max(axis=0) > 127)
    if not len(rows):
        return None
    normalised = normalise_image(image, mask)
    centre = np.array([columns[0] + columns[-1], rows[0] + rows[-1]]) / 2
    side = 1.3 * max(int(np.ptp(rows)), int(np.ptp(columns)), 1)
    rois = (RotatedRoi(centre, zoom * side, turns * np.pi / 2) for turns in quarter_turns)
    detections = [detection for roi in rois for detection in _run_detector(normalised, roi)[:1]]
    return find_landmarks(normalised, *max(detections, key=itemgetter(1))) if detections else None


def find_faces(image: ImageArray, mask: ImageArray | None = None, exhaustive: bool = True) -> list[Face]:
    """Return all faces, largest first. Faces of a few percent of the image size require `exhaustive`."""
    normalised, faces = normalise_image(image, mask), list[Face]()
    downscale = max(normalised.size) // SEARCH_SIZE + 1
    downsampled = normalised.reduce(downscale)
    for stage, rois in enumerate(_generate_search_stages(*downsampled.size, exhaustive)):
        detections = [detection for roi in rois for detection in _run_detector(downsampled, roi)]
        visited: list[RotatedRoi] = []
        for (centre, side, roll), _ in sorted(detections, key=itemgetter(1), reverse=True):
            roi = RotatedRoi(downscale * centre, downscale * side, roll)
            if not any(_has_overlap(roi, other) and np.cos(roll - other.roll) > 0.7 for other in visited):
                visited.append(roi)
                faces += filter(None, [_confirm_face(normalised, roi, exhaustive)])
        if any(stage or face.presence > CONFIDENT_PRESENCE for face in faces):
            break
    # Non-maximum suppression: an inverted face is also detected as an upright face with a low presence.
    distinct: list[Face] = []
    for face in sorted(faces, key=lambda face: -face.presence):
        if not any(_has_overlap(compute_face_roi(face.points), compute_face_roi(other.points)) for other in distinct):
            distinct.append(face)
    return sorted(distinct, key=lambda face: -face.size)


def _generate_search_stages(width: int, height: int, exhaustive: bool) -> Iterator[list[RotatedRoi]]:
    """Yield the ROIs of each search stage, most probable first: full image, then rotated, then smaller tiles."""
    size, max_side, rolls = np.array([width, height]), max(width, height), np.arange(8) * np.pi / 4
    for angles in (rolls[:1], rolls[1:] if exhaustive else rolls[2::2]):
        yield [RotatedRoi(size / 2, zoom * max_side, roll) for zoom in (1, OPTIMAL_ZOOM) for roll in angles]
    for side in (max_side / 2.5, max_side / 6)[: 1 + exhaustive]:
        axes = [np.linspace(side / 2, length - side / 2, int(max(length / side - 1, 0) / 0.7) + 2) for length in size]
        for angles in (rolls[:1], rolls[2::2])[: 1 + exhaustive]:
            yield [RotatedRoi(np.array(centre), side, roll) for centre in product(*axes) for roll in angles]


def _confirm_face(image: Image.Image, roi: RotatedRoi, exhaustive: bool) -> Face | None:
    """Redetect upright at OPTIMAL_ZOOM, so that the result is independent of the search ROI that located the face."""
    for _ in range(3 if exhaustive else 1):
        detections = _run_detector(image, RotatedRoi(roi.centre, OPTIMAL_ZOOM * roi.side, roi.roll))
        if not (matches := [detection for detection in detections if _has_overlap(detection[0], roi)]):
            return None
        roi, score = matches[0]
    return find_landmarks(image, roi, score, exhaustive) if score > CONFIRMED_SCORE else None


def _run_detector(image: Image.Image, roi: RotatedRoi) -> list[tuple[RotatedRoi, float]]:
    """Return non-overlapping face ROIs and their scores, by descending score."""
    boxes, logits = run_model(DETECTOR, 2 * roi.crop_image(image) - 1)
    scores, detections = expit(logits.ravel()), list[tuple[RotatedRoi, float]]()
    for index in np.argsort(-scores)[: min(np.sum(scores >= MIN_SCORE), MAX_DETECTIONS)]:
        row, column = divmod(index, INPUT_SIZE // ANCHOR_STRIDE)
        box = boxes[0, index].reshape(-1, 2)
        centre, right_eye, left_eye = roi.to_image(box[[0, 2, 3]] + ANCHOR_STRIDE * (np.r_[column, row] + 0.5))
        x, y = left_eye - right_eye
        face_roi = RotatedRoi(centre, FACE_MARGIN * max(box[1].max(), 1) * roi.side / INPUT_SIZE, np.arctan2(y, x))
        if not any(_has_overlap(face_roi, other) for other, _ in detections):
            detections.append((face_roi, float(scores[index])))
    return detections


def _has_overlap(roi: RotatedRoi, other: RotatedRoi) -> bool:
    return bool(np.linalg.norm(roi.centre - other.centre) <= 0.4 * other.side)
