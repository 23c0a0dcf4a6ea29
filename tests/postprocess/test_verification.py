import numpy as np
import pytest
import torch

from h3dnet.fields.marching_cubes import extract_mesh
from h3dnet.geometry.head_frame import BOUNDS, clip_below_shoulders
from h3dnet.geometry.surface import Surface
from h3dnet.postprocess.verification import find_identity_outliers, find_mesh_defect


@pytest.mark.parametrize(
    ("cutter_sdf", "lip_offset_mm", "expected"),
    [
        (lambda points: points[:, 0] * 0 - 500, 0, ""),
        (lambda points: 10 - (points[:, 1:] - points.new_tensor([110, 20])).norm(dim=1), 0, "handles"),
        (lambda points: points[:, 1] - 80, 0, "skull"),
        (lambda points: points[:, 0] * 0 - 500, 40, "proportions"),
    ],
)
def test_mesh_validation_names_the_defect(prior, cutter_sdf, lip_offset_mm, expected):
    mean_sdf = clip_below_shoulders(prior.network.make_sdf(torch.zeros(prior.network.size.code)))
    mesh = extract_mesh(
        lambda points: mean_sdf(points).maximum(cutter_sdf(points)),
        BOUNDS,
        5,
        max_handles=0 if expected == "handles" else 4,
    )
    landmarks = {**prior.landmarks, "left_lips": prior.landmarks["left_lips"] - [0, lip_offset_mm, 0]}
    drift = np.array([0, -40, -20])  # Of the entire head, which is no defect.
    landmarks = {name: point + drift for name, point in landmarks.items()}
    message = find_mesh_defect(Surface(mesh.vertices + drift, mesh.faces), landmarks)
    assert expected in message
    assert bool(expected) == bool(message)


@pytest.mark.parametrize(
    ("identities", "expected"), [("aaa", []), ("aab", [2]), ("ab", [0, 1]), ("aabb", [0, 1, 2, 3]), ("abaa", [1])]
)
def test_views_outside_strict_majority_are_identity_outliers(identities, expected):
    labels, comparable = np.array(list(identities)), ~np.eye(len(identities), dtype=bool)
    outliers = find_identity_outliers(comparable, comparable & (labels[:, None] == labels))
    assert np.flatnonzero(outliers).tolist() == expected
