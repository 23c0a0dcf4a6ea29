"""Sweeps over scenes and settings, with and without Hydra launchers."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from h3dnet.cli.jobs import SWEEP_FAILURE, JobRunner
from h3dnet.cli.launch import launch_command
from tests.shapes import DEMO_DIRECTORY, FAST_FIT_OPTIONS


def read_statuses(directory):
    return {path.parent.name: json.loads(path.read_text())["status"] for path in directory.glob("*/run.json")}


@pytest.mark.full
def test_parallel_batch_continues_after_failure_matches_single_run_and_is_skipped_on_rerun(cli, tmp_path):
    for name in ("a", "b"):
        shutil.copytree(DEMO_DIRECTORY, tmp_path / "scenes" / name, ignore=shutil.ignore_patterns("full_head.obj"))
    (tmp_path / "scenes/a/mask/mask_0001.png").unlink()
    options, runs = ["views=V3", *FAST_FIT_OPTIONS], [tmp_path / f"runs/{name}_V3_fast_seed-0" for name in "ab"]
    arguments = ["reconstruct", f"scene={tmp_path}/scenes", f"out={tmp_path}/runs", *options]
    command, environment = [sys.executable, "-m", "h3dnet", *arguments], os.environ | {"OMP_NUM_THREADS": "2"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    cause = f"{tmp_path}/scenes/a has 3 images, 2 masks and 3 cameras, and needs one of each for every view."
    assert result.returncode == 1
    assert result.stderr.splitlines() == [f"Failed: {runs[0]}: {cause}", f"Error: {SWEEP_FAILURE}"]
    assert read_statuses(tmp_path / "runs") == {runs[0].name: "failed", runs[1].name: "finished"}

    shutil.copy(DEMO_DIRECTORY / "mask/mask_0001.png", tmp_path / "scenes/a/mask")
    assert cli("reconstruct", f"scene={tmp_path}/scenes/a", f"out={runs[0]}", *options).startswith("Finished")
    assert not (runs[0] / "metrics.json").exists()
    assert (runs[0] / "mesh.ply").read_bytes() == (runs[1] / "mesh.ply").read_bytes()

    mtimes = [(run / "mesh.ply").stat().st_mtime_ns for run in runs]
    assert cli(*arguments) == f"All 2 jobs finished: {tmp_path}/runs"
    assert [(run / "mesh.ply").stat().st_mtime_ns for run in runs] == mtimes


def test_batch_of_image_directories_records_failure_per_job(cli, demo_scene, tmp_path):
    for name in ("Al", "Bo"):
        (tmp_path / name).mkdir()
    Image.fromarray(np.dstack([demo_scene.images[0], demo_scene.masks[0]])).save(tmp_path / "Bo/me.png")
    for _ in range(2):  # On the second run, the output directory is inside the input directory.
        with pytest.raises(SystemExit, match="Not every job"):
            cli("reconstruct", f"scene={tmp_path}", f"out={tmp_path}/runs", *FAST_FIT_OPTIONS)
        assert read_statuses(tmp_path / "runs") == {"Al_all_fast_seed-0": "failed", "Bo_all_fast_seed-0": "finished"}


def test_paper_experiment_marks_all_jobs_waiting_before_first_job(monkeypatch, tmp_path):
    def interrupt_job(_, job, job_index):
        assert job.views == "V3"
        raise KeyboardInterrupt

    monkeypatch.setattr(JobRunner, "run_job", interrupt_job)
    monkeypatch.setattr(sys, "argv", [])
    with pytest.raises(KeyboardInterrupt):
        launch_command(
            "reconstruct",
            ["experiment=paper", f"scene={DEMO_DIRECTORY}", "method=fast,idr", "size=small", f"out={tmp_path}"],
        )
    assert read_statuses(tmp_path) == {
        f"demo_V{count}_{method}_seed-0": "waiting" for count in (3, 4, 8, 16, 32) for method in ("fast", "idr")
    }


def test_scene_directory_sweeps_lists_without_multirun_flag(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("h3dnet.workflows.reconstruct.run_reconstruct", (jobs := []).append)
    shutil.copytree(DEMO_DIRECTORY, tmp_path / "scenes/a")
    arguments = [f"scene={tmp_path}/scenes", "method=pixel2mesh", "views=V1,V3", f"out={tmp_path}/runs"]
    assert cli("reconstruct", *arguments).startswith("All 2 jobs finished")
    assert [(job.views, job.method["name"]) for job in jobs] == [("V1", "pixel2mesh"), ("V3", "pixel2mesh")]


def test_duplicate_scene_names_are_rejected(cli, tmp_path):
    duplicate = shutil.copytree(DEMO_DIRECTORY, tmp_path / "demo")
    with pytest.raises(SystemExit, match="would share"):
        cli("reconstruct", "-m", f"scene={DEMO_DIRECTORY},{duplicate}", f"out={tmp_path}/runs")


@pytest.mark.full
@pytest.mark.parametrize(
    "launcher", [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]]
)
def test_launcher_runs_all_jobs_and_exits_nonzero_on_failure(tmp_path, launcher):
    for name in ("joblib", "submitit"):  # Workers must not import from the working directory.
        (tmp_path / f"{name}.py").write_text("raise SystemExit(9)")
    shutil.copy(DEMO_DIRECTORY / "full_head.obj", tmp_path / "valid.obj")
    # evaluate starts without torch. The interpolation needs h3dnet's resolver in the worker processes.
    options = ["++scene=${h3dnet_directory:}/demo", "mesh=missing.obj,valid.obj", "face_only=true", f"out={tmp_path}"]
    command = [sys.executable, "-P", "-m", "h3dnet", "evaluate", "-m", *options, *launcher]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    result = subprocess.run(
        command, capture_output=True, text=True, check=False, cwd=tmp_path, env=environment | {"OMP_NUM_THREADS": "1"}
    )
    assert result.returncode == 1
    assert "Not every job" in result.stderr.splitlines()[-1]
    statuses = {name.rpartition("mesh-")[2]: status for name, status in read_statuses(tmp_path).items()}
    assert statuses == {"valid.obj": "finished", "missing.obj": "failed"}
