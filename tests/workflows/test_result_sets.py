"""Tests that no directory contains, and no command reads, the outputs of two heads.

The commands and Python functions are real. Only the numerical work is mocked: every subject is a sphere, and every
output records the radius of the mesh that it was computed from.
"""

import csv
import json
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import h3dnet
from h3dnet.cli.jobs import JobRunner
from h3dnet.geometry.landmarks import CORE_LANDMARKS
from h3dnet.postprocess.field import Field
from h3dnet.postprocess.measurements import MEASUREMENT_NAMES, Measurement
from h3dnet.rigging.rig import RIG_FILES
from h3dnet.runs.configs import compose_config
from h3dnet.runs.records import read_run
from h3dnet.workflows.measure import MeasureJob
from h3dnet.workflows.reconstruction import EXPORTED, Reconstruction
from h3dnet.workflows.rig import RigJob

RADII = {"ann": 50, "bob": 70}


def write_radius(directory, names, mesh):
    for name in names:
        (directory / name).write_text(f"radius {mesh.vertices.max():.0f}")


def build_head(subject):
    mesh = trimesh.creation.icosphere(1, RADII[subject])
    mesh.vertex_attributes["confidence"] = np.ones(len(mesh.vertices), np.float32)
    landmarks = {name: np.array(point) for name, point in CORE_LANDMARKS.items()}
    size = "", "unknown", 0.12, np.eye(4)
    return Reconstruction(
        mesh, landmarks, Field.from_mesh(mesh, np.eye(4)), [0], [], [], *size, str(RADII[subject]), mesh
    )


def mock_prepare_scene(directory, source, *_):
    """Return the subject whose radius equals the input image's width."""
    radius = next(source.iter_images()).read_frame().image.shape[1]
    (directory / "scene/image").mkdir(parents=True)
    (directory / "scene/image/img_0000.jpg").write_text(f"radius {radius}")
    return next(subject for subject in RADII if RADII[subject] == radius)


def mock_write_reconstruction(directory, job, subject, *_):
    if job.seed:
        raise h3dnet.FitError("No head.")
    (head := build_head(subject)).stage_mesh(directory)
    head.stage_exports(directory, None)
    return head, {}


def measure_radius(head, *_):
    return dict.fromkeys(MEASUREMENT_NAMES, Measurement(round(head.surface.vertices.max()), 0))


@pytest.fixture(scope="module", autouse=True)
def mock_numerical_work():
    with (
        patch.multiple(
            "h3dnet.workflows.reconstruct",
            _write_and_reload_scene=mock_prepare_scene,
            _write_reconstruction=mock_write_reconstruction,
        ),
        patch("torch.utils.tensorboard.SummaryWriter", lambda *args, **kwargs: None),
        patch.object(Reconstruction, "stage_exports", lambda head, out, _: write_radius(out, EXPORTED, head.mesh)),
        patch("h3dnet.workflows.rig._write_rig", lambda head, out, *_: write_radius(out, RIG_FILES, head.mesh)),
        patch("h3dnet.postprocess.measurements.compute_measurement_paths", lambda *_: {}),
        patch.multiple(
            "h3dnet.workflows.measure",
            measure_paths=measure_radius,
            draw_measurements=lambda skin, *_: f"radius {skin.vertices.max():.0f}".encode(),
        ),
    ):
        yield


@pytest.fixture(scope="module")
def reconstruct_subject(tmp_path_factory):
    """A function that reconstructs a subject. `fault` is "image" (unreadable input), "fit" (FitError) or None."""
    image_directory, task = tmp_path_factory.mktemp("images"), JobRunner("reconstruct", None)
    template = task.build_job(compose_config("reconstruct", ["scene=a", "out=b", "method=pixel2mesh"]))
    for subject, radius in RADII.items():
        Image.new("RGB", (radius, 8)).save(image_directory / f"{subject}.png")
    (image_directory / "unreadable.png").write_bytes(b"corrupt")

    def run_reconstruct(subject, out, overwrite=True, fault=None):
        scene = image_directory / f"{'unreadable' if fault == 'image' else subject}.png"
        task.run_job(replace(template, scene=scene, out=out, overwrite=overwrite, seed=int(fault == "fit")), 0)

    return run_reconstruct


def run_rig(run, out=None, overwrite=False):
    JobRunner("rig", None).run_job(RigJob(run, out or run / "rig", 256, overwrite), 0)


def run_measure(run, out=None, overwrite=False):
    JobRunner("measure", None).run_job(MeasureJob(run, out or run / "measurements", overwrite), 0)


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file() and ".h3dnet" not in path.parts]


@cache
def parse_mesh_radius(content):
    return round(trimesh.load_mesh(BytesIO(content), "ply").vertices.max())


def read_radii(directory, user_files=()):
    """Return the subject radii recorded in all current outputs under `directory`."""
    radii, has_failed = set(), read_run(directory).get("status") not in (None, "finished")
    for path in list_files(directory):
        root = path.relative_to(directory).parts[0]
        is_failure_artifact = root.startswith("failed-") or (has_failed and root == "scene")
        if path in user_files or is_failure_artifact:
            continue
        if path.suffix == ".ply":
            radii.add(parse_mesh_radius(path.read_bytes()))
        elif path.name == "measurements.json":
            radii.add(json.loads(path.read_text())["head_length"]["mm"])
        elif (content := path.read_bytes()).startswith(b"radius"):
            radii.add(int(content.split()[1]))
    return radii


def read_rows(path):
    return {row["run"]: row for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())}


SUBJECTS, RUNS = st.sampled_from([*RADII]), st.sampled_from(["one", "two"])
TARGETS = st.sampled_from([None, None, "one", "two", "one/rig", "two/measurements"])
USER_FILES = ["notes.txt", "head.obj", "rig/colour.jpg", "rig/mine.blend", "measurements/measurements.csv", "mesh.ply"]
ACTIONS = st.one_of(
    st.tuples(st.just("reconstruct"), RUNS, SUBJECTS, st.booleans(), st.sampled_from([None, None, "image", "fit"])),
    st.tuples(st.just("reconstruct"), RUNS, SUBJECTS, st.just(True), st.none()),
    st.tuples(st.sampled_from(["rig", "measure", "python_rig", "export_loaded"]), RUNS, TARGETS, st.booleans()),
    st.tuples(st.sampled_from(["save", "export"]), RUNS, SUBJECTS),
    st.tuples(st.just("save_loaded"), RUNS, RUNS),
    st.tuples(st.just("edit"), RUNS, st.sampled_from(USER_FILES)),
)


def apply_action(root, reconstruct_subject, user_files, kind, run_name, argument, *options):
    run, target = root / run_name, argument and root / argument
    if kind == "reconstruct":
        reconstruct_subject(argument, run, *options)
    elif kind in ("rig", "measure"):
        {"rig": run_rig, "measure": run_measure}[kind](run, target, *options)
    elif kind == "python_rig":
        h3dnet.rig(run, target or run / "my_rig")
    elif kind == "export_loaded":
        h3dnet.load_run(run).export(target or run / "exports")
    elif kind in ("save", "export"):
        getattr(build_head(argument), kind)(run)
    elif kind == "save_loaded":
        h3dnet.load_run(run).save(target)
    else:
        (path := run / argument).parent.mkdir(parents=True, exist_ok=True)
        user_files[path] = f"edit {len(user_files)}".encode()
        path.write_bytes(user_files[path])


@settings(max_examples=60)
@given(actions=st.lists(ACTIONS, min_size=5, max_size=12))
def test_action_sequences_never_mix_subjects_or_lose_user_files(reconstruct_subject, actions):
    with tempfile.TemporaryDirectory() as directory:
        root, user_files = Path(directory), {}
        for action in [("reconstruct", "one", "ann"), *actions]:
            with suppress(h3dnet.H3DNetError):
                apply_action(root, reconstruct_subject, user_files, *action)
            assert {path: path.read_bytes() for path in user_files} == user_files
            assert all(len(read_radii(root / name, user_files)) <= 1 for name in ("one", "two"))


@pytest.mark.parametrize("fault", ["image", "fit"])
def test_failed_rerun_in_batch_gives_empty_row_and_no_rig(reconstruct_subject, tmp_path, fault):
    for subject in RADII:
        reconstruct_subject(subject, tmp_path / subject)
    run_rig(tmp_path)
    with pytest.raises(h3dnet.H3DNetError):
        reconstruct_subject("ann", tmp_path / "ann", fault=fault)
    for command in (run_measure, run_rig):
        with pytest.raises(h3dnet.H3DNetError, match=r"\(ann\)\. \w+ 1 of 2 heads"):
            command(tmp_path)
    rows = read_rows(tmp_path / "measurements/measurements.csv")
    assert [rows[subject]["head_length_mm"] for subject in RADII] == ["", "70"]
    assert {"image": "unreadable.png cannot be read", "fit": "No head"}[fault] in rows["ann"]["error"]
    assert str(tmp_path) not in rows["ann"]["error"]
    assert read_radii(tmp_path / "rig") == {70}
    for function in (h3dnet.measure, h3dnet.load_run):
        with pytest.raises(h3dnet.InputError, match=r"latest reconstruction .* failed"):
            function(tmp_path / "ann")
    reconstruct_subject("ann", tmp_path / "ann", overwrite=False)
    assert h3dnet.measure(tmp_path / "ann")["head_length"]["mm"] == 50


def test_refused_overwrite_leaves_head_current(reconstruct_subject, tmp_path):
    reconstruct_subject("ann", tmp_path)
    with pytest.raises(h3dnet.InputError, match="overwrite=true"):
        reconstruct_subject("bob", tmp_path, overwrite=False)
    assert h3dnet.measure(tmp_path)["head_length"]["mm"] == 50


@pytest.mark.parametrize("has_head_ids", [True, False])
def test_replacing_head_removes_its_unedited_derived_outputs(reconstruct_subject, tmp_path, has_head_ids):
    reconstruct_subject("ann", run := tmp_path / "me")
    run_rig(run)
    run_measure(run)
    run_rig(run, delivered := tmp_path / "delivered")
    (run / "rig/colour.jpg").write_text("repainted")
    if not has_head_ids:  # Simulate legacy outputs, copied without their hidden directories.
        for directory in (run / "rig", run / "measurements"):
            shutil.rmtree(directory / ".h3dnet")
            record = json.loads((directory / "run.json").read_text())
            del record["head_ids"]
            (directory / "run.json").write_text(json.dumps(record))
    reconstruct_subject("bob", run)
    assert (list_files(run / "rig"), (run / "measurements").exists()) == ([run / "rig/colour.jpg"], False)
    assert (read_radii(run), read_radii(delivered)) == ({70}, {50})


@pytest.mark.parametrize("name", ["rig", "measurements"])
def test_default_subdirectories_never_belong_to_another_head(reconstruct_subject, tmp_path, name):
    for subject in RADII:
        reconstruct_subject(subject, tmp_path / subject)
    with pytest.raises(h3dnet.InputError, match="outputs of another head"):
        run_rig(tmp_path / "ann", tmp_path / "bob" / name)
    run_rig(tmp_path / "ann", tmp_path / "delivery" / name)
    with pytest.raises(h3dnet.InputError, match="outputs of another head"):
        build_head("bob").export(tmp_path / "delivery")


def test_output_directory_accepts_only_outputs_of_same_head(reconstruct_subject, tmp_path):
    for subject in RADII:
        reconstruct_subject(subject, tmp_path / subject)
    h3dnet.load_run(tmp_path / "ann").export(delivery := tmp_path / "delivery")
    run_measure(tmp_path / "ann", delivery)
    with pytest.raises(h3dnet.InputError, match="another kind of result"):
        run_measure(tmp_path / "bob", delivery, overwrite=True)
    assert read_radii(delivery) == {50}


def test_rerun_with_same_head_keeps_its_rig(reconstruct_subject, tmp_path):
    reconstruct_subject("ann", tmp_path)
    run_rig(tmp_path)
    reconstruct_subject("ann", tmp_path)
    assert read_radii(tmp_path / "rig") == {50}
    run_rig(tmp_path)


def test_replacing_one_head_of_batch_removes_its_rig_and_batch_csv(reconstruct_subject, tmp_path):
    for subject in RADII:
        reconstruct_subject(subject, tmp_path / subject)
    run_rig(tmp_path)
    run_measure(tmp_path)
    reconstruct_subject("bob", tmp_path / "ann")
    assert read_radii(tmp_path) == {70}
    assert (tmp_path / "rig/bob/rig.glb").exists()


def test_save_refuses_another_run_and_replaces_another_save(reconstruct_subject, tmp_path):
    for subject in RADII:
        reconstruct_subject(subject, tmp_path / subject)
    with pytest.raises(h3dnet.InputError, match="contains another head's"):
        h3dnet.load_run(tmp_path / "ann").save(tmp_path / "bob")
    h3dnet.load_run(tmp_path / "bob").save(tmp_path / "bob")
    for subject, radius in RADII.items():
        (head := build_head(subject)).save(tmp_path / "saved")
        assert not (tmp_path / "saved/head.glb").exists()
        head.export(tmp_path / "saved")
        assert read_radii(tmp_path / "saved") == {radius}


@pytest.mark.parametrize("name", ["mesh.ply", "skin.ply", "field.safetensors"])
def test_file_copied_from_another_head_is_refused(tmp_path, name):
    for subject in RADII:
        build_head(subject).save(tmp_path / subject)
    shutil.copy(tmp_path / "ann" / name, tmp_path / "bob")
    with pytest.raises(h3dnet.InputError, match="mixes two heads"):
        h3dnet.measure(tmp_path / "bob")


def test_partially_written_head_is_rejected(tmp_path):
    build_head("ann").save(tmp_path)
    (tmp_path / ".h3dnet/old").mkdir()
    with pytest.raises(h3dnet.InputError, match="partially written"):
        h3dnet.load_run(tmp_path)


@pytest.mark.parametrize("name", ["mesh.ply", "landmarks.json", "field.safetensors", "run.json"])
def test_batch_reports_corrupt_run_and_finishes_other_runs(reconstruct_subject, tmp_path, name):
    for subject in RADII:
        reconstruct_subject(subject, tmp_path / subject)
    (path := tmp_path / "ann" / name).write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    for command in (run_measure, run_rig):
        with pytest.raises(h3dnet.H3DNetError, match=r"Not every item finished \(ann\)"):
            command(tmp_path)
    assert name in read_rows(tmp_path / "measurements/measurements.csv")["ann"]["error"]
    assert read_radii(tmp_path / "measurements") == read_radii(tmp_path / "rig") == {70}
    assert json.loads((tmp_path / "measurements/run.json").read_text())["head_ids"] == ["70"]
