"""Process-wide settings. The CLI applies them; the library API must not."""

import atexit
import ctypes
import gc
import io
import os
import platform
import sys
from functools import cache

from h3dnet.runs.cpu_quota import get_thread_count, read_cpu_quota

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
THREAD_VARIABLES = ("OMP_NUM_THREADS", "IGL_NUM_THREADS")
_USER_VARIABLES = set(os.environ).intersection(THREAD_VARIABLES)


@cache
def tune_process() -> None:
    # Launchers start workers with `python -m`, which would import modules from the working directory.
    os.environ["PYTHONSAFEPATH"] = "1"
    if read_cpu_quota():
        os.environ.setdefault("OMP_NUM_THREADS", str(get_thread_count()))
    if isinstance(sys.stdout, io.TextIOWrapper):  # An unencodable file name must not fail a job.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Cyclic garbage collection of torch's objects would take about a second at both import and exit.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_gc)
    # Page faults take 10% of a fit's time, so make malloc retain freed memory and use transparent huge pages.
    if platform.libc_ver()[0] == "glibc":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        for option, value in {M_TRIM_THRESHOLD: 1 << 30, M_MMAP_MAX: 0, M_ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(option, value)


def release_thread_limits() -> None:
    """Unset the thread limits set by `tune_process`, so that a launcher can divide the CPUs among its jobs."""
    for name in set(THREAD_VARIABLES) - _USER_VARIABLES:
        os.environ.pop(name, None)


def _skip_final_gc() -> None:
    if "triton" not in sys.modules:  # Triton would report uncollected objects as leaks.
        gc.freeze()
