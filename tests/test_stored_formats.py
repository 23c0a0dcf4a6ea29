"""Compatibility tests: every release must read the files of all released format versions."""

import hashlib
import json
import os
import shutil
import sys
import tarfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import safetensors
import torch
import trimesh
from h3dnet_example.bent_head import BentHead

import h3dnet
from h3dnet.evaluation.metrics_file import read_scores
from h3dnet.fields.mlp import MlpSize, SdfMlp
from h3dnet.io.capture import Capture
from h3dnet.methods import neural
from h3dnet.methods.pixel2mesh.method import Pixel2MeshModel
from h3dnet.migrations import VERSIONS, migrate_content
from h3dnet.postprocess.field import Field
from h3dnet.prior.shape_model import SHAPE_CLASSES
from h3dnet.reporting.results import read_results
from h3dnet.runs.logger import RunLogger
from h3dnet.runs.records import read_run, serialise_job
from h3dnet.runs.resources import PACKAGE
from h3dnet.runs.tensor_files import read_checkpoint, write_tensors
from h3dnet.training import loop
from h3dnet.training.loop import Checkpoint, DistributedContext, Trainer
from h3dnet.training.pixel2mesh.examples import Example
from h3dnet.training.recipes import AutoDecoder, Recipe, compute_scan_losses
from tests.shapes import DEMO_DIRECTORY, STORED_DIRECTORY

POINTS = torch.tensor([[0.0, 4, 131], [60, 0, 0]])
E6BE1AB_ARCHIVE = STORED_DIRECTORY / "e6be1ab.tar.xz"  # Written by write_e6be1ab.py.
E6BE1AB_EXAMPLE_HASHES = {
    "conf/method/field/bent_head.yaml": "4f547f0101781b84",
    "conf/method/symmetric.yaml": "721fccbb20e513e3",
    "h3dnet_example/__init__.py": "44a4311ac8d76a33",
    "h3dnet_example/bent_head.py": "9a31439c53b2f5c8",
    "h3dnet_example/symmetry.py": "b3d49256b459ee9e",
    "pyproject.toml": "32198183d76a99ce",
}


@pytest.fixture
def e6be1ab(tmp_path, monkeypatch):
    """Unpack e6be1ab's files into the working directory and return the expected values.

    The stored settings contain relative paths, so the paths of new jobs are made relative too.
    """

    def serialise_relative(job):
        text = json.dumps(serialise_job(job))
        return json.loads(text.replace(f"{tmp_path}/", "").replace(str(DEMO_DIRECTORY), "demo"))

    with tarfile.open(E6BE1AB_ARCHIVE) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    for command in ("reconstruct", "pretrain"):
        monkeypatch.setattr(f"h3dnet.workflows.{command}.serialise_job", serialise_relative)
    return json.loads(Path("expected.json").read_text())


def read_header(path):
    """Return the stored header of a safetensors file, or the content of a JSON file, without migration."""
    if path.suffix == ".json":
        return {"format": path.name.partition("-")[0].removesuffix(".json") + ".json"} | json.loads(path.read_text())
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["h3dnet"])


def test_every_format_version_has_stored_example(e6be1ab):
    stored_versions = set()
    for path in [*STORED_DIRECTORY.rglob("*"), *Path().rglob("*")]:
        if path.suffix in (".json", ".safetensors") and path.stat().st_size:
            header = read_header(path)
            if (file_format := header["format"]) in VERSIONS:
                stored_versions.add((file_format, header["version"]))
                assert migrate_content(path, file_format, header)["version"] == VERSIONS[file_format]
    assert stored_versions == {(name, index + 1) for name, current in VERSIONS.items() for index in range(current)}


@pytest.mark.parametrize("file_format", VERSIONS)
def test_unknown_version_raises(file_format):
    for version in (0, VERSIONS[file_format] + 1):
        with pytest.raises(h3dnet.InputError, match=f"name has format version {version}"):
            migrate_content(Path("name"), file_format, {"version": version})


def test_e6be1ab_run_reproduces_distances_and_measurements(e6be1ab):
    run = h3dnet.load_run("fast")
    assert run.sdf(e6be1ab["fast"]["points"]).tolist() == pytest.approx(e6be1ab["fast"]["sdf"], abs=0.01)
    assert (run.views, len(run.cameras), run.size_source) == ([0, 1, 2], 3, "calibration")
    assert run.field.shape.settings.cover_blend_mm == 40
    assert [level.non_face_mm for level in run.field.shape.detail.levels] == [8, 4, 1.5, 0.4]
    actual, expected = (
        [value["mm"] for value in values.values()] for values in (h3dnet.measure("fast"), e6be1ab["measurements"])
    )
    assert actual == pytest.approx(expected, abs=0.5)


def test_e6be1ab_runs_are_reported(e6be1ab, cli):
    Path("demo").symlink_to(DEMO_DIRECTORY)
    statuses = {result.directory.name: result.status for result in read_results(Path()) if result.directory}
    assert statuses == dict.fromkeys(["fast", "idr", "h3dnet", "pixel2mesh"], "finished") | {
        "interrupted_idr": "unfinished"
    }
    cli("report", "fast", "out=report")
    assert "finished" in Path("report/report.csv").read_text()


def test_e6be1ab_run_exports(e6be1ab):
    Path("demo").symlink_to(DEMO_DIRECTORY)
    h3dnet.load_run("fast").export("exports", triangles=2000, texture_size=256)
    assert len(trimesh.load_mesh("exports/head.glb").faces) > 1000


@pytest.mark.full
def test_e6be1ab_run_is_rigged(e6be1ab):
    Path("demo").symlink_to(DEMO_DIRECTORY)
    h3dnet.rig("fast", "rig", texture_size=256)
    assert Path("rig/rig.glb").exists()


@pytest.mark.parametrize("method", ["idr", "h3dnet", "pixel2mesh"])
def test_finished_e6be1ab_baseline_is_not_repeated(e6be1ab, cli, method):
    assert cli(*e6be1ab["commands"][method], "device=cpu").startswith("Already finished")
    with pytest.raises(SystemExit, match="edited since"):  # Other settings would replace the emptied outputs.
        cli(*e6be1ab["commands"][method], "device=cpu", "method.pixel_mm=0.7")


def test_interrupted_e6be1ab_fit_resumes_from_checkpoint(e6be1ab, cli):
    with patch.object(neural, "trace_pixels", wraps=neural.trace_pixels) as trace_pixels:
        cli(*e6be1ab["commands"]["interrupted_idr"], "device=cpu")
    assert (trace_pixels.call_count, read_run(Path("interrupted_idr"))["status"]) == (1, "finished")  # Step 3 of 3.


def test_interrupted_e6be1ab_training_resumes_from_checkpoint(e6be1ab, cli):
    Path("scans").mkdir()
    for name in "abc":
        os.utime(shutil.copy(DEMO_DIRECTORY / "full_head.obj", f"scans/{name}.obj"), (0, 0))
    with patch.object(loop, "compute_lr_factor", wraps=loop.compute_lr_factor) as compute_lr_factor:
        cli(*e6be1ab["commands"]["interrupted_pretrain"], "device=cpu")
    assert {call.args for call in compute_lr_factor.call_args_list} == {(1.0,)}  # Step 3 of 3.


def test_e6be1ab_prior_scene_and_training_example_open(e6be1ab):
    prior = h3dnet.load_prior("prior.safetensors")
    assert prior.network.distances(POINTS, torch.ones(6)).tolist() == pytest.approx(e6be1ab["prior"][:2], abs=0.01)
    assert prior.hairstyles.styles.tolist() == [0, 1] * 4
    head = h3dnet.reconstruct("prepared", steps=1, cell_mm=8)
    assert {record["name"]: record["problems"] for record in head.pictures}["blank.png"] == ["no_face"]
    assert Example.from_file(Path("example.safetensors")).target.shape == (2, 7)


def test_e6be1ab_custom_field_opens_after_its_class_moves(e6be1ab, monkeypatch):
    Path("bent.safetensors").rename("field.safetensors")
    load_field = partial(Field.load, Path(), trimesh.Trimesh())
    np.testing.assert_allclose(load_field().sdf(e6be1ab["bent"]["points"]), e6be1ab["bent"]["sdf"], atol=0.01)

    monkeypatch.setitem(SHAPE_CLASSES, "h3dnet_example:BentHead", {})
    monkeypatch.delitem(sys.modules, "h3dnet_example.bent_head")
    type("BentHead", (BentHead,), {"__module__": "other_package.bent_head"})
    with pytest.raises(h3dnet.InputError, match="import that module first"):
        load_field()
    assert "h3dnet_example.bent_head" not in sys.modules
    for module in ("moved", "bent_head"):  # If two classes share the name, the stored module selects one.
        shape_class = type("BentHead", (BentHead,), {"__module__": f"h3dnet_example.{module}"})
        assert type(load_field().shape) is shape_class


def test_field_stores_registered_names(tmp_path):
    Field.load(STORED_DIRECTORY, trimesh.Trimesh()).save(tmp_path, {})
    header = read_header(tmp_path / "field.safetensors")
    assert [model["name"] for model in header["models"].values()] == ["mlp_head", "warped_head"]
    assert "h3dnet." not in json.dumps(header)
    shutil.copy(STORED_DIRECTORY / "field-2.safetensors", tmp_path / "field.safetensors")
    assert Field.load(tmp_path, trimesh.Trimesh()).warp.sdf(POINTS).tolist() == pytest.approx([1.526, 0.262], abs=0.01)


@pytest.mark.parametrize(("name", "expected"), E6BE1AB_EXAMPLE_HASHES.items())
def test_example_package_is_unchanged_since_e6be1ab(name, expected):
    assert hashlib.sha256((PACKAGE.parent / "examples" / name).read_bytes()).hexdigest()[:16] == expected


@pytest.mark.parametrize(("kind", "expected"), [("warp", [-0.184, -0.169]), ("plain", [752.223, 642.165])])
def test_stored_prior_reproduces_distances(kind, expected):
    network = h3dnet.load_prior(STORED_DIRECTORY / f"{kind}.safetensors").network
    assert network.make_sdf(torch.ones(2))(POINTS).tolist() == pytest.approx(expected, abs=0.01)


def test_training_resumes_from_stored_checkpoint(tmp_path):
    network = SdfMlp(MlpSize(2, 8, 2, 1))
    decoder, steps = AutoDecoder(network, torch.zeros(3, 2), partial(compute_scan_losses, network)), []
    checkpoint, batch = (
        shutil.copy(STORED_DIRECTORY / "checkpoint.safetensors", tmp_path),
        (torch.arange(3), torch.randn(3, 6, 9)),
    )
    optimisers = Recipe(network).build_optimisers(decoder.codes, 1.0)
    Trainer(
        decoder,
        optimisers,
        lambda _: batch,
        Checkpoint(Path(checkpoint)),
        DistributedContext(torch.device("cpu")),
        RunLogger(),
    ).run_steps(3, 0, 1, steps.append)
    assert steps == [3]
    assert optimisers[0].state[decoder.codes]["step"] == 3


def test_read_results_parses_stored_run():
    (result,) = read_results(STORED_DIRECTORY)
    assert (result.method, result.status, result.view_count) == ("fast", "finished", 3)
    assert result.values["face_mm"] == 0.4514


def test_stored_capture_preserves_flags_and_lenses():
    capture = Capture.from_directory(STORED_DIRECTORY)
    assert (capture.cameras_guessed, capture.subject_moves, capture.wants_exports) == (True,) * 3
    assert not capture.has_world
    assert capture.get_lenses([0, 2]) == ([0, 0], [0.6, 0.6])


def test_scene_without_problem_codes_or_landmarks_reconstructs(scene_copy):
    metadata = json.loads((STORED_DIRECTORY / "capture.json").read_text())
    for problem in ("no face found", "a.jpg cannot be read as an image (truncated)."):
        metadata["shots"].append({"name": "a.jpg", "view": None, "problem": problem, "lens": 0, "focal_doubt": 0.0})
    (scene_copy / "capture.json").write_text(json.dumps(metadata))
    head = h3dnet.reconstruct(scene_copy, steps=1, cell_mm=8)
    assert [record["problems"] for record in head.pictures] == [[], [], [], ["no_face"], ["unreadable"]]


def test_stored_pixel2mesh_model_preserves_architecture():
    network = Pixel2MeshModel.from_file(STORED_DIRECTORY / "pixel2mesh.safetensors").network
    assert (len(network.vertices), network.size.initial) == (12, "sphere")


@pytest.mark.parametrize(
    ("name", "read_file"), [("metrics.json", read_scores), ("capture.json", Capture.from_directory)]
)
def test_newer_json_version_raises_with_file_name(tmp_path, name, read_file):
    (tmp_path / name).write_text(json.dumps({"version": 9}))
    with pytest.raises(h3dnet.InputError, match=f"{name} has format version 9"):
        read_file(tmp_path)


@pytest.mark.parametrize(
    ("kind", "read_file"), [("checkpoint", read_checkpoint), ("Pixel2Mesh model", Pixel2MeshModel.from_file)]
)
def test_newer_tensor_file_version_raises_with_file_name(tmp_path, kind, read_file):
    write_tensors(tmp_path / "new", {"a": torch.zeros(1)}, {"format": kind, "version": 2})
    with pytest.raises(h3dnet.InputError, match="new has format version 2"):
        read_file(tmp_path / "new")


def test_stored_prepared_scene_reconstructs_and_is_backed_up_on_overwrite(cli, tmp_path):
    scene = shutil.copytree(STORED_DIRECTORY / "prepared", tmp_path / "scene")
    (scene / "run.json").touch()  # Make run.json the newest file: a checkout sets mtimes in arbitrary order.
    head = h3dnet.reconstruct(scene, steps=1, cell_mm=8)
    assert ([record["name"] for record in head.pictures], head.size_source) == (["0.png", "1.png"], "unknown")
    cli("prepare", f"input={DEMO_DIRECTORY}", f"out={scene}", "overwrite=true")
    assert (len(h3dnet.load_scene(scene)), len(h3dnet.load_scene(scene / "earlier-1"))) == (3, 2)


def test_stored_field_preserves_distances_and_warp_after_round_trip(tmp_path):
    Field.load(STORED_DIRECTORY, trimesh.Trimesh()).save(tmp_path, {})
    field = Field.load(tmp_path, trimesh.Trimesh())
    assert field.sdf(POINTS / 10).tolist() == pytest.approx([75.222, 64.216], abs=0.01)
    assert field.warp.sdf(POINTS).tolist() == pytest.approx([1.526, 0.262], abs=0.01)
    assert field.to_canonical(POINTS / 10)[0].tolist() == pytest.approx([2.823, 2.303, 127.524], abs=0.05)
    assert (len(field.cameras), field.contours) == (2, {})
