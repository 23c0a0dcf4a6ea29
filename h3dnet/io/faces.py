"""faces.npz: the landmarks detected in the views of a prepared scene."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from h3dnet.geometry.arrays import Array
from h3dnet.runs.files import open_npz

FACES_FILE = "faces.npz"
POINT_COUNT = 468


class Face(NamedTuple):
    points: Array
    """468 x 3: pixel x and y, and depth in pixels relative to the head centre."""
    score: float
    """The detector's confidence, from 0 to 1."""
    presence: float
    """The landmark network's log odds: above 10 for a clear face, about 0 for a profile or an upside-down face."""

    @property
    def size(self) -> float:
        """The RMS radius of the points in pixels, which is invariant to head rotation."""
        return float(np.sqrt(self.points.var(axis=0).sum()))

    @property
    def centre(self) -> Array:
        return self.points[:, :2].mean(axis=0)

    def shift_origin(self, corner: Array) -> "Face":
        """Return the face in the coordinates of a crop whose top-left pixel (x, y) is `corner`."""
        return self._replace(points=self.points - [*corner, 0])


def write_faces(directory: Path, faces: Mapping[int, Face]) -> None:
    views, points = np.array([*faces], int), [face.points for face in faces.values()]
    scores = [(face.score, face.presence) for face in faces.values()]
    np.savez(directory / FACES_FILE, allow_pickle=False, views=views, points=points, scores=scores)


def read_faces(directory: Path) -> dict[int, Face] | None:
    """Return the faces by view number, or None if face detection has not run on the scene."""
    if not (path := directory / FACES_FILE).exists():
        return None
    with open_npz(path, "a scene's landmarks") as archive:
        points = np.asarray_chkfinite(archive["points"], float).reshape(-1, POINT_COUNT, 3)
        faces = map(Face, points, *archive["scores"].astype(float).reshape(-1, 2).T.tolist())
        return dict(zip(archive["views"].tolist(), faces, strict=True))
