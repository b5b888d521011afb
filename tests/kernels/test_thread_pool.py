"""Tests of the CPU thread pool, including thread counts above the number of cores."""

import gc
import threading

import pytest
import torch

from trunkline.kernels.cpu.ops import CpuOps
from trunkline.kernels.ops import ElementwiseFunction


@pytest.mark.parametrize("thread_count", [1, 2, 3, 11])
def test_every_task_runs_once_and_after_all_preceding_kernels(thread_count):
    ops, one = CpuOps(torch.float32, thread_count), torch.ones(1, 1)
    for row_count in (1, 2, 7, 100):
        counts, rotated = torch.zeros(row_count, 40), torch.zeros(row_count, 40)
        order = torch.arange(row_count, dtype=torch.int32).roll(1)

        def run_step(counts=counts, rotated=rotated, order=order):
            for _ in range(10):
                ops.apply_elementwise(ElementwiseFunction.IDENTITY, counts, one, one, counts)
                ops.gather_rows(counts, order, rotated)
                ops.apply_elementwise(ElementwiseFunction.IDENTITY, rotated, one, one, counts)

        replay = ops.record_step(run_step)
        for _ in range(200):
            replay()
        assert counts.unique().tolist() == [4000]


def test_worker_threads_exit_when_the_pool_is_collected():
    before = set(threading.enumerate())
    ops = CpuOps(torch.float32, 4)
    workers = set(threading.enumerate()) - before
    del ops
    gc.collect()
    for worker in workers:
        worker.join(20)
    assert len(workers) == 3 and not any(worker.is_alive() for worker in workers)
