"""Tasks, the thread pool and torch's thread count."""

import threading

import pytest
import torch

import h3dnet
from h3dnet.runs.threads import Task, get_worker_count, parallel_map, use_thread_pool, use_torch_threads
from tests.shapes import load_coarse_method

CPU = torch.device("cpu")


@pytest.fixture
def two_threads():
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_count)


def test_tasks_run_concurrently_and_can_be_nested(two_threads):
    barrier = threading.Barrier(2, timeout=60)

    def run_task(value):
        barrier.wait()
        return sum(parallel_map(abs, [value, -1])), torch.is_grad_enabled(), torch.get_num_threads()

    with use_thread_pool(CPU), torch.no_grad():
        assert parallel_map(run_task, [1, 2]) == [(2, False, 1), (3, False, 1)]


def test_thread_count_is_restored_after_task_error(two_threads):
    with pytest.raises(ZeroDivisionError), use_thread_pool(CPU):
        with use_torch_threads():
            assert (torch.get_num_threads(), get_worker_count()) == (2, 1)
        Task(divmod, 1, 0).get_result()
    assert (torch.get_num_threads(), get_worker_count()) == (2, 1)


def test_mesh_is_independent_of_thread_count(two_threads, demo_scene):
    parallel_mesh = h3dnet.reconstruct(demo_scene, load_coarse_method(), steps=5, cell_mm=4).mesh
    torch.set_num_threads(1)
    serial_mesh = h3dnet.reconstruct(demo_scene, load_coarse_method(), steps=5, cell_mm=4).mesh
    assert parallel_mesh.vertices.tobytes() == serial_mesh.vertices.tobytes()
