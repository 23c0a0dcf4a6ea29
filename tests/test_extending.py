"""Tests of methods, losses and fields defined outside the package."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass

import hydra
import numpy as np
import pytest
import torch

import h3dnet
from h3dnet.fitting.losses import PixelLoss
from h3dnet.fitting.posed_views import PosedViews
from h3dnet.methods.method import FittedHead, Method
from h3dnet.prior.shape_model import SHAPE_CLASSES, build_shape
from h3dnet.runs.resources import PACKAGE
from tests.analytic import CENTRE, SHIFT, SingleStageFit, SphereModel
from tests.shapes import DEMO_DIRECTORY, FAST_FIT_OPTIONS, load_coarse_method

EXAMPLES = PACKAGE.parent / "examples"
BENT_HEAD_CONFIG = {"_target_": "h3dnet_example.bent_head.BentHead", "spacing_mm": 80, "sigma_mm": 5}


@pytest.mark.full
def test_installed_example_package_runs_in_sweep_and_report(tmp_path):
    pip_options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target=site"]
    install = ["pip", "install", *pip_options, EXAMPLES]
    options = ["out=runs", "steps=2", "cell_mm=8", "export=false"]
    sweep = ["-m", "method=fast,symmetric", "method/field=warped_head,bent_head", *options]
    for command in (
        install,
        ["h3dnet", "demo", "--config-dir", EXAMPLES / "conf", *sweep],
        ["h3dnet", "report", "runs"],
    ):
        subprocess.run(
            [sys.executable, "-m", *command], cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"}, check=True
        )
    rows = [line.split(",") for line in (tmp_path / "runs/report/report.csv").read_text().splitlines()[1:]]
    labels = [f"{method} field={field}" for method in ("fast", "symmetric") for field in ("BentHead", "WarpedHead")]
    assert [(row[1], row[4]) for row in rows] == [(label, "finished") for label in labels]
    assert len({row[6] for row in rows}) == 4
    assert all(float(row[6]) < 2 for row in rows)


def test_load_method_preserves_callers_hydra_context(tmp_path):
    (tmp_path / "mine.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path)):
        assert h3dnet.load_method("symmetric", config_dir=EXAMPLES / "conf").name == "symmetric"
        assert hydra.compose("mine").answer == 42


def test_config_overlay_overrides_field(tmp_path):
    config_directory = shutil.copytree(EXAMPLES / "conf", tmp_path / "conf")
    (config_directory / "method/bent.yaml").write_text("defaults: [fast, {override field: bent_head}, _self_]")
    assert h3dnet.load_method("bent", config_dir=config_directory).field.keys() == BENT_HEAD_CONFIG.keys()


def test_symmetry_loss_reduces_asymmetry():
    symmetry = h3dnet.load_method("symmetric", config_dir=EXAMPLES / "conf").losses["symmetry"]
    fit = SingleStageFit.from_shape(SphereModel(), spacing_mm=6)
    fit.shape.latents[SHIFT] = 1
    fit.run_steps(symmetry)
    assert fit.shape.latents[SHIFT].abs() < 0.5


def test_autograd_jacobians_match_finite_differences(prior):
    shape, points = (
        build_shape(BENT_HEAD_CONFIG, prior.network, torch.device("cpu")).requires_grad_(False),
        60 * torch.randn(50, 3),
    )
    step, canonical = 0.02 * torch.randn_like(shape.latents), shape.to_canonical(points)
    (distances, _, jacobian), (_, warp_jacobian) = (
        shape.linearise(points.clone(), None, None),
        shape.linearise_warp(points, None),
    )
    shape.apply_update(step)
    assert (shape.sdf(points) - distances - jacobian @ step).abs().mean() < 0.05 * (jacobian @ step).abs().mean()
    assert shape.to_canonical(points).allclose(canonical + warp_jacobian @ step, atol=1e-3)


def test_field_that_mixes_latent_rows_raises():
    class RowMixingField(SphereModel):
        def distances(self, points, views=None):
            return points.norm(dim=1) - self.latents.sum()

    (shape := RowMixingField()).apply_update(torch.ones(4))
    with pytest.raises(h3dnet.InputError, match="a row for each point"):
        shape.linearise(torch.randn(9, 3), None, None)


def test_custom_field_round_trips_and_is_not_imported_on_load(demo_scene, tmp_path, monkeypatch):
    method = load_coarse_method()
    method.field = BENT_HEAD_CONFIG
    h3dnet.reconstruct(demo_scene, method, steps=3, cell_mm=5).save(tmp_path)
    run = h3dnet.load_run(tmp_path)
    assert run.field.shape.latents.any()
    assert np.median(np.abs(run.sdf(run.mesh.vertices))) < 0.1
    monkeypatch.delitem(SHAPE_CLASSES, "h3dnet_example:BentHead")
    with pytest.raises(h3dnet.InputError, match="import that module first"):
        h3dnet.load_run(tmp_path)


@dataclass
class InflationLoss(PixelLoss):
    def __call__(self, samples):
        return 1e3 * samples.shape.sdf(CENTRE + 60 * torch.eye(3)).mean()


def test_idr_applies_custom_loss(demo_scene):
    volumes, method = [], h3dnet.load_method("h3dnet", "small")
    for extra_losses in ({}, {"swell": InflationLoss()}):
        method.losses |= extra_losses
        volumes.append(h3dnet.reconstruct(demo_scene, method, steps=4, cell_mm=8).mesh.volume)
    assert volumes[1] > 1.05 * volumes[0]


@dataclass
class MeanHeadMethod(Method):
    def reconstruct(self, observations, options):
        prior = self.open_prior(options.prior)
        shape = build_shape(BENT_HEAD_CONFIG, prior.network, options.device)
        return FittedHead(
            shape, PosedViews.from_observations(observations, options.device, 0.6), prior.landmarks, is_complete=False
        )


def test_custom_method_loads_from_path_with_special_characters(cli, tmp_path):
    (method_directory := tmp_path / "my conf, [é]=1" / "method").mkdir(parents=True)
    (method_directory / "mean.yaml").write_text(f"_target_: {__name__}.MeanHeadMethod\nname: mean\n")
    cli("demo", f"--config-dir={method_directory.parent}", "method=mean", f"out={tmp_path}/run", *FAST_FIT_OPTIONS[1:])
    assert 0.8 < json.loads((tmp_path / "run/metrics.json").read_text())["face_mm"] < 3


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("fast", "name: mine", "name of a built-in config file"),
        ("mine", "defaults: [fast, _self_]\nlosses: {a: {_target_: nowhere.Loss}}", "nowhere.Loss cannot be imported"),
        ("mine", "defaults: [fast, _self_]\nlosses: {a: {_target_: os.system}}", "must be a SurfaceLoss"),
        ("mine", "defaults: [idr, _self_]\nlosses: {a: {_target_: h3dnet_example.symmetry.Symmetry}}", "a PixelLoss"),
        ("mine", "defaults: [fast, _self_]\nlosses: {a: {_target_: h3dnet_example.symmetry.Symmetry}}", "a.sigma_mm="),
        ("mine", "defaults: [fast, _self_]\nfield: {latice_mm: 5}", "latice_mm"),
        ("mine", "defaults: [fats, _self_]", "method=fats is unknown"),
        ("mine", "name: [mine", "mine.yaml"),
    ],
)
def test_invalid_config_gives_single_line_error_in_api_and_cli(cli, tmp_path, name, text, message):
    (tmp_path / "method").mkdir()
    (tmp_path / f"method/{name}.yaml").write_text(text)
    with pytest.raises(h3dnet.InputError, match=message):
        h3dnet.load_method(name, config_dir=tmp_path)
    with pytest.raises(SystemExit, match=message) as exit_info:
        cli("reconstruct", f"scene={DEMO_DIRECTORY}", "-cd", tmp_path, f"method={name}", f"out={tmp_path}/run")
    assert "\n" not in exit_info.value.code


@pytest.mark.parametrize("edited_name", ["edited_loss.py", "edited_constants.py"])
def test_editing_plugin_source_changes_run_identity(cli, monkeypatch, tmp_path, edited_name):
    (tmp_path / "edited_constants.py").write_text("SIGMA_MM = 1\n")
    (tmp_path / "edited_loss.py").write_text(
        "from dataclasses import dataclass\nfrom edited_constants import SIGMA_MM\n"
        "from h3dnet.fitting.losses import SurfaceLoss\n"
        "@dataclass\nclass Loss(SurfaceLoss):\n    def __call__(self, samples): return None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited_loss", raising=False)
    monkeypatch.delitem(sys.modules, "edited_constants", raising=False)
    options = ["+method.losses.mine._target_=edited_loss.Loss", "steps=1", "cell_mm=8", "export=false", "views=V1"]
    cli("demo", f"out={tmp_path}/run", *options)
    assert cli("demo", f"out={tmp_path}/run", *options).startswith("Already finished")
    with (tmp_path / edited_name).open("a") as file:
        file.write("SIGMA_MM = 2\n")
    with pytest.raises(SystemExit, match="other settings or inputs"):
        cli("demo", f"out={tmp_path}/run", *options)
