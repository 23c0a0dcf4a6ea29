"""Analytic shapes and head meshes shared by the tests."""

from dataclasses import replace

import numpy as np
import torch
import trimesh

import h3dnet
from h3dnet.datasets.ground_truth import SCORED_REGIONS, GroundTruth, write_ground_truth
from h3dnet.fields.marching_cubes import extract_mesh
from h3dnet.geometry.head_frame import BOUNDS, clip_below_shoulders
from h3dnet.geometry.landmarks import CORE_LANDMARKS
from h3dnet.runs.resources import PACKAGE

DEMO_DIRECTORY, STORED_DIRECTORY = PACKAGE / "demo", PACKAGE.parent / "tests/stored"
FAST_FIT_OPTIONS = ("steps=3", "cell_mm=5", "export=false")  # Command-line options for a fast, low-resolution fit.


def load_coarse_method(name="fast"):
    """Load method `name` with a 5 mm ray spacing and two steps per stage."""
    method = h3dnet.load_method(name)
    method.stages = {
        key: replace(stage, spacing_mm=5, steps=2, reuse_rays=False) for key, stage in method.stages.items()
    }
    return method


def make_sphere_sdf(radius, centre=(0, 0, 0)):
    return lambda points: (points - points.new_tensor(centre)).norm(dim=-1) - radius


def make_torus_sdf(major_radius, minor_radius):
    return lambda points: torch.hypot(points[..., :2].norm(dim=-1) - major_radius, points[..., 2]) - minor_radius


def sample_latent(prior, seed):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=prior.network.size.code)).float()


def extract_head_mesh(prior, latent, cell_mm=3.0):
    return extract_mesh(clip_below_shoulders(prior.network.make_sdf(latent)), BOUNDS, cell_mm)


def write_sphere_ground_truth(directory, radius):
    """Write a sphere as ground truth, with all vertices in every region and face-sized landmarks in mm."""
    mesh = trimesh.creation.icosphere(4, radius)
    landmarks = {name: np.subtract(point, (0, 0, 80)) for name, point in CORE_LANDMARKS.items()}
    landmark_indices = GroundTruth.from_landmarks(mesh, landmarks).landmarks
    regions = dict.fromkeys(SCORED_REGIONS, np.arange(len(mesh.vertices)))
    write_ground_truth(GroundTruth(mesh, landmark_indices, regions), directory)
