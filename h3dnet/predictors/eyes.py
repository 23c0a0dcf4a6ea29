"""Eyelid and iris landmarks from a crop of each eye. The face landmark model never predicts fully closed eyes."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from h3dnet.geometry.arrays import Array, smoothstep
from h3dnet.io.faces import Face
from h3dnet.predictors.litert import run_model
from h3dnet.predictors.model_files import EYE_LANDMARKER
from h3dnet.predictors.roi import INPUT_SIZE, RotatedRoi

EYE_CORNERS = [[33, 133], [362, 263]]
"""Landmark indices of the corners of the subject's right and left eye, each in image left-to-right order."""
EYE_SIZE, ROI_SCALES = 64, (2.1, 2.3, 2.5)
CONTRAST_RANGE = (0.1, 0.25)
LOWER_LID, UPPER_LID = list(range(9)), [0, *range(9, 16), 8]


class Eye(NamedTuple):
    """Eye landmarks in pixels. Eyelids are ordered from the outer corner to the inner corner."""

    upper_lid: Array
    lower_lid: Array
    iris: Array  # The iris centre.
    confidence: float  # In [0, 1]. It is 0 for an untextured eye, as on a plaster bust, where predictions are poor.

    @property
    def openness(self) -> float:
        width = np.linalg.norm(self.upper_lid[0] - self.upper_lid[-1])
        height = np.linalg.norm(self.upper_lid[4] - self.lower_lid[4])
        return self.confidence * float(smoothstep(np.array(height / width), 0.1, 0.2))


def find_eyes(image: Image.Image, face: Face) -> list[Eye]:
    """Return the subject's right eye and left eye, in that order."""
    eyes = []
    for (start, end), flip in zip(face.points[EYE_CORNERS], (1, -1), strict=True):
        axis, predictions = end - start, []
        for scale in ROI_SCALES:
            roi = RotatedRoi((start + end)[:2] / 2 + 0.5, scale * np.linalg.norm(axis), np.arctan2(axis[1], axis[0]))
            pixels = roi.crop_image(image).reshape(EYE_SIZE, INPUT_SIZE // EYE_SIZE, EYE_SIZE, -1, 3).mean(axis=(1, 3))
            # The model is trained on one eye, so the other eye is mirrored.
            points = np.hstack(run_model(EYE_LANDMARKER, pixels[:, ::flip])).reshape(-1, 3)[:, :2] / EYE_SIZE
            predictions.append(roi.to_image(INPUT_SIZE * (0.5 + (points - 0.5) * [flip, 1])) - 0.5)
        points, contrast = np.mean(predictions, axis=0), np.log(pixels[24:40, 18:46].mean(axis=2) + 0.05).std()
        confidence = float(smoothstep(np.asarray(contrast), *CONTRAST_RANGE))
        eyes.append(Eye(points[UPPER_LID], points[LOWER_LID], points[-5], confidence))
    return eyes
