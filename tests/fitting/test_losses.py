"""Each loss on an analytic scene: its value, its minimum, and its Jacobians against finite differences."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize

import h3dnet
from h3dnet.fields.mlp import UNIT_MM
from h3dnet.fields.sdf import sample_sdf
from h3dnet.fitting.camera_model import DOFS
from h3dnet.fitting.losses import shading
from h3dnet.fitting.pixel_samples import PixelSamples
from h3dnet.geometry.cameras import Rays
from h3dnet.prior.shape_model import ShapeModel
from tests.analytic import (
    CENTRE,
    GRADIENT_SCALE,
    GRIDS,
    METHOD,
    RADIUS,
    RADIUS_OFFSET,
    RIPPLE,
    SHIFT,
    SingleStageFit,
    SphereModel,
    intersect_sphere,
)
from tests.fitting.jacobians import assert_jacobian_matches, disable_robust_weights, freeze_first_result

IDR = h3dnet.load_method("idr")
# On a sphere, positions explain as much of the shading as normals do, which would switch that loss off.
LOSSES = METHOD.losses | {"shading": replace(METHOD.losses["shading"], explained_fraction=(-2, -1))}
# For each loss: fit options, a latent that it constrains, an initial error, and a point and step for differencing.
CASES = {
    "landmarks": ({}, SHIFT, 3.0, (0, 0.1)),
    "correspondences": ({}, SHIFT, 3.0, (0, 0.1)),
    "tracks": ({}, RADIUS_OFFSET, 1.0, (0, 0.05)),
    "outline": ({}, RADIUS_OFFSET, -3.0, (0, 0.1)),
    "search": ({"search_mm": 10}, RADIUS_OFFSET, 5.0, (5, 1.25)),
    "matching": ({}, RADIUS_OFFSET, 0.6, (0, 0.1)),
    "depth": ({}, RIPPLE, 1.0, (0, 0.05)),
    "shading": ({"textured": False, "free": GRIDS}, RIPPLE, 0.6, (0, 0.005)),
    "normals": ({"free": GRIDS}, RIPPLE, 0.6, (0, 0.02)),
    "predicted_normals": ({"free": GRIDS}, RIPPLE, 0.6, (0, 0.02)),
    "eikonal": ({"free": GRIDS}, GRADIENT_SCALE, 0.1, (0, 0.01)),
    "ears": ({"free": GRIDS}, RADIUS_OFFSET, -2.0, (-3, 0.05)),
}
# These losses differentiate 8-bit images, whose noise adds to the Gauss-Newton Hessian but not to the gradient.
# The Jacobian of predicted_normals omits the averaging, which the differences include.
TOLERANCES = {"predicted_normals": 0.1, "matching": 0.08, "photometric_bundle": 0.2}


class ThinEars(ShapeModel):
    def __init__(self, network):
        super().__init__(network, self.Settings(), latents=1)

    def distances(self, points, views=None):
        return self.network.coarse(points) + self.network.fine(points) - self.latents[..., RADIUS_OFFSET]


def make_fit(name, latent_value, **stage):
    options, latent, *_ = CASES[name]
    shape = ThinEars(h3dnet.load_prior().network) if name == "ears" else SphereModel()
    fit = SingleStageFit.from_shape(shape, **options | stage)
    shape.latents[latent] = latent_value
    if name == "tracks":
        fit.match_tracks()
    return fit


def compute_cost(name, fit):
    return LOSSES[name](fit.sample_surface()).values.square().sum().item() / 2


def test_every_loss_has_jacobian_test():
    tested_on_head = {"hairline", "lids", "ear_outline", "contours"}  # In test_head_features.py.
    assert CASES.keys() | tested_on_head | {"reprojection", "photometric_bundle"} == LOSSES.keys()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "free" not in case[0]])
def test_loss_recovers_perturbed_sphere_latent(name):
    _, latent, error, _ = CASES[name]
    (fit := make_fit(name, error)).run_steps(LOSSES[name], 1 if name == "search" else 3)
    assert fit.shape.latents[latent].abs() < 0.3 * abs(error)


@pytest.mark.parametrize("name", ["eikonal", "ears"])
def test_regulariser_vanishes_at_ground_truth_and_decreases_after_step(name):
    initial_cost = compute_cost(name, fit := make_fit(name, CASES[name][2]))
    assert compute_cost(name, make_fit(name, 0)) < 1e-3 * initial_cost
    fit.run_steps(LOSSES[name], weight=100)
    assert compute_cost(name, fit) < 0.3 * initial_cost


@pytest.mark.parametrize("name", ["shading", "normals", "predicted_normals"])
def test_loss_removes_ripples_from_normals(name):
    def compute_normal_error():
        samples = fit.sample_surface()
        errors = (samples.normals - normalize(samples.points - CENTRE, dim=1)).norm(dim=1)
        return errors[(samples.seen > 0.5).sum(dim=0) > 1].mean()

    fit = make_fit(name, CASES[name][2])
    initial_error = compute_normal_error()
    fit.run_steps(LOSSES[name], 3)
    assert compute_normal_error() < 0.5 * initial_error


def test_shading_is_disabled_if_normals_explain_no_brightness():
    samples = make_fit("matching", 0.5).sample_surface()
    assert LOSSES["shading"](samples).values.any()
    assert not METHOD.losses["shading"](samples).values.any()


def test_eikonal_loss_integrates_over_sphere_area():
    expected = 4 * math.pi * RADIUS**2 * 0.1**2 / math.hypot(1, 0.1 / LOSSES["eikonal"].scale) / 2
    assert compute_cost("eikonal", make_fit("eikonal", 0.1)) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("name", CASES)
def test_shape_jacobian_matches_finite_differences(name, monkeypatch):
    _, latent, _, (value, delta) = CASES[name]
    fit = make_fit(name, value)
    disable_robust_weights(monkeypatch)
    freeze_first_result(monkeypatch, shading, "fit_lighting")
    step = delta * torch.eye(len(fit.shape.latents))[latent]
    assert_jacobian_matches(LOSSES[name], fit, fit.shape.apply_update, step, TOLERANCES.get(name, 0.02))


@pytest.mark.parametrize("name", ["landmarks", "correspondences", "tracks", "outline", "matching"])
def test_camera_jacobian_matches_finite_differences(name, monkeypatch):
    fit, step = make_fit(name, 0, free=["cameras"]), 5e-5 * torch.eye(3 * DOFS)[DOFS + 1]
    # Silhouettes outside the face constrain only the cameras of rear views.
    monkeypatch.setitem(vars(fit.state.views.batch), "is_rear", torch.ones(3, dtype=torch.bool))
    assert_jacobian_matches(LOSSES[name], fit, fit.move_views, step, TOLERANCES.get(name, 0.02), is_view_step=True)


@pytest.mark.parametrize("name", ["reprojection", "photometric_bundle"])
def test_camera_hessian_matches_finite_differences_of_gradient(name, monkeypatch):
    disable_robust_weights(monkeypatch)
    fit, gradients, delta = make_fit("tracks", 0, free=["cameras"]), [], 3e-5
    hessian = LOSSES[name](samples := fit.sample_surface()).hessian
    for factor in (1, -2):
        fit.move_views(factor * delta * torch.eye(3 * DOFS)[DOFS])
        gradients.append(LOSSES[name](fit.sample_surface(samples)).gradient[DOFS])
    ratio = (gradients[0] - gradients[1]) / (2 * delta * hessian[DOFS, DOFS])
    assert float(ratio) == pytest.approx(1, abs=TOLERANCES.get(name, 0.02))


def make_pixel_samples(radius, slope=1.0, in_mask=True):
    """Cast parallel rays at the sphere. Its colour equals its z coordinate, and all target pixels are zero."""
    offset = torch.tensor([0.0, 40, 80, 103, 110]).double()
    origins = CENTRE + torch.stack([offset, 0 * offset, 0 * offset + 500], dim=1)
    rays = Rays(origins, origins.new_tensor([0, 0, -1]).expand_as(origins))
    points, ray_distances = intersect_sphere(rays, radius.detach())
    field = sample_sdf(lambda xyz: slope * ((xyz - CENTRE).norm(dim=1) - radius), points, differentiable=True)
    masks, stage = (ray_distances < RADIUS) | in_mask, IDR.stages["epoch_0"]
    return PixelSamples(
        rays, 0 * origins, masks, ray_distances < radius, field, 5, None, stage, lambda xyz, _: xyz[:, 2:] / 100
    )


def test_idr_losses_match_formulas():
    radius, losses = torch.tensor(RADIUS).double(), IDR.losses
    depths = [CENTRE[2] + math.sqrt(RADIUS**2 - offset**2) for offset in (0, 40, 80)]
    assert losses["colour"](make_pixel_samples(radius)).item() == pytest.approx(3 * sum(depths) / 100 / 5)
    for in_mask, sign in ((True, 1), (False, -1)):
        entropy = sum(math.log1p(math.exp(sign * 50 * distance / UNIT_MM)) for distance in (3, 10))
        assert losses["mask"](make_pixel_samples(radius, in_mask=in_mask)).item() == pytest.approx(entropy / 50 / 5)
    assert losses["eikonal"](make_pixel_samples(radius, 1.3)).item() == pytest.approx(0.09)


@pytest.mark.parametrize("name", IDR.losses)
def test_idr_gradients_match_finite_differences(name):
    shape = torch.tensor([RADIUS, 1.2], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda shape: IDR.losses[name](make_pixel_samples(*shape)), shape)
