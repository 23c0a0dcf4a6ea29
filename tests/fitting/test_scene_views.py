"""Tests of `samples.views`, against the scene's own cameras and arrays."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.ndimage
import torch
from torch.testing import assert_close

import h3dnet
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.fitting.scene_views import SceneViews
from h3dnet.geometry.cameras import make_pixel_grid
from tests.analytic import CENTRE, make_observations

PADDING = 300


def make_padded_views(pixel_mm):
    """Pad the images so that the fit crops them, and add a half-resolution cue that holds each pixel's coordinates."""
    observations = make_observations((0.0, 30.0), True)
    scene, widths = observations.scene, [(PADDING, 0), (2 * PADDING, 0)]
    images, masks = (
        [np.pad(array, [*widths, (0, 0)][: array.ndim]) for array in arrays] for arrays in (scene.images, scene.masks)
    )
    height, width = masks[0].shape
    coordinates = (2 * make_pixel_grid(height // 2, width // 2) + 0.5).float().view(height // 2, width // 2, 2).numpy()
    cues = {"xy": [coordinates, np.full((1, 1, 2), np.nan, "f")]}
    scene = replace(
        scene, images=images, masks=masks, cameras=scene.cameras.crop_intrinsics((-2 * PADDING, -PADDING)), cues=cues
    )
    return scene, SceneViews(
        PosedViews.from_observations(replace(observations, scene=scene), torch.device("cpu"), pixel_mm)
    )


@pytest.mark.parametrize("pixel_mm", [0.6, 1.5], ids=["cropped", "downsampled"])
def test_projection_and_cues_use_scene_pixels(pixel_mm):
    (scene, views), points = make_padded_views(pixel_mm), CENTRE + 50 * (2 * torch.rand(99, 3) - 1)
    pixels, depths = (tensor.float() for tensor in scene.cameras.project_points(points.double()))
    assert_close(views.project(points), (pixels, depths), atol=0.01, rtol=0)
    assert_close(views.sample("xy", points)[0], pixels[0], atol=0.01, rtol=0)
    assert views.sample("xy", points)[1].isnan().all()


def test_image_samples_match_scipy_and_are_nan_outside_image():
    (scene, views), points = make_padded_views(0.6), CENTRE + 50 * (2 * torch.rand(99, 3) - 1)
    pixels = scene.cameras.project_points(points.double())[0][1].flip(1).T
    expected = scipy.ndimage.map_coordinates(scene.images[1][..., 0] / 255, pixels, order=1)
    assert_close(views.sample("image", points)[1, :, 0], torch.tensor(expected).float(), atol=1e-3, rtol=0)
    assert views.sample("mask", points).min() > 0.99
    assert views.sample("mask", torch.tensor([[0, -300.0, 0]])).isnan().all()


def test_unknown_cue_raises_input_error():
    with pytest.raises(h3dnet.InputError, match=r"'normal', but the scene's cues are \['xy'\]"):
        make_padded_views(0.6)[1].sample("normal", CENTRE[None])
