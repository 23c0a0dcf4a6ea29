"""Device selection. CUDA is mocked, so these tests need no GPU."""

from contextvars import copy_context
from unittest.mock import patch

import pytest
import torch

from h3dnet import InputError
from h3dnet.fields import stencils
from h3dnet.runs.devices import _log_fallback, choose_device, get_fast_dtype
from tests.mock_cuda import is_on_cuda, mock_cuda


@pytest.mark.parametrize(("working", "expected"), [([], "cpu"), ([1], "cuda:1"), ([0, 1], "cuda:0")])
def test_auto_selects_first_working_device(monkeypatch, working, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("h3dnet.runs.devices.diagnose_device", lambda device: "" if device.index in working else "bad")
    assert choose_device("auto") == torch.device(expected)


def test_auto_falls_back_to_cpu_if_kernels_fail_to_load(caplog):
    with mock_cuda():
        assert choose_device("auto").type == "cuda"
        # Request a device that Warp does not list, as happens with an old driver or ROCm.
        with patch("h3dnet.runs.kernels.get_common_device", lambda _: torch.device("cuda", 99)):
            assert choose_device("auto").type == "cpu"
            with pytest.raises(InputError, match="Invalid device identifier"):
                choose_device("cuda")
    assert "Invalid device identifier" in caplog.text


@pytest.mark.parametrize("relative_error", [0.5, float("nan")])
def test_auto_falls_back_to_cpu_if_kernel_results_differ(monkeypatch, caplog, relative_error):
    def splat_with_error(count, fields, *arguments, original=stencils.splat_jets):
        original(count, fields, *arguments)
        fields *= 1 + relative_error if is_on_cuda(fields) else 1

    _log_fallback.cache_clear()
    monkeypatch.setattr(stencils, "splat_jets", splat_with_error)
    with mock_cuda():
        assert choose_device("auto").type == "cpu"
    assert "splat_and_read_spline differs from the CPU's" in caplog.text


@pytest.mark.parametrize(("capability", "expected_dtype"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)])
def test_bfloat16_requires_native_support(monkeypatch, capability, expected_dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert get_fast_dtype(torch.device("cuda")) == expected_dtype


def test_sweep_assigns_cuda_devices_round_robin(cli, monkeypatch, tmp_path):
    def record_devices(job):
        device_indices.append([choose_device(name).index for name in (job.device, "auto")])

    device_indices = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("h3dnet.runs.devices.diagnose_device", lambda _: "")
    monkeypatch.setattr("h3dnet.workflows.reconstruct.run_reconstruct", record_devices)
    copy_context().run(cli, "demo", "-m", "seed=0,1,2", "device=cuda", "method=pixel2mesh", f"out={tmp_path}")
    assert device_indices == [[0, 0], [1, 1], [0, 0]]
