"""Tests of hair, part labels, ears, eyelids and inner contours on renders of a head with known layers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import h3dnet
from h3dnet.datasets.dataset import read_ground_truth
from h3dnet.fields.sdf import evaluate_sdf
from h3dnet.fitting.losses.ear_outline import LEFT_RIM, EarOutline
from h3dnet.fitting.losses.inner_contours import InnerContours
from h3dnet.fitting.losses.lids import LEFT_LIDS
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.geometry.head_frame import CLOTHES, HAIR, SKIN, compute_neck_height
from h3dnet.geometry.surface import Surface
from h3dnet.io.scene import Scene
from h3dnet.methods.method import FitOptions
from h3dnet.postprocess.meshing import mesh_head
from h3dnet.predictors.eyes import Eye
from h3dnet.preprocess.head_pose import HeadPose, LandmarkObservation
from h3dnet.preprocess.observations import Observations, build_observations
from h3dnet.rendering.images import build_orbit_cameras
from h3dnet.synthetic.colouring import DARK_SKIN, LIGHT_SKIN, sample_skin_noise
from h3dnet.synthetic.hair import STYLES
from h3dnet.synthetic.renderer import MeshRenderer, build_vertex_albedo
from tests.analytic import SingleStageFit
from tests.fitting.jacobians import assert_jacobian_matches, disable_robust_weights, freeze_first_result
from tests.shapes import DEMO_DIRECTORY, extract_head_mesh, load_coarse_method

METHOD, IMAGE_SIZE = load_coarse_method(), 320
BLACK, BLUE = np.array([0.012, 0.012, 0.014]), np.array([0.1, 0.2, 0.6])


class SyntheticSubject:
    """The mean face with the mean hair of `style`."""

    def __init__(self, prior, style, skin):
        style_codes = prior.hairstyles.codes[prior.hairstyles.styles == list(STYLES).index(style)]
        self.code, self.network, rng = torch.zeros(prior.network.size.code), prior.network, np.random.default_rng(0)
        self.code[prior.network.size.cover_code] = style_codes.mean(dim=0)
        self.mesh = extract_head_mesh(prior, self.code)
        colours = np.stack([skin, BLACK, BLUE])[self.label_parts(self.mesh.vertices)] * sample_skin_noise(
            self.mesh.vertices, rng
        )
        renderer = MeshRenderer(Surface(self.mesh.vertices, self.mesh.faces), build_vertex_albedo(colours))
        cameras, anchors = (
            build_orbit_cameras([0.0, 45.0, -45.0], IMAGE_SIZE, 440),
            np.array([*prior.landmarks.values()]),
        )
        images, masks = zip(*(renderer.render_view(cameras, view, IMAGE_SIZE, rng) for view in range(3)), strict=True)
        anchors = anchors.repeat(2, axis=0)
        observed = []
        for view, origin in enumerate(cameras.centres.numpy()):
            directions = (anchors - origin) / np.linalg.norm(anchors - origin, axis=1)[:, None]
            observed.append(LandmarkObservation(view, origin, directions, anchors, np.ones(len(anchors))))
        self.observations = Observations.from_head_pose(
            Scene(images, masks, cameras, range(3)), HeadPose(np.eye(4), observed, True)
        )

    def label_parts(self, points):
        _, skin, cover = self.network(torch.tensor(points).float(), self.code)
        labels = np.where((compute_neck_height(points) < -125) & (skin.numpy() < 15), CLOTHES, SKIN)
        return np.where((cover < skin - 1).numpy() & (labels == SKIN) & (points[:, 1] > -40), HAIR, labels)

    def make_fitter(self, prior):
        return METHOD.create_fitter(PosedViews.from_observations(self.observations, torch.device("cpu"), 0.6), prior, 0)


@pytest.fixture(scope="module")
def short_haired(prior):
    return SyntheticSubject(prior, "short", LIGHT_SKIN)


@pytest.fixture(scope="module")
def puff_fit(prior):
    subject = SyntheticSubject(prior, "puff", DARK_SKIN)
    return subject, mesh_head(METHOD.reconstruct(subject.observations, FitOptions(prior, steps=5)), 4)


def test_occluded_hair_is_completed_from_hairstyle_prior(puff_fit):
    subject, head = puff_fit
    assert subject.mesh.bounds[0, 2] < -140
    rear_points = subject.mesh.vertices[(subject.mesh.vertices[:, 2] < -125) & (subject.mesh.vertices[:, 1] > -40)]
    assert head.surface.compute_distances(rear_points).mean() < 0.6 * head.skin.compute_distances(rear_points).mean()


def test_part_labels_separate_dark_skin_from_black_hair_and_fill_occlusions(puff_fit):
    subject, head = puff_fit
    points, predicted = head.surface.vertices, head.appearance.part_probabilities.argmax(dim=0).numpy()
    expected, visible = subject.label_parts(points), head.appearance.visibility.amax(dim=0).numpy() > 0.3
    for part in (SKIN, HAIR, CLOTHES):
        assert (predicted == part)[visible & (expected == part)].mean() > 0.8
    back = (points[:, 2] < -90) & (points[:, 1] > 0)
    assert (predicted[back] == HAIR).mean() > 0.98
    assert head.texture_baker.bake_vertex_colours()[back].quantile(0.98) < 0.2


def test_skin_mesh_follows_scalp_and_coincides_with_face(puff_fit, prior):
    subject, head = puff_fit
    bare, points = head.skin, head.surface.vertices
    crown = bare.vertices[bare.vertices[:, 1] > 60]
    assert subject.network(torch.tensor(crown).float(), subject.code).skin.abs().mean() < 4
    assert np.median(bare.compute_distances(points[points[:, 2] > 105])) < 0.7


def test_bald_subject_is_initialised_without_hair(prior):
    subject = SyntheticSubject(prior, "bald", LIGHT_SKIN)
    scalp = torch.tensor(subject.mesh.vertices[subject.mesh.vertices[:, 1] > -20]).float()
    fitter = subject.make_fitter(prior)
    assert evaluate_sdf(fitter.shape.distances, scalp).min() > -4


def make_stage_fit(subject, prior, **stage):
    state = subject.make_fitter(prior).state
    return SingleStageFit(state, replace(METHOD.stages["fine"], free=["latents"], **stage), latent_weight=0.5)


def compute_warp_step(shape, points, shift):
    """Return the smallest change of the latents that moves the canonical `points` by `shift`."""
    jacobian = shape.linearise_warp(points, None)[1].flatten(0, 1)
    ridge = jacobian @ jacobian.T + 0.1 * torch.eye(len(jacobian))
    return -jacobian.T @ torch.linalg.solve(ridge, torch.tensor(shift).expand_as(points).flatten())


def check_recovery(fit, name, step, compute_error):
    """Check the Jacobian of loss `name` along `step`, and return the errors before and after refitting from `step`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        disable_robust_weights(monkeypatch)
        freeze_first_result(monkeypatch, InnerContours, "_find_contours")
        freeze_first_result(monkeypatch, EarOutline, "_find_edges")
        # The losses on canonical points approximate the warp's spatial Jacobian by the identity.
        assert_jacobian_matches(METHOD.losses[name], fit, fit.shape.apply_update, 0.005 * step, 0.04, retrace=False)
    fit.shape.apply_update(step)
    initial_error = compute_error()
    fit.run_steps(METHOD.losses[name], 3, METHOD.get_weight(name))
    return initial_error, compute_error()


def test_ear_outline_loss_recovers_perturbed_ear_rim(short_haired, prior):
    fit, rim = make_stage_fit(short_haired, prior), torch.tensor(LEFT_RIM[:4]).float()
    step = compute_warp_step(fit.shape, rim, [0, 7.0, 0])
    before, after = check_recovery(fit, "ear_outline", step, lambda: (fit.shape.from_canonical(rim) - rim)[0, 1].abs())
    assert after < 0.5 * before


def test_contour_loss_recovers_flattened_nose(short_haired, prior):
    fit, ridge = make_stage_fit(short_haired, prior, spacing_mm=2), torch.tensor([[0, 4, 131.0], [0, 14, 125]])
    expected, step = (
        short_haired.network.make_sdf(short_haired.code)(ridge),
        compute_warp_step(fit.shape, ridge, [0, 0, -2.5]),
    )
    before, after = check_recovery(fit, "contours", step, lambda: (fit.shape.sdf(ridge) - expected).abs().mean())
    assert after < 0.6 * before


def test_hairline_loss_recovers_lowered_hairline(short_haired, prior):
    fit, brow = make_stage_fit(short_haired, prior), torch.tensor([[0, 68, 106.0]])
    height, jacobian = fit.shape.linearise_cover(brow)
    step = jacobian[0] * (4 - height) / jacobian.square().sum()
    before, after = check_recovery(fit, "hairline", step, lambda: fit.shape.linearise_cover(brow)[0])
    assert before > 3 > 0 > after


def test_lid_loss_recovers_lowered_eyelids(short_haired, prior, monkeypatch):
    fit, lids = make_stage_fit(short_haired, prior), torch.tensor(LEFT_LIDS).float()
    upper, lower = short_haired.observations.scene.cameras.project_points(lids.double())[0][0].view(2, 2, 2).numpy()
    eye = Eye(upper.repeat([4, 5], axis=0), lower.repeat([4, 5], axis=0), upper[0], 1.0)
    monkeypatch.setitem(vars(short_haired.observations), "eyes", {0: [eye._replace(confidence=0.0), eye]})
    step = compute_warp_step(fit.shape, lids[:2], [0, -3.0, 0])
    before, after = check_recovery(fit, "lids", step, lambda: (fit.shape.from_canonical(lids) - lids)[:, 1].abs().max())
    assert after < 0.2 * before


def test_detected_eyelids_match_demo_ground_truth(demo_scene, prior):
    observations, expected = (
        build_observations(demo_scene, prior.anchors),
        read_ground_truth(DEMO_DIRECTORY).landmark_points,
    )
    directions = observations.head_pose.compute_view_directions(demo_scene.cameras.centres.numpy())
    view = min(observations.eyes, key=lambda index: abs(directions[index, 0]))
    for side, eye in zip(("right", "left"), observations.eyes[view], strict=True):
        inner = demo_scene.cameras.project_points(torch.tensor(expected[f"{side}_eye"][None]))[0][view, 0].numpy()
        width = np.linalg.norm(eye.upper_lid[0] - eye.upper_lid[-1])
        assert np.linalg.norm(eye.upper_lid[-1] - inner) < 0.2 * width
        assert np.linalg.norm(eye.iris - inner) == pytest.approx(0.55 * width, rel=0.3)
        assert eye.openness > 0.5


def test_prior_without_expressions_or_hairstyles_reconstructs(demo_scene, prior):
    network = type(prior.network)(replace(prior.network.size, expression=0, cover=0))
    network.load_state_dict(prior.network.state_dict())
    head = h3dnet.reconstruct(demo_scene, prior=replace(prior, network=network, hairstyles=None), steps=3, cell_mm=5)
    assert head.mesh.is_watertight
    assert not len(head.field.shape.expression)
