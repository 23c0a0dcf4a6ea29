import json
import multiprocessing
import os
import signal
import sys
from unittest.mock import patch

import pytest
import torch
import trimesh

from tests.shapes import FAST_FIT_OPTIONS


def run_until_signal(cli, arguments, signal_number, stderr_path):
    """Run a command that receives `signal_number` at the start of its fit. Call it in a forked process."""
    torch.set_num_threads(1)  # The parent's OpenMP threads do not exist in this process.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs of a shell ignore SIGINT.
    sys.stderr = stderr_path.open("w")
    with patch("h3dnet.workflows.reconstruct.reconstruct", lambda *_, **__: os.kill(os.getpid(), signal_number)):
        cli(*arguments)


@pytest.mark.full
def test_terminated_run_preserves_previous_result_and_can_be_rerun(cli, tmp_path):
    directory, stderr_path = tmp_path / "run", tmp_path / "stderr"
    cli("demo", f"out={directory}", "method=pixel2mesh", "export=false")
    previous_files = {name: (directory / name).read_bytes() for name in ("mesh.ply", "run.json")}
    arguments = ["demo", f"out={directory}", "overwrite=true", *FAST_FIT_OPTIONS]
    for signal_number, exit_code in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        context = multiprocessing.get_context("fork")
        process = context.Process(target=run_until_signal, args=(cli, arguments, signal_number, stderr_path))
        process.start()
        process.join()
        assert process.exitcode == exit_code
        assert "Traceback" not in stderr_path.read_text()
        assert {name: (directory / name).read_bytes() for name in previous_files} == previous_files
    assert (directory / ".h3dnet/new").exists()
    cli(*arguments)
    assert json.loads((directory / "run.json").read_text())["settings"]["method"]["name"] == "fast"
    assert trimesh.load_mesh(directory / "mesh.ply").is_watertight
    assert not (directory / ".h3dnet/new").exists()
