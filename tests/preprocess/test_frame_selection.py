import numpy as np
import pytest

from h3dnet.io.faces import POINT_COUNT, Face
from h3dnet.preprocess.frame_selection import FrameQuality, assign_tracks, select_best_per_pose_bin

POINTS = np.random.default_rng(0).normal(0, 20, (POINT_COUNT, 3))


@pytest.mark.parametrize(
    ("positions", "brightness", "expected"),
    [
        ([0, 10, 20, 30], [0, 1, 2, 3], [1, 1, 1, 1]),
        ([0, 10], [0, 1], [1, 1]),
        ([0, 10, 300, 310], [0, 1, 2, 3], [1, 1, 2, 2]),  # Another face.
        ([0, 0, 0, 0], [0, 1, 30, 31], [1, 1, 2, 2]),  # A cut.
        ([0, None, None, 0], [0, 1, 2, 3], [1, 1, 1, 2]),  # A turn to the profile and back.
    ],
)
def test_track_ends_at_cut_or_face_jump(positions, brightness, expected):
    faces = [None if x is None else Face(POINTS + np.array([x, 0, 0]), 1, 20) for x in positions]
    assert assign_tracks(faces, [np.full((4, 4, 3), float(value)) for value in brightness]) == expected


def test_more_frames_are_selected_if_each_is_blurred():
    def select_frames(sharpness):
        return select_best_per_pose_bin(
            [FrameQuality(yaw, 0, sharpness, 100, 1, np.zeros(4)) for yaw in range(-48, 49)]
        )

    assert (len(select_frames(0.3)), len(select_frames(0.05))) == (9, 13)
