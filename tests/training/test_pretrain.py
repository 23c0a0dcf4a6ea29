import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from unittest.mock import patch

import numpy as np
import pytest
import torch
import trimesh
from scan_artefacts import simulate_raw_scan
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import h3dnet
from h3dnet.preprocess.scan_alignment import estimate_scan_pose
from h3dnet.runs.tensor_files import read_tensors, write_tensors
from h3dnet.training.scans import sample_scan
from tests.mock_cuda import mock_cuda
from tests.shapes import FAST_FIT_OPTIONS, extract_head_mesh, sample_latent

TINY_OPTIONS = (
    *("network.code=4", "network.width=32", "network.depth=2", "network.frequencies=8"),
    *("network.coarse_cell_mm=12", "network.fine_cell_mm=5", "data.scan_samples=4000", "train.heads=4", "device=cpu"),
)


@pytest.fixture(scope="module")
def scan_directory(prior, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    for index, suffix in enumerate(["obj", "ply", "stl", "glb"]):
        head = extract_head_mesh(prior, 0.6 * sample_latent(prior, index), cell_mm=4)
        simulate_raw_scan(head, np.random.default_rng(index)).export(directory / f"{index}.{suffix}")
    return directory


@pytest.fixture(scope="module", autouse=True)
def cached_scan_poses():
    """Estimate the pose of each scan once, because it takes longer than the tests' training runs."""
    poses = {}

    def estimate_pose(surface, anchors):
        if (key := surface.vertices.tobytes()) not in poses:
            poses[key] = estimate_scan_pose(surface, anchors)
        return poses[key]

    with patch("h3dnet.training.scans.estimate_scan_pose", estimate_pose):
        yield


def read_checkpoint_tensors(directory):
    return read_tensors(directory / "checkpoint.safetensors", "checkpoint")[0]


def test_sample_scan_aligns_samples_to_head_frame(prior):
    latent, rng = 0.3 * sample_latent(prior, 5), np.random.default_rng(0)
    scan = simulate_raw_scan(extract_head_mesh(prior, latent, cell_mm=4), rng)
    samples = torch.tensor(sample_scan(scan, prior, 4000, rng)).float()
    points, normals = samples[samples[:, 2] > 70].split(3, dim=1)[:2]
    sdf = prior.network.make_sdf(latent)
    assert sdf(points).abs().median() < 2
    assert (sdf(points + normals) > sdf(points)).float().mean() > 0.95


def test_pretrain_on_scans_writes_usable_prior_and_reports_invalid_scans(cli, scan_directory, tmp_path):
    directory = shutil.copytree(scan_directory, tmp_path / "scans")
    (directory / "truncated.ply").write_bytes(b"ply\nformat")
    trimesh.creation.box().export(directory / "box.obj")
    summary = cli("pretrain", f"scans={directory}", f"out={tmp_path}/prior", "steps=40", *TINY_OPTIONS)
    assert summary.startswith("Trained on 3 heads (2 skipped)")
    box_warning, truncated_warning = json.loads((tmp_path / "prior/run.json").read_text())["warnings"]
    assert "box.obj: No face" in box_warning
    assert "truncated.ply" in truncated_warning
    events = EventAccumulator(str(tmp_path / "prior/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss/surface")] == [20, 40]
    assert events.Tags()["images"] == ["samples"]
    cli("demo", f"prior={tmp_path}/prior/prior.safetensors", f"out={tmp_path}/run", *FAST_FIT_OPTIONS)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["face_mm"] < 3


@pytest.mark.parametrize(("model", "max_error_mm"), [("fast", 0.7), ("h3dnet", 1.5)])
def test_pretrain_fine_tunes_builtin_prior(cli, scan_directory, tmp_path, model, max_error_mm):
    options = [f"model={model}", "size=small", "init=shipped", "steps=3", "data.scan_samples=4000", "train.heads=2"]
    cli("pretrain", f"scans={scan_directory}", f"out={tmp_path}", *options)
    assert h3dnet.load_prior(tmp_path / "prior.safetensors").metadata["held_out"]["fitted_face_mm"] < max_error_mm


@pytest.mark.parametrize("model", ["fast", "h3dnet", "h3dnet_grown", "pixel2mesh"])
def test_training_runs_on_cuda(cli, scan_directory, tmp_path, model):
    scan_options = f"scans={scan_directory}", "data.scan_samples=1500", "train.heads=2"
    grid_options = "network.coarse_cell_mm=16", "network.fine_cell_mm=6"
    mesh_options = f"meshes={scan_directory}", "data.samples=1500", "train.points=500"
    options = {
        "fast": [*scan_options, "network.code=4", "network.width=16", *grid_options],
        "h3dnet": [*scan_options, "size=small"],
        "h3dnet_grown": [*scan_options, "network.width=160", "network.depth=5"],
        "pixel2mesh": [*mesh_options, "network.vertices=24", "network.width=16"],
    }
    with mock_cuda() as cuda_device:
        cli("pretrain", f"model={model}", f"out={tmp_path}", "steps=2", *options[model])
    assert cuda_device.count > 500
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "finished"


def test_load_prior_rejects_newer_format_version(tmp_path):
    write_tensors(tmp_path / "new.safetensors", {"a": torch.zeros(1)}, {"format": "prior", "version": 99})
    with pytest.raises(h3dnet.InputError, match="version 99"):
        h3dnet.load_prior(tmp_path / "new.safetensors")


@pytest.mark.full
def test_resumed_training_matches_uninterrupted_weights(cli, scan_directory, tmp_path):
    reference, resumed = tmp_path / "reference", tmp_path / "resumed"
    command = ["pretrain", f"scans={scan_directory}", f"cache={tmp_path}/cache", "steps=40", *TINY_OPTIONS]
    command.append("train.checkpoint_every=15")
    cli(*command, f"out={reference}")
    process = subprocess.Popen([sys.executable, "-m", "h3dnet", *command, f"out={resumed}"])
    while process.poll() is None and not (resumed / "checkpoint.safetensors").exists():
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert read_tensors(resumed / "checkpoint.safetensors", "checkpoint")[1]["step"] < 40
    cli(*command, f"out={resumed}")
    torch.testing.assert_close(read_checkpoint_tensors(resumed), read_checkpoint_tensors(reference), rtol=0, atol=0)


@pytest.mark.full
def test_distributed_training_writes_single_prior(scan_directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    options = [f"scans={scan_directory}", f"out={tmp_path}", "steps=20", *TINY_OPTIONS]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = [sys.executable, *torchrun, "-m", "h3dnet", "pretrain", *options]
    stdout = subprocess.check_output(command, env=environment, text=True)
    assert stdout.count("Trained on 3 heads") == 1
    errors = h3dnet.load_prior(tmp_path / "prior.safetensors").metadata["held_out"]
    assert read_tensors(tmp_path / "checkpoint.safetensors", "checkpoint")[1]["step"] == 20
    assert errors["fitted_face_mm"] < 2


def test_failed_overwrite_preserves_files_and_legacy_checkpoint_resumes(cli, scan_directory, tmp_path):
    output_directory, invalid_scans = tmp_path / "out", tmp_path / "invalid"
    user_files = [output_directory / "samples/a.wav", output_directory / "tensorboard/exp1"]
    for path in (*user_files, *(invalid_scans / f"{name}.ply" for name in "abc")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user data")
    command = ["pretrain", f"out={output_directory}", "steps=4", *TINY_OPTIONS]
    cli(*command, f"scans={scan_directory}")
    prior_bytes = (output_directory / "prior.safetensors").read_bytes()
    with pytest.raises(SystemExit, match="Error"):
        cli(*command, f"scans={invalid_scans}", "overwrite=true")
    assert (output_directory / "prior.safetensors").read_bytes() == prior_bytes

    # Simulate the state of a killed run of version 0.1.0.
    manifest = json.loads((output_directory / "run.json").read_text())
    manifest.pop("files", None)
    (output_directory / "run.json").write_text(json.dumps(manifest | {"status": "running"}))
    shutil.rmtree(output_directory / ".h3dnet")
    (output_directory / "prior.safetensors").unlink()
    with patch("h3dnet.training.loop.compute_lr_factor", side_effect=AssertionError("Unexpected training step.")):
        cli(*command, f"scans={scan_directory}")
    assert (output_directory / "prior.safetensors").exists()
    assert [path.read_text() for path in user_files] == ["user data"] * 2


@pytest.mark.parametrize("setting", ["+weights.symmetry=1", "ablation=no_edge", "data.people=9", "+network.gates=2"])
def test_pretrain_rejects_unused_setting(cli, scan_directory, tmp_path, setting):
    with pytest.raises(SystemExit, match=r"matches no loss|cannot be used|gates"):
        cli("pretrain", f"scans={scan_directory}", f"out={tmp_path}", setting)
