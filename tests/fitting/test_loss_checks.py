from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import h3dnet
from h3dnet.fitting.losses import Residuals, SurfaceLoss
from h3dnet.fitting.readings import locate_canonical_points
from tests.analytic import CENTRE, RADIUS, RADIUS_OFFSET, SingleStageFit, SphereModel, make_views
from tests.shapes import load_coarse_method


@pytest.fixture
def fit():
    return SingleStageFit.from_shape(SphereModel(), spacing_mm=8)


def couple_two_points(samples):
    values = samples.advances.clone()
    values[5] = samples.advances[5] - 0.2 * samples.advances[900]
    return Residuals(values[None], samples.reading)


def mix_two_linearisations(samples):
    mirrored = samples.read(samples.points * torch.tensor([-1, 1, 1]))
    return Residuals((samples.advances + mirrored.probe.distances)[None], samples.reading)


@pytest.mark.parametrize(
    "loss",
    [
        couple_two_points,
        mix_two_linearisations,
        lambda samples: Residuals((samples.advances - samples.advances.mean())[None], samples.reading),
        lambda samples: Residuals((samples.advances - samples.advances.roll(1))[None], samples.reading),
        lambda samples: Residuals(samples.advances.flip(0)[None], samples.reading),
        lambda samples: Residuals(samples.advances.sum().view(1, 1), samples.reading),
        lambda samples: Residuals(samples.advances, samples.reading),
        lambda samples: Residuals(samples.advances.detach()[None], samples.reading),
        lambda samples: Residuals(samples.advances[None], samples.read(samples.points)),
        lambda samples: samples.read(samples.hits.points),
    ],
)
def test_one_point_rule_violation_raises_input_error(fit, loss):
    with pytest.raises(h3dnet.InputError, match="one-point rule"):
        fit.run_steps(loss)
    assert not fit.shape.latents.any()


def test_valid_loss_produces_exact_step(fit):
    def compute_loss(samples):
        return Residuals((samples.advances - 2 - samples.advances.mean().detach())[None], samples.reading)

    fit.run_steps(compute_loss)
    assert fit.shape.latents[RADIUS_OFFSET] == pytest.approx(2, abs=0.02)


@dataclass
class MutatingLoss(SurfaceLoss):
    def __call__(self, samples):
        samples.areas.mul_(2)


def test_loss_that_mutates_samples_raises_input_error(demo_scene):
    method = load_coarse_method()
    method.losses["mutating"] = MutatingLoss()
    with pytest.raises(h3dnet.InputError, match=r"mutating.* samples"):
        h3dnet.reconstruct(demo_scene, method)


def test_mesh_is_independent_of_loss_order(demo_scene):
    method = load_coarse_method()
    methods = method, replace(method, losses=dict(reversed(method.losses.items())))
    first, second = (h3dnet.reconstruct(demo_scene, variant, steps=5, cell_mm=8).mesh for variant in methods)
    assert np.array_equal(first.vertices, second.vertices)


class ViewDependentSphere(SphereModel):
    """Latent i (i < 3) translates the sphere in view i only."""

    def to_canonical(self, points, views=None):
        if views is None:
            return points
        shift = (self.latents[..., :3] * torch.eye(3)[views]).sum(dim=-1, keepdim=True)
        return points - shift * torch.tensor([1, 0, 0])

    def distances(self, points, views=None):
        return (self.to_canonical(points, views) - CENTRE).norm(dim=1) - RADIUS


@pytest.mark.parametrize("name", ["landmarks", "outline"])
def test_loss_recovers_view_dependent_latents(name):
    fit = SingleStageFit.from_shape(ViewDependentSphere(), spacing_mm=8)
    fit.shape.latents[:3] = torch.tensor([3, -2, 1.0])
    points, _ = locate_canonical_points(fit.shape, CENTRE.expand(3, 3), torch.arange(3))
    assert points[:, 0].tolist() == pytest.approx([3, -2, 1], 0.01)
    fit.run_steps(h3dnet.load_method().losses[name], 3)
    assert fit.shape.latents.abs().max() < 0.3


def test_single_view_has_separate_brightness_cache():
    views = make_views()
    expected = views.batch.pyramid.get_brightness(2.0).cells[1:2]
    assert views.select_view(1).batch.pyramid.get_brightness(2.0).cells.equal(expected)
    views.select_view(2).batch.pyramid.get_brightness(3.0)
    assert len(views.batch.pyramid.get_brightness(3.0).cells) == 3
