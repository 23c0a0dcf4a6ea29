import json
import shutil

import numpy as np
import pytest
import torch

import h3dnet
from h3dnet.io.saved_head import FIELD_FILE
from h3dnet.runs.tensor_files import write_tensors
from tests.shapes import STORED_DIRECTORY

METRES_PER_MM = 0.001


@pytest.fixture(scope="module")
def saved_run(transformed_head, tmp_path_factory):
    """A head in metres in a random world frame, and the directory that it is saved in."""
    transformed_head.save(directory := tmp_path_factory.mktemp("saved"))
    return transformed_head, directory


def test_loaded_field_matches_fitted_field_in_mesh_frame(saved_run):
    head, run = saved_run[0], h3dnet.load_run(saved_run[1])
    vertices, normals = run.mesh.vertices, run.mesh.vertex_normals
    assert np.median(np.abs(run.sdf(vertices))) < 0.1 * METRES_PER_MM
    assert np.median(run.sdf(vertices + 2 * METRES_PER_MM * normals)) == pytest.approx(2 * METRES_PER_MM, rel=0.15)
    np.testing.assert_allclose(run.sdf(vertices), head.sdf(vertices), atol=1e-3 * METRES_PER_MM)
    np.testing.assert_array_equal(*(result.mesh.vertex_attributes["confidence"] for result in (head, run)))
    assert run.metadata == head.metadata


def test_loaded_sdf_is_twice_differentiable(saved_run):
    run = h3dnet.load_run(saved_run[1])
    points, step = torch.tensor(run.mesh.vertices[::97], requires_grad=True), torch.tensor([0.05 * METRES_PER_MM, 0, 0])

    def compute_gradients(queries):
        return torch.autograd.grad(run.sdf(queries).sum(), queries, create_graph=True)[0]

    differences = [
        (function(points + step) - function(points - step)) / (2 * step[0]) for function in (run.sdf, compute_gradients)
    ]
    (second_derivatives,) = torch.autograd.grad(compute_gradients(points)[:, 0].sum(), points)
    assert (compute_gradients(points)[:, 0] - differences[0]).abs().median() < 0.01
    assert (second_derivatives - differences[1]).norm(dim=1).median() < 0.05 * second_derivatives.norm(dim=1).median()


def test_loaded_run_preserves_warp_and_refined_cameras(saved_run, prior, demo_scene, world_transform):
    run = h3dnet.load_run(saved_run[1])
    canonical, fitted = (
        np.array([landmarks[name] for name in prior.landmarks]) for landmarks in (prior.landmarks, run.landmarks)
    )
    assert np.linalg.norm(run.field.to_canonical(fitted) - canonical, axis=1).mean() < 1.5
    np.testing.assert_allclose(run.field.to_canonical(run.field.from_canonical(canonical)), canonical, atol=0.05)
    initial_pixels = demo_scene.cameras.apply_transform(world_transform).project_points(torch.tensor(fitted))[0]
    assert 0 < (run.cameras.project_points(torch.tensor(fitted))[0] - initial_pixels).abs().max() < 1


@pytest.mark.parametrize("options", [["method=pixel2mesh"], ["method=idr", "size=small", "steps=2", "cell_mm=6"]])
def test_baseline_methods_store_field(cli, scene_copy, tmp_path, options):
    (scene_copy / "full_head.obj").unlink()  # Skips the evaluation.
    cli("reconstruct", f"scene={scene_copy}", f"out={tmp_path}/run", *options)
    run = h3dnet.load_run(tmp_path / "run")
    assert np.median(np.abs(run.sdf(run.mesh.vertices))) < 0.1
    assert run.sdf([0, 0, 0]) < -10
    assert (len(run.cameras), run.warnings, run.size_source) == (3, [], "calibration")
    (tmp_path / "run" / FIELD_FILE).unlink()
    with pytest.raises(h3dnet.InputError, match=r"field\.safetensors is missing"):
        h3dnet.load_run(tmp_path / "run")


def test_legacy_run_uses_mesh_as_field(saved_run, tmp_path):
    for path in (saved_run[1] / "mesh.ply", saved_run[1] / "landmarks.json", STORED_DIRECTORY / "run.json"):
        shutil.copy(path, tmp_path)
    run = h3dnet.load_run(tmp_path)
    offset_points = run.mesh.vertices[::50] + METRES_PER_MM * run.mesh.vertex_normals[::50]
    assert run.sdf(offset_points).mean() == pytest.approx(METRES_PER_MM, rel=0.1)
    assert (run.cameras, run.views, len(run.warnings)) == (None, [0, 1, 2], 1)
    assert run.size_source == "calibration"


def test_saved_head_without_images_cannot_export(saved_run, tmp_path):
    with pytest.raises(h3dnet.InputError, match="not saved with it"):
        h3dnet.load_run(saved_run[1]).export(tmp_path)


def test_corrupt_or_newer_field_raises(saved_run, tmp_path):
    directory = shutil.copytree(saved_run[1], tmp_path / "run")
    for header, message in (
        ({"version": 99}, "format version 99"),
        ({"version": 1}, "cannot be read as an h3dnet field"),
    ):
        write_tensors(directory / FIELD_FILE, {"a": torch.zeros(1)}, {"format": "field", **header})
        with pytest.raises(h3dnet.InputError, match=message):
            h3dnet.load_run(directory)


def test_finished_legacy_baseline_run_is_not_repeated(cli, scene_copy, tmp_path):
    (scene_copy / "full_head.obj").unlink()  # Skips the evaluation.
    out = tmp_path / "run"
    command = ["reconstruct", scene_copy, f"out={out}", "method=h3dnet", "size=small", "steps=2", "cell_mm=8"]
    cli(*command)
    record = json.loads((out / "run.json").read_text())
    legacy_settings = {
        name: record["settings"]["method"][name] for name in ("name", "prior", "size", "weights", "stages")
    }
    record["settings"]["method"], record["version"] = legacy_settings | {"solver": "adam"}, 1
    (out / "run.json").write_text(json.dumps(record))
    shutil.rmtree(out / ".h3dnet")
    assert cli(*command).startswith("Already finished")
    with pytest.raises(SystemExit, match="overwrite=true"):
        cli(*command, "method.tracing.secant_iterations=8")
