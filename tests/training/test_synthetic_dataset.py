"""Tests of synthetic subjects, with ICT-FaceKit and anny stubs derived from the built-in prior."""

import json

import fast_simplification
import numpy as np
import pytest
import torch
import trimesh

import h3dnet
from h3dnet.geometry.head_frame import FLOOR_MM
from h3dnet.geometry.surface import Surface
from h3dnet.synthetic.bodies import Bodies, Morphs
from h3dnet.synthetic.facekit import EXPRESSIONS, LANDMARKS, load_facekit
from h3dnet.synthetic.population import Population
from h3dnet.training.synthetic_dataset import SyntheticDataset
from tests.mock_cuda import mock_cuda
from tests.shapes import extract_head_mesh, sample_latent


@pytest.fixture(scope="module")
def mean_mesh(prior):
    mesh = extract_head_mesh(prior, 0 * sample_latent(prior, 0))
    return trimesh.Trimesh(*fast_simplification.simplify(mesh.vertices, mesh.faces, target_count=6000))


@pytest.fixture(scope="module")
def bodies(mean_mesh):
    morphs = Morphs(np.array(mean_mesh.vertices), np.array(mean_mesh.vertices)[None] * [0, 0.02, 0])
    return Bodies(np.stack([mean_mesh.vertices * [width, 1.1, 1] for width in (0.95, 1.05)]), mean_mesh.faces, morphs)


@pytest.fixture(scope="module")
def facekit_directory(prior, mean_mesh, tmp_path_factory):
    directory = tmp_path_factory.mktemp("facekit")
    head = mean_mesh.submesh([np.flatnonzero(mean_mesh.triangles_center[:, 1] > -140)], append=True)
    shapes = {"generic_neutral_mesh": 1.0, "identity000": [1.04, 1, 1], "identity001": [1, 1, 1.04]}
    for name, scale in (shapes | {shape: 1.001 for blend in EXPRESSIONS.values() for shape in blend}).items():
        trimesh.Trimesh(head.vertices * scale / 10, head.faces, process=False).export(directory / f"{name}.obj")
    vertex_by_name = {
        name: int(np.linalg.norm(head.vertices - point, axis=1).argmin()) for name, point in prior.landmarks.items()
    }
    vertex_by_landmark = {index: vertex_by_name[name] for name, index in LANDMARKS.items()}
    vertex_indices = [
        vertex_by_landmark[min(vertex_by_landmark, key=lambda candidate: abs(candidate - index))] for index in range(68)
    ]
    (directory / "vertex_indices.json").write_text(json.dumps({"idx_to_landmark_verts": vertex_indices}))
    return directory


@pytest.fixture(scope="module")
def facekit(facekit_directory):
    return load_facekit(facekit_directory)


@pytest.fixture(scope="module")
def data_options(facekit_directory, facekit, bodies, tmp_path_factory):
    """Options of pretrain for one small dataset. Its parts that do not depend on the model are computed once."""
    results = {}

    def cache_method(method):
        return lambda dataset: results.get(method) or results.setdefault(method, method(dataset))

    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr("h3dnet.workflows.pretrain.load_facekit", {facekit_directory: facekit}.get)
        patcher.setattr("h3dnet.synthetic.population.sample_bodies", lambda *_: bodies)
        patcher.setattr("h3dnet.training.synthetic_dataset.VALIDATION_CELL_MM", 5)
        for name in ("load_validation_points", "compute_landmarks"):
            patcher.setattr(SyntheticDataset, name, cache_method(getattr(SyntheticDataset, name)))
        sizes = "data.people=12", "data.samples=1024", "data.held_out=1", "data.anchor_heads=2", "network.code=8"
        yield f"facekit={facekit_directory}", f"cache={tmp_path_factory.mktemp('cache')}", *sizes


def test_facekit_heads_are_watertight_and_in_mm(facekit, mean_mesh):
    head = trimesh.Trimesh(
        facekit.compute_vertices(np.array([2.0, 0]), np.zeros(len(EXPRESSIONS))), facekit.faces, process=False
    )
    assert head.is_watertight
    assert head.vertices[head.vertices[:, 1] > 0, 0].max() == pytest.approx(
        1.08 * mean_mesh.vertices[mean_mesh.vertices[:, 1] > 0, 0].max()
    )


def test_load_facekit_rejects_invalid_directory(tmp_path):
    with pytest.raises(h3dnet.InputError, match=r"generic_neutral_mesh\.obj"):
        load_facekit(tmp_path)


def test_subjects_are_watertight_distinct_and_deterministic(facekit, bodies):
    population = Population(facekit, bodies, seed=0)
    first, repeated, second = (population[index].build_mesh(8) for index in (0, 0, 1))
    assert np.array_equal(first.vertices, repeated.vertices)
    assert first.is_watertight
    assert first.bounds[0, 1] == pytest.approx(FLOOR_MM, abs=1)
    assert Surface(first.vertices, first.faces).compute_distances(second.vertices).mean() > 2


WARP_OPTIONS = ("network.width=32", "network.fine_cell_mm=6", "network.coarse_cell_mm=14")
MLP_OPTIONS = ("model=h3dnet", "size=small", "train.rate=0.3")


@pytest.mark.parametrize("model_options", [WARP_OPTIONS, MLP_OPTIONS], ids=["warp", "plain"])
def test_pretrain_on_synthetic_subjects_reduces_validation_error(cli, data_options, prior, tmp_path, model_options):
    cli("pretrain", f"out={tmp_path}", "steps=200", "train.heads=12", *data_options, *model_options)
    trained_prior = h3dnet.load_prior(tmp_path / "prior.safetensors")
    errors = trained_prior.metadata["held_out"]
    assert errors["fitted_head_mm"] < 0.8 * errors["mean_head_head_mm"]
    nose_tip = torch.tensor(prior.landmarks["nose_tip"][None]).float()
    assert trained_prior.network.make_sdf(torch.zeros(8))(nose_tip).abs() < 15


@pytest.mark.parametrize("model_options", [WARP_OPTIONS, MLP_OPTIONS], ids=["warp", "plain"])
def test_pretrain_on_synthetic_subjects_runs_on_cuda(cli, data_options, tmp_path, model_options):
    with mock_cuda() as cuda_device:
        cli("pretrain", f"out={tmp_path}", "steps=2", "train.heads=2", *data_options, *model_options)
    assert cuda_device.count > 500
