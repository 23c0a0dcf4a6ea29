import numpy as np
import pytest
from PIL import Image

from h3dnet.predictors.detection import find_faces
from h3dnet.preprocess.frame_selection import FrameQuality, select_best_per_pose_bin, select_faceless_frames


@pytest.fixture(scope="module")
def frontal_view(demo_scene):
    (face,) = find_faces(demo_scene.images[0])
    return Image.fromarray(demo_scene.images[0]), face


@pytest.mark.parametrize("degrees", [40, 90, 180, 235])
def test_landmarks_are_equivariant_to_image_roll(frontal_view, degrees):
    image, face = frontal_view
    (rotated_face,) = find_faces(np.asarray(image.rotate(degrees, Image.Resampling.BICUBIC)))
    unrotated_points = ((rotated_face.points[:, :2] - 255.5) @ [1, 1j]) * np.exp(1j * np.radians(degrees))
    assert np.abs(unrotated_points - (face.points[:, :2] - 255.5) @ [1, 1j]).mean() < 0.05 * face.size


def test_detector_finds_full_frame_face(frontal_view):
    image, face = frontal_view
    low, high = (face.centre + sign * 1.05 * face.size for sign in (-1, 1))
    (detected,) = find_faces(np.asarray(image.resize((800, 800), box=(*low, *high))))
    assert detected.centre == pytest.approx([400, 400], abs=25)


def test_detector_finds_small_face_in_image_corner(frontal_view):
    image, face = frontal_view
    canvas = Image.new("RGB", (3600, 2400), "grey")
    canvas.paste(image.reduce(2), (3200, 100))
    (detected,) = find_faces(np.asarray(canvas))
    assert detected.centre == pytest.approx(face.centre / 2 + [3200, 100], abs=3)


def make_quality(yaw, sharpness=0.2, mouth_mm=1.0, eye_mm=9.0):
    return FrameQuality(yaw, 0.0, sharpness, 200, 0.9, np.array([mouth_mm, 50, eye_mm, eye_mm]))


def test_frame_selection_ranks_neutral_expression_above_sharpness():
    qualities = [make_quality(yaw) for yaw in (-36, -24, -12, 0, 12, 24)]
    qualities += [
        make_quality(-24, 0.3, mouth_mm=12),
        make_quality(0, 0.3, eye_mm=2),
        make_quality(36, mouth_mm=14),
        make_quality(12, 0.25),
    ]
    assert select_best_per_pose_bin(qualities) == [0, 1, 2, 3, 5, 9]


def test_faceless_frame_interval_matches_yaw_rate():
    qualities = [make_quality(yaw) for yaw in np.linspace(-40, 40, 16)]
    indices = select_faceless_frames(np.random.default_rng(0).random(32), qualities)
    assert [index // 4 for index in indices] == list(range(8))
