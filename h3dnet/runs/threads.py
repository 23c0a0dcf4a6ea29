"""Thread-level parallelism. Torch, numpy and Warp kernels release the GIL during computation."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from h3dnet.runs.cpu_quota import read_cpu_quota

MAX_WORKERS = 4
"""Additional threads would only contend for the GIL."""
_WORKER_COUNT = ContextVar("worker_count", default=1)
_STDERR_LOCK = threading.Lock()


class Task[Result]:
    """A function call submitted to the thread pool. If it has not started by `get_result`, the caller runs it."""

    def __init__(self, function: Callable[..., Result], *arguments: Any) -> None:
        is_grad_enabled = torch.is_grad_enabled()

        def run_function() -> Result:
            with torch.set_grad_enabled(is_grad_enabled):
                return function(*arguments)

        self._function: Callable[[], Result] | None = run_function
        executor = _get_executor(get_worker_count() - 1, os.getpid()) if get_worker_count() > 1 else None
        self._future = executor.submit(copy_context().run, run_function) if executor else Future()

    def get_result(self) -> Result:
        run_function, self._function = self._function, None
        if run_function and self._future.cancel():
            self._future = Future()
            self._future.set_result(run_function())
        return self._future.result()


class Memo:
    """Thread-safe cache that computes the value of a key once, in the first thread that requests it."""

    def __init__(self) -> None:
        self._locks, self._values = dict[Hashable, threading.Lock](), dict[Hashable, Any]()

    def get_or_compute[Result](self, key: Hashable, factory: Callable[[], Result]) -> Result:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = factory()
        return self._values[key]


def get_worker_count() -> int:
    return min(_WORKER_COUNT.get(), MAX_WORKERS)


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    if len(items := list(items)) < 2 or get_worker_count() == 1:
        return list(map(function, items))
    tasks = [Task(function, item) for item in items]
    return [task.get_result() for task in reversed(tasks)][::-1]  # Pool threads start with the first task.


def use_thread_pool(device: torch.device) -> AbstractContextManager[None]:
    """Make torch single-threaded and use its thread count for `Task` workers, which suits small tensor operations.

    Every reduction runs on one thread, so results do not depend on the thread count. CUDA uses one worker.
    """
    return _set_thread_counts(1, max(_WORKER_COUNT.get(), torch.get_num_threads()) if device.type == "cpu" else 1)


def use_torch_threads() -> AbstractContextManager[None]:
    """Use all threads for torch's intra-op parallelism, which suits large networks."""
    return _set_thread_counts(max(_WORKER_COUNT.get(), torch.get_num_threads()), 1)


@contextmanager
def limit_threads_to_quota() -> Iterator[None]:
    """Cap torch's and BLAS's threads, which default to the host's core count, for the duration of the block."""
    if not (thread_count := read_cpu_quota()) or thread_count >= torch.get_num_threads():
        yield
        return
    with _set_thread_counts(thread_count, _WORKER_COUNT.get()), threadpool_limits(thread_count, user_api="blas"):
        yield


@contextmanager
def _set_thread_counts(torch_threads: int, worker_count: int) -> Iterator[None]:
    previous_threads, token = torch.get_num_threads(), _WORKER_COUNT.set(worker_count)
    torch.set_num_threads(torch_threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous_threads)
        _WORKER_COUNT.reset(token)


@cache
def _get_executor(thread_count: int, pid: int) -> ThreadPoolExecutor:
    """Return the cached executor. `pid` is in the cache key because a forked process inherits no threads."""
    return ThreadPoolExecutor(thread_count, f"h3dnet-{pid}", torch.set_num_threads, (1,))


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2 to os.devnull, for native libraries whose logging cannot be disabled."""
    with _STDERR_LOCK:
        stderr_fd, null_fd = os.dup(2), os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_fd, 2)
        try:
            yield
        finally:
            os.dup2(stderr_fd, 2)
            os.close(stderr_fd)
            os.close(null_fd)
