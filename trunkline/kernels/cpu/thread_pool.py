"""Runs a program on several threads, without returning to Python between its kernels.

Threads claim a kernel's tasks from atomic counters, and start the next kernel once all tasks have completed. No worker
is required to participate, so a descheduled worker delays the others only by the task that it has claimed.
"""

import os
import threading
import weakref
from typing import Any

import numba
import numpy as np
import torch
from numba import types

from trunkline.kernels.allocator import allocate_empty
from trunkline.kernels.cpu.program import HEADER_WORDS, INSTRUCTION_WORDS
from trunkline.kernels.cpu.simd import CACHE_LINE, I64, as_pointer, call_native, define_primitive, read_words
from trunkline.kernels.cpu.target import inline_jit, key_cache_by_source

# The int64 at this offset of a thread's scratch memory is zero when the thread starts a kernel. With it, a task can
# record what it leaves in scratch memory for the thread's next task.
SCRATCH_TAG_OFFSET = 1 << 21
# A kernel's tasks are divided into at most this many partitions. Each thread starts with its home partition, so it
# processes the same rows in consecutive kernels. Transferring activations between cores takes longer than most kernels.
_MAX_PARTITIONS = 8
_SPINS_BEFORE_YIELD = 2000
# Indices of the int64 words in the shared state that workers poll.
_IS_RUNNING, _ACTIVE_WORKER_COUNT, _PROGRAM, _SHARED_STATE_WORDS = 0, 1, 2, 6

_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_read, _write = (
    types.ExternalFunction(name, types.int64(types.int32, types.int64, types.int64)) for name in ("read", "write")
)


@define_primitive(types.int64, types.int64, types.int64)
def _atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    """Add `amount` to the int64 at `address`, and return the previous value."""
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "seq_cst")


@define_primitive(types.int64, types.int64)
def _atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "seq_cst", 8, typ=I64)


@define_primitive(types.int64, types.int64, types.int64)
def _atomic_set_once(builder: Any, address: Any, value: Any) -> Any:
    """Store the positive `value` at `address` if that still holds zero. Return the value that `address` then holds."""
    previous = builder.extract_value(
        builder.cmpxchg(builder.inttoptr(address, I64.as_pointer()), I64(0), value, "acq_rel", "acquire"), 0
    )
    return builder.select(builder.icmp_signed("==", previous, I64(0)), value, previous)


@inline_jit
def _spin_until_equal(address: int, expected: int) -> None:
    spin_count = 0
    while _atomic_load(address) != expected:
        spin_count += 1
        if spin_count > _SPINS_BEFORE_YIELD:
            _sched_yield()


@inline_jit
def _execute_program(shared_state: int, home_partition: int, scratch: int) -> None:
    """Claim and run the tasks of each kernel in order.

    Each kernel has one cache line for its finished-task counter, and one for each partition's claimed-task counter.
    """
    program, instruction_count, counters, partition_count = read_words(shared_state + 8 * _PROGRAM, 4)
    for index in range(instruction_count):
        instruction = program + 8 * INSTRUCTION_WORDS * index
        finished_counter = counters + CACHE_LINE * (partition_count + 1) * index
        kernel, task_count, multiplier = read_words(instruction, HEADER_WORDS)
        if multiplier:
            # All threads use the first thread's count: a later kernel may overwrite the multiplier before a delayed
            # thread reads it.
            task_count = (
                _atomic_set_once(finished_counter + 8, task_count * as_pointer(multiplier, np.int32)[0] + 1) - 1
            )
        completed_count = as_pointer(scratch + SCRATCH_TAG_OFFSET, np.int64)[0] = 0
        for offset in range(partition_count):
            partition = (home_partition + offset) % partition_count
            claimed_counter = finished_counter + CACHE_LINE * (partition + 1)
            first = task_count * partition // partition_count
            end = task_count * (partition + 1) // partition_count
            task = first + _atomic_add(claimed_counter, 1)
            while task < end:
                call_native(kernel, (instruction + 8 * HEADER_WORDS, task, scratch))
                task, completed_count = first + _atomic_add(claimed_counter, 1), completed_count + 1
        _atomic_add(finished_counter, completed_count)
        _spin_until_equal(finished_counter, task_count)


@numba.njit(nogil=True, cache=True)
@key_cache_by_source
def _run_main_thread(shared_state: int, wakeup_fd: int, worker_count: int, scratch: int) -> None:
    _atomic_add(shared_state + 8 * _IS_RUNNING, 1)
    if worker_count:
        _write(wakeup_fd, scratch, worker_count)
    _execute_program(shared_state, 0, scratch)
    _atomic_add(shared_state + 8 * _IS_RUNNING, -1)
    # A delayed worker may still be reading the counters and the tensors.
    _spin_until_equal(shared_state + 8 * _ACTIVE_WORKER_COUNT, 0)


@numba.njit(nogil=True, cache=True)
@key_cache_by_source
def _run_worker_thread(shared_state: int, wakeup_fd: int, home_partition: int, scratch: int) -> None:
    """Run a program for each byte read from `wakeup_fd`, until EOF. Returning to Python would contend for the GIL."""
    while _read(wakeup_fd, scratch, 1):
        _atomic_add(shared_state + 8 * _ACTIVE_WORKER_COUNT, 1)
        if _atomic_load(shared_state + 8 * _IS_RUNNING):
            _execute_program(shared_state, home_partition, scratch)
        _atomic_add(shared_state + 8 * _ACTIVE_WORKER_COUNT, -1)


def _allocate_scratch() -> torch.Tensor:
    return allocate_empty((SCRATCH_TAG_OFFSET + 8,), torch.uint8, torch.device("cpu"))


def _enter_worker_thread(shared_state: np.ndarray, wakeup_fd: int, home_partition: int) -> None:
    scratch = _allocate_scratch()
    _run_worker_thread(shared_state.ctypes.data, wakeup_fd, home_partition, scratch.data_ptr())
    os.close(wakeup_fd)


class ThreadPool:
    """Runs programs on the calling thread and `thread_count - 1` worker threads."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count, self._partition_count = thread_count, min(thread_count, _MAX_PARTITIONS)
        self._shared_state = np.zeros(_SHARED_STATE_WORDS, np.int64)
        self._scratch = _allocate_scratch()
        read_fd, self._wakeup_fd = os.pipe()
        weakref.finalize(self, os.close, self._wakeup_fd).atexit = False
        _run_worker_thread.compile((numba.int64,) * 4)
        for rank in range(1, thread_count):
            arguments = (self._shared_state, os.dup(read_fd), rank * self._partition_count // thread_count)
            threading.Thread(target=_enter_worker_thread, args=arguments, name="trunkline-kernel", daemon=True).start()
        os.close(read_fd)

    def run_program(self, program: np.ndarray) -> None:
        counters = np.zeros(CACHE_LINE * (len(program) * (self._partition_count + 1) + 1), np.uint8)
        counters_address = -(-counters.ctypes.data // CACHE_LINE) * CACHE_LINE
        self._shared_state[_PROGRAM:] = program.ctypes.data, len(program), counters_address, self._partition_count
        _run_main_thread(
            self._shared_state.ctypes.data, self._wakeup_fd, self.thread_count - 1, self._scratch.data_ptr()
        )
