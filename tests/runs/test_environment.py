"""Containers with a CPU quota, and read-only or corrupt kernel caches."""

import os
import subprocess
import sys

import pytest
import torch
import warp as wp

from h3dnet.cli.process import tune_process
from h3dnet.runs import cpu_quota, kernels
from h3dnet.runs.devices import CPU, use_device
from h3dnet.runs.resources import PACKAGE
from h3dnet.runs.threads import get_worker_count, use_thread_pool


@kernels.define_kernel(None)
def double_values(first: int, values: wp.array[float]) -> None:
    values[first + wp.tid()] = 2.0 * values[first + wp.tid()]


def run_kernel():
    double_values(2, values := torch.tensor([1.0, 3.0]))
    return values.tolist()


@pytest.fixture
def write_cgroup(monkeypatch, tmp_path):
    def write_files(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    monkeypatch.setattr(cpu_quota, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpu_quota, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    return write_files


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_quota_is_read_from_either_cgroup_version(write_cgroup, membership, files, expected):
    write_cgroup(membership, files)
    assert cpu_quota.read_cpu_quota() == expected


def test_threads_stay_within_quota(write_cgroup, monkeypatch):
    write_cgroup("0::/", {"cpu.max": "100000 100000"})
    monkeypatch.setattr(os, "environ", {})
    tune_process.__wrapped__()
    assert os.environ["OMP_NUM_THREADS"] == "1"
    original_count = torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        with use_device(CPU):
            assert torch.get_num_threads() == 1
            with use_thread_pool(CPU):
                assert get_worker_count() == 1
        assert torch.get_num_threads() == 8
    finally:
        torch.set_num_threads(original_count)


def test_libigl_uses_thread_limit():
    script = "import os, h3dnet.geometry.surface; print(os.environ['IGL_NUM_THREADS'])"
    environment = {name: value for name, value in os.environ.items() if name != "IGL_NUM_THREADS"}
    assert int(subprocess.check_output([sys.executable, "-c", script], env=environment | {"OMP_NUM_THREADS": "3"})) == 3


@pytest.mark.parametrize(("pattern", "size_fraction"), [("*.o", 0), ("*.o", 0.5), ("*.meta", 0)])
def test_corrupt_kernel_cache_is_recompiled(monkeypatch, tmp_path, pattern, size_fraction):
    def run_after_restart():
        double_values.compiled.module.unload()
        kernels._load_module.cache_clear()
        return run_kernel()

    kernels._init_warp()
    monkeypatch.setattr(wp.config, "kernel_cache_dir", str(tmp_path))
    run_after_restart()
    (path,) = tmp_path.rglob(pattern)
    size = path.stat().st_size
    os.truncate(path, int(size_fraction * size))
    assert run_after_restart() == [2, 6]
    assert path.stat().st_size == pytest.approx(size, rel=0.1)


@pytest.mark.full
def test_process_with_unwritable_home_compiles_kernels_and_exits_silently(tmp_path):
    (home := tmp_path / "home").write_text("Not even root can create a directory under a file.")
    (temp_directory := tmp_path / "tmp").mkdir()
    environment = os.environ | {"HOME": str(home), "XDG_CACHE_HOME": str(home), "TMPDIR": str(temp_directory)}
    script = (
        "from tests.runs.test_environment import run_kernel, tune_process; import torch._dynamo; "
        "tune_process(); assert run_kernel() == [2, 6]"
    )
    result = subprocess.run([sys.executable, "-c", script], env=environment, cwd=PACKAGE.parent, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    assert not list(temp_directory.glob("h3dnet-*"))
