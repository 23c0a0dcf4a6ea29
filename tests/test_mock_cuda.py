"""Tests of every method and of export on a mock CUDA device."""

import shutil
from copy import deepcopy
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import trimesh

import h3dnet
from h3dnet.geometry.surface import Surface
from h3dnet.geometry.transforms import transform_points
from h3dnet.methods.fitted import FittingMethod
from h3dnet.prior.mesh_shape import MeshShape
from h3dnet.runs.resources import get_resource_path
from tests.mock_cuda import CUDA, is_on_cuda, mock_cuda
from tests.shapes import DEMO_DIRECTORY, load_coarse_method

METHOD_NAMES = sorted(path.stem for path in (get_resource_path("conf") / "method").glob("*.yaml"))
FAST_VARIANTS = ("h3dnet_warm", "no_matching", "no_prior", "prior_only", "rough")
CELL_MM = 8


@pytest.fixture
def cuda_device():
    with mock_cuda() as kernels:
        yield kernels


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda ones: ones + torch.ones(3), "mixes"),
        (lambda ones: torch.ones(3)[ones.long()], "mixes"),
        (lambda ones: ones[1:].numpy(), "cpu"),
        (lambda ones: np.asarray(2 * ones), "cpu"),
        (lambda ones: ones.index_add(0, ones.long(), ones), "nondeterministic"),
    ],
)
def test_mock_rejects_invalid_cuda_operations(cuda_device, operation, message):
    ones = torch.ones(3, device=CUDA)
    assert ones.device == (ones * torch.tensor(2.0))[torch.tensor([0])].device == CUDA
    assert ones.cpu().numpy().sum() == 3
    with pytest.raises((RuntimeError, TypeError), match=message):
        operation(ones)


def load_minimal_method(name):
    """Load method `name` at a low resolution. The variants of `fast` omit the camera_init stages that it runs."""
    method = h3dnet.load_method(name, "small")
    method.pixel_mm = 1.0
    if name == "h3dnet_warm":
        method.start, method.distillation.steps, method.distillation.pool_size = load_minimal_method("rough"), 10, 5000
        method.start.stages = dict([*method.start.stages.items()][:1])
    elif hasattr(method, "camera_init"):
        method.stages = load_coarse_method(name).stages
        stages = method.camera_init.items() if name == "fast" else []
        method.camera_init = {key: replace(stage, steps=min(stage.steps, 2), spacing_mm=6) for key, stage in stages}
    return method


def reconstruct_on_cpu(scene, method, **options):
    """Return the head, and its shape before the first step or deformation."""
    network, run_schedule = options["prior"].network, FittingMethod.run_schedule
    shapes = (
        [MeshShape(Surface(network.vertices.numpy(), network.faces.numpy()))] if method.name == "pixel2mesh" else []
    )

    def record_shape(self, fitter, *arguments):
        shapes.append(deepcopy(fitter.shape))
        return run_schedule(self, fitter, *arguments)

    # The empty capabilities disable bfloat16, which the mock device lacks.
    with patch.object(FittingMethod, "run_schedule", record_shape), patch("torch.cpu.get_capabilities", dict):
        return h3dnet.reconstruct(scene, method, device="cpu", **options), shapes[-1]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name in FAST_VARIANTS)) for name in METHOD_NAMES]
)
def test_method_on_cuda_matches_cpu_and_moves_shape(demo_scene, name):
    method = load_minimal_method(name)
    prior = method.open_prior(None)
    options = {"prior": prior, "steps": {"pixel2mesh": None, "fast": 3}.get(name, 2), "cell_mm": CELL_MM}
    expected, initial = reconstruct_on_cpu(demo_scene, method, **options)
    points = expected.mesh.vertices[::10]
    head_points = torch.tensor(transform_points(np.linalg.inv(expected.field.mesh_from_head), points)).float()
    displacement_mm = (expected.field.shape.sdf(head_points) - initial.sdf(head_points)).abs().mean().item()
    with mock_cuda() as cuda_device:
        actual = h3dnet.reconstruct(demo_scene, method, device="cuda", **options)
        sdf_error_mm = np.abs(actual.sdf(points) - expected.sdf(points)).mean()
    mesh_error_mm = Surface(actual.mesh.vertices, actual.mesh.faces).compute_distances(points).mean()
    assert displacement_mm > 0.01
    assert max(sdf_error_mm, mesh_error_mm) < 0.02 * displacement_mm
    assert cuda_device.count > 500
    assert cuda_device.synchronize.called
    assert not any(map(is_on_cuda, prior.network.parameters()))
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("name", ["fast", "h3dnet"])
def test_single_view_and_resumed_fit_run_on_cuda(cuda_device, monkeypatch, tmp_path, name):
    monkeypatch.setattr("h3dnet.methods.fitted.CHECKPOINT_SECONDS", 0)
    scene, method = h3dnet.load_scene(DEMO_DIRECTORY, "V1"), load_minimal_method(name)
    options = {"steps": 2, "checkpoint": tmp_path / "checkpoint", "cell_mm": CELL_MM, "device": "cuda"}
    uninterrupted, resumed = (h3dnet.reconstruct(scene, method, **options).mesh for _ in range(2))
    assert resumed.is_watertight
    assert Surface(resumed.vertices, resumed.faces).compute_distances(uninterrupted.vertices).mean() < 1e-3


def test_pipeline_for_unmasked_images_runs_on_cuda(cuda_device, cli, tmp_path):
    images = shutil.copytree(DEMO_DIRECTORY / "image", tmp_path / "in", ignore=shutil.ignore_patterns("*2.jpg"))
    method, options = h3dnet.load_method(), [f"scene={images}", f"out={tmp_path}/run", "cell_mm=6", "texture_size=256"]
    stages = [f"method.{group}.{name}" for group in ("camera_init", "stages") for name in getattr(method, group)]
    cli("reconstruct", *options, *(f"{stage}.{setting}" for stage in stages for setting in ("steps=1", "spacing_mm=5")))
    assert cuda_device.count > 500
    assert trimesh.load_mesh(tmp_path / "run/head.glb").volume > 0
    assert h3dnet.load_run(tmp_path / "run").views == [0, 1]


def test_cuda_out_of_memory_raises_input_error(cuda_device, demo_scene, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")

    monkeypatch.setattr("h3dnet.methods.fitted.PosedViews.from_observations", raise_out_of_memory)
    with pytest.raises(h3dnet.InputError, match="out of memory on device=cuda:0: set device=cpu"):
        h3dnet.reconstruct(demo_scene)
