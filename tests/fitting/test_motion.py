from dataclasses import replace

import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from h3dnet.fitting.motion import POSE_DOFS
from h3dnet.geometry.head_frame import NECK_PIVOT
from h3dnet.prior.shape_model import build_shape
from h3dnet.synthetic.facekit import EXPRESSIONS
from tests.analytic import METHOD

SMILE = list(EXPRESSIONS).index("smile")
LIP_CORNER, CROWN, SHOULDER = [25.0, -35, 102], [0.0, 145, 0], [150.0, -170, -30]


@pytest.fixture(scope="module")
def shape(prior):
    return build_shape(METHOD.field, prior.network, torch.device("cpu")).requires_grad_(False)


@pytest.fixture(scope="module")
def zero_motion(shape):
    return METHOD.motion_prior.create_motion(
        shape, torch.tensor([True, True, False]), reference_view=0, is_static=False
    )


def set_view_parameter(motion, view, dof, value):
    coefficients = motion.coefficients.clone()
    coefficients[view, dof] = value
    return replace(motion, coefficients=coefficients)


def test_motion_jacobian_matches_finite_differences(zero_motion):
    motion = zero_motion.add_step(0.02 * torch.randn(int(zero_motion.free.sum())))
    points, step = torch.tensor([LIP_CORNER, SHOULDER, [40, -85, 10]]), 1e-3 * torch.randn(int(zero_motion.free.sum()))
    expected = motion.add_step(step).compute_shifts(points) - motion.compute_shifts(points)
    for view in range(3):
        view_step = (motion.add_step(step).coefficients - motion.coefficients)[view]
        assert_close(
            motion.compute_jacobians(torch.full((3,), view), points) @ view_step, expected[view], atol=0.01, rtol=0.05
        )
    assert expected.abs().max() > 0.1


def test_neck_rotation_moves_shoulders_rigidly_and_not_head(zero_motion):
    points = torch.tensor([SHOULDER, CROWN, LIP_CORNER])
    shifts = set_view_parameter(zero_motion, 1, 1, 0.7).compute_shifts(points)
    rotated = Rotation.from_rotvec([0, 0.7, 0]).apply(SHOULDER - NECK_PIVOT) + NECK_PIVOT
    assert (points + shifts)[1, 0].tolist() == pytest.approx(rotated.tolist(), abs=0.01)
    assert not shifts[1, 1:].any()
    assert not shifts[[0, 2]].any()


def test_view_expression_matches_prior_expression(zero_motion, shape, prior):
    smiling = build_shape(METHOD.field, prior.network, torch.device("cpu")).requires_grad_(False)
    smiling.expression[SMILE] = 2
    smiling.apply_update(torch.zeros_like(smiling.latents))
    before, after = (model.from_canonical(torch.tensor([LIP_CORNER])) for model in (shape, smiling))
    shift = set_view_parameter(zero_motion, 1, POSE_DOFS + SMILE, 2).compute_shifts(before)[1]
    assert min(shift[0, :2]) > 1  # Outward and up.
    assert_close(shift, after - before, atol=1.0, rtol=0)


def test_rest_expression_changes_only_beyond_neutral_margin(zero_motion):
    smile = torch.eye(len(EXPRESSIONS))[SMILE]
    motion, change = set_view_parameter(zero_motion, 1, POSE_DOFS + SMILE, -4).rebase_expression(4 * smile)
    assert_close(change, -4 * smile)
    assert motion.coefficients[:2, POSE_DOFS + SMILE].tolist() == [4, 0]
    assert not set_view_parameter(zero_motion, 1, POSE_DOFS + SMILE, -0.3).rebase_expression(smile)[1].any()
