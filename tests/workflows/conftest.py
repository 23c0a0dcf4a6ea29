from dataclasses import replace

import numpy as np
import pytest

from h3dnet.geometry.transforms import sample_similarity
from tests.workflows.fits import fit_coarse_head


@pytest.fixture(scope="session")
def world_transform():
    """From the demo scene's frame to a random frame in metres."""
    return sample_similarity(np.random.default_rng(0), max_translation=2, scale=0.001)


@pytest.fixture(scope="session")
def transformed_head(demo_scene, world_transform):
    """A coarse fit to the demo scene under `world_transform`, with a different exposure per view."""
    images = [(image * gain).astype(np.uint8) for image, gain in zip(demo_scene.images, (0.8, 1, 0.9), strict=True)]
    scene = replace(demo_scene, images=images, cameras=demo_scene.cameras.apply_transform(world_transform))
    return fit_coarse_head(scene)
