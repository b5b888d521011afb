"""Times device work the way the engine runs it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from trunkline.kernels.ops import Ops
from trunkline.worker.cuda_graphs import capture_graph

# Work is repeated over at least this much distinct memory, so that the last-level cache cannot serve it.
CACHE_FLUSH_BYTES = 256 << 20
_SAMPLE_COUNT = 5
_SAMPLE_SECONDS = 0.002


@dataclass(frozen=True)
class Timing:
    seconds: float
    """The median sample."""
    spread: float
    """The interquartile range, as a share of the median."""


def _measure_mean_seconds(run: Callable[[], object], repeat_count: int, device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(repeat_count):
            run()
        return (time.perf_counter() - start) / repeat_count
    start_event, end_event = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # One run ahead of the first event keeps the host's launch latency out of the time.
    run()
    start_event.record()
    for _ in range(repeat_count):
        run()
    end_event.record()
    end_event.synchronize()
    return start_event.elapsed_time(end_event) / 1e3 / repeat_count


def measure_callable(run: Callable[[], object], device: torch.device, call_count: int = 1) -> Timing:
    """Return the time of one of the `call_count` calls that `run` makes. A GPU replays them as a graph."""
    # Kernels compile and libraries allocate on first use, neither of which a capture allows.
    run()
    run = capture_graph(run) if device.type == "cuda" else run
    single_run_seconds = _measure_mean_seconds(run, 1, device)
    samples = [
        _measure_mean_seconds(run, max(1, round(_SAMPLE_SECONDS / single_run_seconds)), device) / call_count
        for _ in range(_SAMPLE_COUNT)
    ]
    low, median, high = statistics.quantiles(samples)
    return Timing(median, (high - low) / median)


def repeat_calls(launch_call: Callable[[int], object], call_count: int) -> Callable[[], None]:
    def run_calls() -> None:
        for index in range(call_count):
            launch_call(index)

    return run_calls


def measure_ops(ops: Ops, launch_call: Callable[[int], object], call_count: int) -> Timing:
    return measure_callable(ops.record_step(repeat_calls(launch_call, call_count)), ops.device, call_count)
