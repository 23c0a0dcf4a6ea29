"""Wrapper for NVIDIA Warp kernels, which are JIT-compiled on first use for the CPU or a CUDA device."""

import shutil
import threading
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import warp as wp
from torch import Tensor

from h3dnet.runs.caches import get_temporary_cache, is_writable
from h3dnet.runs.threads import get_worker_count, parallel_map, suppress_stderr

MODULE_OPTIONS = {"enable_backward": False, "deterministic": wp.DeterministicMode.RUN_TO_RUN}
_LOAD_LOCK = threading.Lock()
_MODULES: set[Any] = set()


class Kernel:
    """Call as `kernel(count, *arguments)`, with tensors for arrays. `function` processes index `first + wp.tid()`."""

    def __init__(self, function: Callable[..., None], grain_size: int | None) -> None:
        self.compiled, self._grain_size = wp.kernel(function), grain_size
        wp.set_module_options(MODULE_OPTIONS, self.compiled.module)
        _MODULES.add(self.compiled.module)
        self._argument_types = [*function.__annotations__.values()][1:-1]

    def __call__(self, count: int, *arguments: Any) -> None:
        device = get_common_device([value for value in arguments if isinstance(value, Tensor)])
        with _LOAD_LOCK:
            _load_module(self.compiled.module, str(device))
        inputs = [_to_warp(value, dtype, device) for value, dtype in zip(arguments, self._argument_types, strict=True)]
        stream = wp.stream_from_torch(device) if device.type == "cuda" else None

        def launch_range(span: tuple[int, int]) -> None:
            wp.launch(self.compiled, span[1] - span[0], [span[0], *inputs], device=str(device), stream=stream)

        if (chunk_count := min(get_worker_count(), count // (self._grain_size or count + 1))) > 1:
            parallel_map(launch_range, pairwise(count * chunk // chunk_count for chunk in range(chunk_count + 1)))
        else:
            launch_range((0, count))


def define_kernel(grain_size: int | None) -> Callable[[Callable[..., None]], Kernel]:
    """Return a Kernel decorator. `grain_size` is the minimum item count per CPU thread.

    Pass None (single-threaded) if items accumulate into shared memory: Warp's CPU atomics are not thread-safe.
    """
    return lambda function: Kernel(function, grain_size)


def load_kernels(tensor: Tensor) -> None:
    """Compile and load every imported kernel for the device of `tensor`."""
    with _LOAD_LOCK:
        for module in _MODULES:
            _load_module(module, str(get_common_device([tensor])))


def get_common_device(tensors: list[Tensor]) -> torch.device:
    (device,) = {tensor.device for tensor in tensors}
    return device


def _to_warp(argument: Any, array_type: Any, device: torch.device) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    # Vector and matrix dtypes require contiguous components.
    tensor = argument.detach() if array_type.dtype is wp.float32 else argument.detach().contiguous()
    # A ctypes descriptor is cheaper to create, but deterministic accumulation on CUDA requires a wp.array.
    array = wp.from_torch(tensor, array_type.dtype, return_ctype=device.type == "cpu")
    if array.ndim != array_type.ndim:  # Warp does not check ndim and would access memory out of bounds.
        raise ValueError(f"Tensor shape {tuple(tensor.shape)} does not match the type {array_type}.")
    return array


@cache
def _load_module(module: Any, device_name: str) -> None:
    _init_warp()
    device = wp.get_device(device_name)
    try:
        with suppress_stderr():  # The linker writes to stderr if a cached binary is corrupt.
            wp.load_module(module, device)
    except Exception:  # Warp raises a plain Exception for a corrupt binary.
        _recompile_module(module, device)


def _recompile_module(module: Any, device: Any) -> None:
    """Replace the module's cache entry or, if the cache is read-only, compile into a temporary directory."""
    cache_directory = Path(wp.config.kernel_cache_dir)
    entries = list(cache_directory.glob(f"wp_{module.name}_" + "[0-9a-f]" * 7))
    for entry in entries:
        shutil.rmtree(entry, ignore_errors=True)
    if not is_writable(cache_directory) or any(entry.exists() for entry in entries):
        wp.config.kernel_cache_dir = str(get_temporary_cache())
    module.mark_modified()  # Clears the recorded build failure.
    wp.load_module(module, device)


@cache
def _init_warp() -> None:
    wp.config.log_level = wp.LOG_WARNING
    with suppress_stderr():  # Warp prints a warning if there is no CUDA device.
        try:
            wp.init()
        except OSError:  # Warp could not create its cache directory.
            wp.config.kernel_cache_dir = str(get_temporary_cache())
            wp.init()
