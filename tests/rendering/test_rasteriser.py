import numpy as np
import pytest
import scipy.ndimage
import torch

from h3dnet.rendering.rasteriser import rasterise_points, rasterise_silhouette


@pytest.mark.parametrize("radius", [0, 2])
def test_depth_buffer_matches_brute_force(radius):
    pixels, depths = 24 * torch.rand(2, 60, 2) - 6, torch.rand(2, 60)
    centres = torch.cartesian_prod(torch.arange(9), torch.arange(13)).flip(1)
    covers = ((pixels.round()[:, None] - centres[:, None]).abs() <= radius).all(dim=-1)
    expected = torch.where(covers, depths[:, None], torch.inf).amin(dim=-1).view(2, 9, 13)
    assert rasterise_points(pixels, depths, 13, 9, radius).equal(expected)


def test_silhouette_matches_morphological_closing():
    occupied = np.random.default_rng(0).random((30, 40)) < 0.15
    pixels = torch.from_numpy(np.argwhere(occupied)).flip(1).float() - 5
    expected = scipy.ndimage.binary_closing(occupied, np.ones((3, 3)))[5:-5, 5:-5]
    assert np.array_equal(rasterise_silhouette(pixels, 30, 20, 1).numpy(), expected)
