"""End-to-end tests of the commands, their options and their error messages."""

import io
import json
import subprocess
import sys
from functools import cache
from importlib.metadata import version

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import h3dnet
from h3dnet.runs.configs import compose_config
from tests.shapes import DEMO_DIRECTORY, FAST_FIT_OPTIONS

compose_cached = cache(compose_config)


@pytest.fixture(autouse=True)
def cached_configs(monkeypatch):
    """Compose each command's defaults once, and not in every test."""
    monkeypatch.setattr(
        "h3dnet.cli.launch.compose_config",
        lambda command, overrides, **options: compose_cached(command, tuple(overrides), **options),
    )


def test_demo_writes_outputs_and_skips_repeated_run(cli, tmp_path):
    run_directory = tmp_path / "my run [é]=1, ${x}'"
    summary = cli("demo", f"out={run_directory}", "curve=true", *FAST_FIT_OPTIONS)
    assert summary.startswith("Face ")
    assert summary.endswith(str(run_directory / "mesh.ply"))
    record, metrics = (json.loads((run_directory / name).read_text()) for name in ("run.json", "metrics.json"))
    assert (record["status"], record["views"], len(record["inputs"]["prior"])) == ("finished", [0, 1, 2], 64)
    assert metrics["curve"][-1]["face_mm"] == metrics["face_mm"]
    method = h3dnet.load_method()
    assert record["settings"]["method"]["losses"]["shading"]["degree"] == method.losses["shading"].degree
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    assert events.Scalars("loss/matching")
    assert events.Scalars("final/face_mm")[0].value == pytest.approx(metrics["face_mm"])
    assert Image.open(io.BytesIO(events.Images("fit")[-1].encoded_image_string)).size == (3 * 256, 256)
    session_info = events.SummaryMetadata("_hparams_/session_start_info").plugin_data.content
    settings = parse_session_start_info_plugin_data(session_info).hparams
    assert settings["scene"].string_value == "demo"
    assert settings["method.weights.shading"].number_value == method.weights["shading"]
    assert cli("demo", f"out={run_directory}", "curve=true", *FAST_FIT_OPTIONS).startswith("Already finished")
    with pytest.raises(SystemExit, match="overwrite=true"):
        cli("demo", f"out={run_directory}", "seed=1", *FAST_FIT_OPTIONS)

    cli("evaluate", f"scene={DEMO_DIRECTORY}", f"mesh={run_directory}/mesh.ply", f"out={tmp_path}/score")
    assert json.loads((tmp_path / "score/metrics.json").read_text())["face_mm"] == pytest.approx(
        metrics["face_mm"], abs=1e-3
    )


def test_synthesized_scene_contains_ground_truth(cli, tmp_path):
    mesh_option = f"mesh={DEMO_DIRECTORY}/full_head.obj"
    cli(
        "synthesize",
        mesh_option,
        f"landmarks={DEMO_DIRECTORY}/landmarks.txt",
        "views=4",
        "pixels=96",
        f"out={tmp_path}/scene",
    )
    assert len(list(tmp_path.glob("scene/image/*.jpg"))) == 4
    assert cli("evaluate", f"scene={tmp_path}/scene", mesh_option, f"out={tmp_path}/score").startswith(
        "Face 0.00 mm, head 0.00"
    )


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("views=V5", "views=V5 is unknown"),
        ("veiws=V3", "did you mean 'views'"),
        ("method.weights.shadng=0", "did you mean 'method.weights.shading'"),
        ("pupils_mm=6.3", "from 35 to 90"),
        ("known_mm.head_bredth=150", "did you mean 'known_mm.head_breadth'"),
        ("known_mm.nose_width=-3", "should be a length in mm"),
        ("triangles=10", "from 1000 to 500000"),
        ("texture_size=99999", "from 256 to 8192"),
        ("card=nowhere.jpg", "nowhere.jpg is not a file"),
        (f"card={DEMO_DIRECTORY}/image/img_0000.jpg", "should be an additional image"),
        ("method=best", "method=best is unknown: use fast, h3dnet"),
        ("method._target_=nowhere.Method", "nowhere.Method cannot be imported"),
        ("method/field=best", "method/field=best is unknown"),
        ("--config-dir=nowhere", "nowhere is not a directory"),
        ("+method.weights.symmetry=1", "method.weights.symmetry matches no loss"),
        ("method.weights.shading=-1", "method.weights.shading must not be negative"),
        ("+method.stages.fine.symmetry=1", "symmetry"),
        ("+symmetry=1", "symmetry"),
        ("size.rays=9", "only the methods h3dnet and idr"),
        ("hydra/launcher=joblib", "add -m"),
        ("views=3", r"use views=V3 for a set, or views=\[3\]"),
        ("views=0,2", r"add -m to sweep, or pass a list: views=\[0,2\]"),
        ("views=(V3", "put its value in quotes"),
        ("--veiws", "did you mean 'views'"),
        ("nowhere", "name=value"),
        ("size=128", "size=128 is unknown"),
        ("method.stages.fine.steps=-1", "fine.steps=-1 must not be negative"),
        ("method.stages.fine.spacing_mm=0.01", "spacing_mm=0.01 must be at least 1.0"),
        ("method.sampling.sweep.step_mm=0", "method.sampling.sweep.step_mm=0.0 must be positive"),
        ("method.sampling.sweep.margins=[4]", "margins must be a list of 2 numbers"),
        ("method.field.lattice_mm=0.1", "from 4 to 100"),
        ("steps=0", "steps=0 must be positive"),
        ("steps=many", "steps"),
        ("device=tpu", "device=tpu is unknown"),
        ("method.weights.shading=inf", "must be finite"),
        ("method.weights.outline=1e80", "diverged"),
        (f"prior={DEMO_DIRECTORY}/cameras.npz", "cameras.npz cannot be read"),
    ],
)
def test_invalid_option_exits_with_one_line_error_and_no_mesh(cli, tmp_path, argument, message):
    with pytest.raises(SystemExit, match=message) as exit_info:
        cli("demo", f"out={tmp_path}", argument)
    assert "\n" not in exit_info.value.code
    assert not list(tmp_path.rglob("*.ply"))


def test_help_does_not_import_torch():
    script = "import sys; from h3dnet.cli.main import main; main(); assert 'torch' not in sys.modules"
    assert "Example:" in subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)


@pytest.mark.parametrize(
    "arguments", [["method=pixel2mesh", "steps=9"], ["tag=h3d-net"], ["curve=true"], ["triangles=2000", "export=false"]]
)
def test_unused_setting_is_rejected(cli, scene_copy, tmp_path, arguments):
    (scene_copy / "full_head.obj").unlink()
    with pytest.raises(SystemExit, match="cannot be used"):
        cli("reconstruct", f"scene={scene_copy}", f"out={tmp_path}/run", *arguments)


@pytest.mark.parametrize("label", ["Müller", "Ours (v2)", "a, b", "it's ${x} [1]=2", "007"])
def test_label_is_parsed_as_string_and_flag_syntax_is_accepted(cli, tmp_path, label):
    cli(
        "evaluate",
        DEMO_DIRECTORY,
        "--mesh",
        DEMO_DIRECTORY / "full_head.obj",
        f"--out={tmp_path}",
        "--face-only",
        f"label={label}",
    )
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert (settings["label"], settings["face_only"], settings["scene"]) == (label, True, str(DEMO_DIRECTORY))


def test_version_flag_prints_package_version(cli):
    assert cli("--version") == f"h3dnet {version('h3dnet')}"
