"""Captures and replays CUDA graphs of padded steps.

The attention metadata is read from fixed buffers, so one graph serves every step with the same padded sizes and the
same non-empty launch groups, regardless of prefix sharing, split-KV or prefill.
"""

import gc
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from trunkline.worker.input_buffers import BatchShape, Padding
from trunkline.worker.memory_plan import BatchLimits

StepFunction = Callable[[], None]

# Above this row count, a step's device time is several times its launch overhead, so a graph gains little.
_MAX_ROWS = 2048
# Bounds the device memory that the driver keeps for graphs.
_MAX_GRAPHS = 160
# The LM head takes about the same time for any row count up to 64, so prefill steps need few sample buckets.
_SAMPLE_BUCKETS = (8, 64)


def list_row_buckets(max_rows: int) -> list[int]:
    """Return the padded row counts. Padding adds at most seven rows or one eighth of the step."""
    sizes = [size for size in (1, 2, 4) if size < max_rows]
    size = 8
    while size < max_rows:
        sizes.append(size)
        size += max(8, (1 << size.bit_length() - 1) // 8)
    return [*sizes, max_rows]


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    # PyTorch reuses streams. The offload tiers use the default-priority pool, so they never get this one.
    stream = torch.cuda.Stream(device_index, priority=-1)
    # cuBLAS allocates a workspace for each stream on first use, which must not come from a graph's pool.
    with torch.cuda.stream(stream):
        x = torch.zeros(16, 16, dtype=torch.float16, device=device_index)
        torch.addmm(x[0], x @ x, x)
    return stream


def capture_graph(run: Callable[[], object], memory_pool: Any = None) -> StepFunction:
    """Capture `run` without executing it. Its kernels must have been compiled.

    Unlike `torch.cuda.graph`, this does not synchronize the device, and the offload threads can continue to copy.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_get_capture_stream(torch.cuda.current_device())):
        graph.capture_begin(pool=memory_pool, capture_error_mode="thread_local")
        # Collecting another engine's graph would invalidate the capture.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            run()
        finally:
            graph.capture_end()
            if was_collecting:
                gc.enable()
    return graph.replay


def _create_memory_pool(device: torch.device) -> Any:
    return torch.cuda.graph_pool_handle() if device.type == "cuda" else None


class CudaGraphRunner:
    """Runs padded steps as CUDA graphs. Without a GPU it runs them eagerly, so that tests cover the padding."""

    def __init__(
        self, limits: BatchLimits, device: torch.device, get_step: Callable[[BatchShape], StepFunction]
    ) -> None:
        """Use `get_step(shape)` to obtain the function that runs a prepared step of that shape."""
        self._max_samples = limits.max_logit_rows
        self.decode_buckets = list_row_buckets(self._max_samples)
        self._row_buckets = list_row_buckets(min(limits.max_rows, _MAX_ROWS))
        self._get_step = get_step
        self._replays: OrderedDict[BatchShape, StepFunction] = OrderedDict()
        self._memory_pool = _create_memory_pool(device)
        self.is_capturing = self._memory_pool is not None
        self.max_rows = self._row_buckets[-1]

    def get_padding(self, row_count: int, sample_count: int) -> Padding | None:
        """Return `None` for a step that is too large for a graph."""
        buckets = self.decode_buckets if row_count == sample_count else self._row_buckets
        if row_count > buckets[-1]:
            return None
        rows = buckets[bisect_left(buckets, row_count)]
        if row_count == sample_count:
            return Padding(rows, rows)
        return Padding(rows, min(rows, self._max_samples, *(size for size in _SAMPLE_BUCKETS if size >= sample_count)))

    def run_step(self, shape: BatchShape) -> None:
        """Replay the graph of `shape`, or run the step eagerly if there is none yet."""
        if replay := self._replays.get(shape):
            self._replays.move_to_end(shape)
            replay()
        else:
            self._get_step(shape)()

    def needs_capture(self, shape: BatchShape) -> bool:
        return self.is_capturing and shape not in self._replays

    def capture_step(self, shape: BatchShape) -> None:
        if self.needs_capture(shape):
            self._replays[shape] = capture_graph(self._get_step(shape), self._memory_pool)
            if len(self._replays) > _MAX_GRAPHS:
                self._replays.popitem(last=False)
