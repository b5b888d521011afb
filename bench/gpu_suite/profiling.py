"""Splits the device's time for a piece of work among its kernels."""

import re
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_LISTED_KERNELS = 12
_NAME_CHARACTERS = 48


def profile_kernels(run: Callable[[], object], repeats: int) -> dict[str, float]:
    """Return the microseconds by which each kernel extends one `run`, and the time when none runs.

    Dependent launches overlap, so a kernel is charged only from the end of the one before it.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            run()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    totals: Counter[str] = Counter()
    previous_end = min(kernel.time_range.start for kernel in kernels)
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
        start = max(previous_end, kernel.time_range.start)
        totals[re.sub(r"^void |at::native::", "", kernel.name)[:_NAME_CHARACTERS]] += kernel.time_range.end - start
        totals["idle"] += start - previous_end
        previous_end = kernel.time_range.end
    return {name: round(total / repeats, 1) for name, total in totals.most_common(_LISTED_KERNELS)}
