import os
import shutil
import sys
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

import h3dnet
from h3dnet.cli.main import main
from h3dnet.predictors import dense
from h3dnet.runs.run import JOB_INDEX
from tests.shapes import DEMO_DIRECTORY, extract_head_mesh, sample_latent

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def random_seed():
    torch.manual_seed(0)
    JOB_INDEX.set(0)  # An in-process sweep leaves its last job number set.


@pytest.fixture(autouse=True)
def small_sample_images(monkeypatch):
    """Shrink the sample images: at full size, rendering takes longer than the tests' training runs."""
    monkeypatch.setattr("h3dnet.training.learning.SAMPLE_PIXELS", 24)


@pytest.fixture(scope="session", autouse=True)
def cached_predictions():
    """Run the built-in predictor once per distinct window, because many tests fit the same images."""
    run_predictor, results = dense.run_predictor, {}

    def run_once(window, device):
        if dense.PREDICTOR_ENV_VAR in os.environ:
            return run_predictor(window, device)
        if (key := hash(window.tobytes())) not in results:
            results[key] = run_predictor(window, device)
        return results[key]

    with patch.object(dense, "run_predictor", run_once):
        yield


@pytest.fixture(scope="session")
def prior():
    return h3dnet.load_prior()


@pytest.fixture(scope="session")
def demo_scene():
    return h3dnet.load_scene(DEMO_DIRECTORY)


@pytest.fixture(scope="session")
def demo_head(demo_scene):
    return h3dnet.reconstruct(demo_scene)


@pytest.fixture
def scene_copy(tmp_path):
    """A writable copy of the demo scene."""
    return shutil.copytree(DEMO_DIRECTORY, tmp_path / "scene")


@pytest.fixture(scope="session")
def ring_scene(prior, tmp_path_factory):
    """Eight low-resolution views around a head, with landmarks detected on the mesh."""
    directory = tmp_path_factory.mktemp("ring")
    h3dnet.synthesize(extract_head_mesh(prior, 0.7 * sample_latent(prior, 3)), directory, views=8, pixels=256)
    return directory


@pytest.fixture
def cli(monkeypatch, capsys):
    """A function that runs a command in-process and returns its last output line. Errors raise SystemExit."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["h3dnet", *map(str, arguments)])
        main()
        return capsys.readouterr().out.splitlines()[-1]

    return run_command
