"""Compares a loss's Gauss-Newton Jacobian with central differences of its residuals."""

import pytest
import torch

from h3dnet.fitting import bundle
from h3dnet.fitting.losses import ear_outline, hairline, inner_contours, shading
from h3dnet.fitting.readings import linearise_field


def assert_jacobian_matches(loss, fit, apply_step, step, tolerance=0.02, is_view_step=False, retrace=True):
    """Require a median of 1 for the measured over the predicted changes under `step`, where the latter are large."""
    samples = fit.sample_surface(fit.sample_surface())
    values, reading = loss(samples)
    residuals, fields = [], []
    for factor in (1, -2):
        apply_step(factor * step)
        residuals.append(loss(fit.sample_surface(samples) if retrace else samples).values.detach())
        if reading.points is not None:
            fields.append(linearise_field(fit.shape, reading.points, linearised=False).values.detach())
    apply_step(step)
    if fields and not is_view_step:
        change = fields[0] - fields[1]
    else:
        jacobian = reading.view_jacobian if is_view_step else reading.latent_jacobian
        jacobian = jacobian(torch.arange(values.shape[1])) if callable(jacobian) else jacobian
        change = 2 * (jacobian @ step[: jacobian.shape[2]]).T
    rows = torch.stack([torch.autograd.grad(row.sum(), reading.values, retain_graph=True)[0] for row in values])
    predicted = (rows[:, : len(change)] * change).sum(dim=1)
    is_large = predicted.abs() > 0.3 * predicted.abs().quantile(0.999)
    ratios = ((residuals[0] - residuals[1]) / predicted)[is_large]
    assert (median := float(ratios.median())) == pytest.approx(1, abs=tolerance), median


def freeze_first_result(monkeypatch, owner, name):
    """Make a function return its first result from now on, as correspondences are constant within a step."""
    function, results = getattr(owner, name), []

    def get_first_result(*arguments):
        results.append(results[0] if results else function(*arguments))
        return results[0]

    monkeypatch.setattr(owner, name, get_first_result)


def disable_robust_weights(monkeypatch):
    """The weights are constants of a step, so they must not contribute to finite differences."""
    for module in (bundle, ear_outline, hairline, inner_contours, shading):
        monkeypatch.setattr(module, "cauchy", lambda errors, _: torch.ones_like(errors))
