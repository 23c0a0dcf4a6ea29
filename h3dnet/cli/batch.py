"""Runs a directory of scenes without a Hydra launcher. A crashed worker process fails only its current job."""

import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any
from unittest.mock import patch

from threadpoolctl import threadpool_limits

from h3dnet.cli.jobs import SWEEP_FAILURE, JobRunner, plan_sweep
from h3dnet.cli.process import THREAD_VARIABLES
from h3dnet.errors import H3DNetError
from h3dnet.runs.cpu_quota import get_thread_count

MAX_WORKERS = 2
"""Two processes use the CPU better than one. Memory use grows with the worker count."""
START_METHOD = "fork" if sys.platform == "linux" and "torch" not in sys.modules else "spawn"
"""A forked worker inherits the imported modules. Forking is safe only before torch starts threads or uses CUDA."""


class Worker:
    def __init__(self, runner: JobRunner, thread_count: int) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.connection, child_connection = context.Pipe()
        arguments = (runner, child_connection, self.connection, thread_count)
        self.process = context.Process(target=_serve_jobs, args=arguments, daemon=True)
        self.process.start()
        child_connection.close()

    def submit_job(self, index: int, job: Any) -> None:
        self.job = job
        with suppress(OSError):  # A dead worker is detected by the next recv().
            self.connection.send((job, index))

    def stop_process(self) -> None:
        self.process.terminate()
        self.process.join()
        self.connection.close()


def run_batch(command: str, overrides: Sequence[str], is_parallel: bool) -> list[Any]:
    """Run all jobs and return them. Raise H3DNetError at the end if any job failed."""
    if is_parallel and (thread_count := get_thread_count() // MAX_WORKERS):
        with patch.dict(os.environ, OMP_NUM_THREADS="1"):  # Thread pools are not fork-safe.
            runner, jobs = plan_sweep(command, overrides)
        succeeded = _run_in_workers(runner, jobs, thread_count)
    else:
        runner, jobs = plan_sweep(command, overrides)
        runner.mark_jobs_waiting(jobs)
        succeeded = [_try_run_job(runner, job, index) for index, job in enumerate(jobs)]
    if not all(succeeded):
        raise H3DNetError(SWEEP_FAILURE)
    return jobs


def _try_run_job(runner: JobRunner, job: Any, index: int) -> bool:
    try:
        runner.run_job(job, index)
    except H3DNetError:  # run_job has recorded and printed the error.
        return False
    return True


def _run_in_workers(runner: JobRunner, jobs: Sequence[Any], thread_count: int) -> list[bool]:
    """Return a success flag per job, in order of completion."""
    pending, workers, succeeded = deque(enumerate(jobs)), list[Worker](), list[bool]()

    def start_next_job(worker: Worker | None = None) -> None:
        workers.append(worker := worker or Worker(runner, thread_count))
        worker.submit_job(*pending.popleft())

    try:
        for job in jobs[:MAX_WORKERS]:
            runner.mark_jobs_waiting([job])
            start_next_job()
        runner.mark_jobs_waiting(jobs[MAX_WORKERS:])
        while workers:
            ready = wait([worker.connection for worker in workers])
            workers.remove(worker := next(worker for worker in workers if worker.connection in ready))
            try:
                succeeded.append(worker.connection.recv())
            except (EOFError, OSError):
                worker.stop_process()
                error = H3DNetError(f"The worker crashed or was killed (exit code {worker.process.exitcode}).")
                runner.record_failure(worker.job, error)
                succeeded.append(False)
            if pending:
                start_next_job(worker if worker.process.is_alive() else None)
            else:
                worker.stop_process()
    finally:
        for worker in workers:
            worker.stop_process()
    return succeeded


def _serve_jobs(runner: JobRunner, connection: Any, parent_connection: Any, thread_count: int) -> None:
    """Receive jobs and send back a success flag for each, until the parent terminates this process or exits."""
    parent_connection.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Stack unwinding deletes the staged files.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(thread_count)))
    if torch := sys.modules.get("torch"):  # Otherwise torch reads THREAD_VARIABLES on import.
        torch.set_num_threads(thread_count)
    threadpool_limits(thread_count, user_api="blas")
    with suppress(EOFError, BrokenPipeError):
        while True:
            connection.send(_try_run_job(runner, *connection.recv()))
