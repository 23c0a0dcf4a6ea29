"""Tests of each kernel against a library or reference implementation."""

import numpy as np
import pytest
import scipy.ndimage
import torch
from torch.nn.functional import avg_pool2d
from torch.testing import assert_close

from h3dnet.fields.spline import Spline
from h3dnet.fields.volume import sample_trilinear
from h3dnet.fitting.filters import PyramidLevel, blur_images, downsample_images, sample_patches, sample_stack
from h3dnet.fitting.optim.grid_system import Grid, GridSystem
from h3dnet.geometry.box import Box
from h3dnet.geometry.regions import compute_mask_sdf
from h3dnet.geometry.stretch import LatticeStretch

BOX, TOLERANCE = Box((-9, -9, -9), (9, 9, 9)), {"atol": 1e-4, "rtol": 1e-4}


def sample_scipy(values, positions):
    return torch.from_numpy(scipy.ndimage.map_coordinates(values, positions.T, order=1, mode="nearest"))


def test_trilinear_sampling_matches_scipy():
    fields, origin, points = torch.randn(2, 4, 5, 6), torch.tensor([-3.0, -4, -5]), 6 * torch.randn(99, 3)
    assert_close(
        sample_trilinear(fields, origin, 2, points)[1], sample_scipy(fields[1], (points - origin) / 2), **TOLERANCE
    )


@pytest.mark.parametrize("side", [1, 3])
def test_image_sampling_matches_scipy_including_out_of_bounds(side):
    stack, views = torch.randn(3, 2, 9, 12)[:, 1], torch.tensor([2, 0, -1])[:, None].expand(3, 20)
    pixels, jacobians, layout = side * 12 * torch.rand(3, 20, 2), torch.randn(3, 20, 2, 3), torch.randn(5, 3)
    positions = pixels[:, :, None] + (jacobians @ layout.T).mT
    actual = sample_patches(PyramidLevel(stack, side), views, pixels, jacobians, layout)
    assert_close(
        actual[0].flatten(),
        sample_scipy(stack[2], (positions[0].reshape(-1, 2).flip(1) + 0.5) / side - 0.5),
        **TOLERANCE,
    )
    assert_close(sample_stack(PyramidLevel(stack, side), views[:2], positions[:2]), actual[:2], **TOLERANCE)
    assert not actual[2].any()


@pytest.mark.parametrize("sigma", [0.6, 2.5, 30])
def test_blur_matches_border_normalised_scipy_filter(sigma):
    stack = torch.rand(1, 2, 70, 133)
    images = stack[0, 1], stack[0, 1] ** 0
    sums, weights = (scipy.ndimage.gaussian_filter(image, sigma, mode="constant") for image in images)
    assert_close(blur_images(stack, torch.tensor([sigma]))[0, 1], torch.from_numpy(sums / weights), atol=2e-3, rtol=0)


def test_downsampling_matches_average_pooling():
    stack = torch.rand(2, 4, 10, 14)[:, :3]
    assert_close(downsample_images(stack, 3), avg_pool2d(stack, 3, ceil_mode=True))


def test_grid_system_matches_splines_and_dense_transpose():
    splines, points, amplitudes = [Spline(BOX, 9), Spline(BOX, 4)], 5 * torch.randn(6, 3), torch.rand(2, 6)
    levels = [
        Grid(spline.requires_grad_(False), points, scale) for spline, scale in zip(splines, amplitudes, strict=True)
    ]
    grids = GridSystem(levels, cotangents := torch.randn(6, 4))
    step = torch.randn_like(grids.get_coefficients())
    grids.apply_update(step)
    jets = (spline.sample_jets(spline.coefficients[None], points) for spline in splines)
    expected = sum(
        scale[:, None] * torch.cat([v.T, g[0]], dim=1) for scale, (v, g) in zip(amplitudes, jets, strict=True)
    )
    assert_close(grids.compute_jets(step), expected, **TOLERANCE)
    matrix = torch.stack([grids.compute_jets(unit).flatten() for unit in torch.eye(len(step))])
    assert_close(grids.apply_transpose(cotangents), matrix @ cotangents.flatten(), **TOLERANCE)
    assert_close(grids.apply_transpose(cotangents, squared=True), matrix.square() @ cotangents.flatten(), **TOLERANCE)


def test_stretched_lattice_is_uniform_in_core_and_doubles_at_doubling_mm():
    stretch, points = LatticeStretch(BOX, doubling_mm=20), 50 * torch.randn(99, 3)
    assert_close(stretch.to_space(stretch.to_lattice(points)), points, **TOLERANCE)
    assert stretch.to_lattice(points / 100).equal(points / 100)
    position = stretch.to_lattice(torch.tensor([29.0, 0, 0]))
    cell_size = stretch.to_space(position + 0.5) - stretch.to_space(position - 0.5)
    assert cell_size.tolist() == pytest.approx([2, 1, 1], abs=1e-3)
    assert stretch.compute_cell_scale(position) == pytest.approx(2)


def test_signed_distances_match_analytic_circle():
    radii = np.hypot(*np.indices((80, 90)) - 40.3)
    assert np.abs(compute_mask_sdf(radii < 25) - (radii - 25)).max() < 0.9


@pytest.mark.parametrize("points", [torch.zeros(4, 2, 3), torch.zeros(4, 2), torch.zeros(4, 3).half()])
def test_kernel_rejects_wrong_shape_or_dtype(points):
    with pytest.raises((ValueError, RuntimeError)):
        Spline(BOX, 3)(points)
