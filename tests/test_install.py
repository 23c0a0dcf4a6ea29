import os
import subprocess
import sys
import zipfile

import pytest

from h3dnet.runs.resources import PACKAGE
from tests.shapes import FAST_FIT_OPTIONS


@pytest.mark.full
def test_wheel_runs_demo_outside_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=PACKAGE.parent, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    command = [sys.executable, "-m", "h3dnet", "demo", *FAST_FIT_OPTIONS[:2], "triangles=2000", "texture_size=256"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert str(tmp_path / "site/h3dnet/demo") in (tmp_path / "runs/demo/run.json").read_text()
    assert (tmp_path / "runs/demo/report.html").exists()
