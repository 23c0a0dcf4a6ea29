"""Device selection, CUDA self-tests and numeric precision."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor

from h3dnet.errors import InputError
from h3dnet.runs.kernels import load_kernels
from h3dnet.runs.run import JOB_INDEX
from h3dnet.runs.threads import limit_threads_to_quota

AMPERE_CAPABILITY, CPU = (8, 0), torch.device("cpu")
SELF_TEST_TOLERANCE = 1e-3
"""Maximum absolute difference from the CPU result, relative to the maximum magnitude of the CPU result."""
SelfTest = Callable[[Tensor], Tensor]
_SELF_TESTS: list[SelfTest] = []
_ACTIVE_CUDA_DEVICE = ContextVar[torch.device | None]("cuda_device", default=None)


def register_self_test(self_test: SelfTest) -> SelfTest:
    """Register a function whose CUDA and CPU results must match. Its input is a 64 x 4 tensor of values in [0, 1)."""
    _SELF_TESTS.append(self_test)
    return self_test


@register_self_test
def multiply_matrices(values: Tensor) -> Tensor:
    return values.T @ values


def choose_device(name: str) -> torch.device:
    """Resolve `name`. "auto" is a CUDA device that passes the self-tests (round-robin by job index), else the CPU."""
    device_type, _, index = name.partition(":")
    if name != "auto" and (device_type not in ("cpu", "cuda") or (index and not index.isdigit())):
        raise InputError(f"device={name} is unknown: use auto, cpu or cuda.")
    if device_type == "cpu":
        return CPU
    device_count, failures = torch.cuda.device_count(), []
    if device_type == "cuda" and int(index or 0) >= device_count:
        raise InputError(f"device={name} was requested, but torch finds no such CUDA device.")
    indices = [(JOB_INDEX.get() + offset) % device_count for offset in range(device_count)]
    for device in (torch.device("cuda", candidate) for candidate in ([int(index)] if index else indices)):
        if not (reason := diagnose_device(device)):
            return device
        failures.append(f"{device}: {reason}")
    if device_type == "cuda":
        raise InputError(f"device={name} failed its self-test ({'; '.join(failures)}): set device=cpu.")
    if failures:
        _log_fallback("; ".join(failures))
    return CPU


def diagnose_device(device: torch.device) -> str:
    """Return why `device` is unusable, or "". torch also lists devices that torch or Warp cannot run kernels on."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # For deterministic cuBLAS; read on first use.
    values = torch.rand(64, 4, generator=torch.Generator().manual_seed(0))
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            load_kernels(device_values := values.to(device))
            for self_test in _SELF_TESTS:
                expected, actual = self_test(values), self_test(device_values).cpu()
                if not (actual - expected).abs().max() <= SELF_TEST_TOLERANCE * expected.abs().max():
                    return f"the result of {self_test.__name__} differs from the CPU's"
    except Exception as error:  # Warp raises a plain Exception when a module fails to load.
        return str(error).partition("\n")[0] or type(error).__name__
    return ""


@cache
def _log_fallback(reason: str) -> None:
    logging.getLogger("h3dnet").warning("device=auto uses the CPU, as CUDA failed its self-test (%s).", reason)


@contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """Limit threads to the CPU quota. On CUDA, enable deterministic algorithms and synchronised timing."""
    with limit_threads_to_quota():
        if device.type != "cuda":
            yield
            return
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch.use_deterministic_algorithms(True, warn_only=was_warn_only or not was_deterministic)
        token = _ACTIVE_CUDA_DEVICE.set(device)
        try:
            yield
        except torch.OutOfMemoryError as error:
            hint = "set device=cpu, or select fewer views with views="
            raise InputError(f"CUDA out of memory on device={device}: {hint}.") from error
        finally:
            _ACTIVE_CUDA_DEVICE.reset(token)
            torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)


def synchronise_device() -> None:
    if device := _ACTIVE_CUDA_DEVICE.get():
        torch.cuda.synchronize(device)


def get_fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively (matmul is then several times faster), else float32."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= AMPERE_CAPABILITY  # Older GPUs emulate bfloat16.
    else:
        is_native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if is_native else torch.float32


def use_reduced_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=get_fast_dtype(device) == torch.bfloat16)
