"""Tries one variant's candidates, and keeps the fastest that passes its checks."""

import logging
import time
from dataclasses import dataclass
from typing import Any

import torch
from triton.errors import TritonError
from triton.runtime.errors import OutOfResources

from trunkline.errors import StartupError
from trunkline.kernels.triton.launch import Launch
from trunkline.kernels.triton.ops import TritonOps
from trunkline.worker.autotune.kernel_checks import KernelMismatchError
from trunkline.worker.autotune.results_file import ResultsFile, Selection
from trunkline.worker.autotune.variants import Variant

logger = logging.getLogger(__name__)

# A later candidate must be faster by more than the noise of a measurement.
_MIN_GAIN = 0.995
_MAX_ERROR_CHARACTERS = 300
# A checked launch takes milliseconds.
_LAUNCH_TIMEOUT = 30


@dataclass
class Trial:
    variant: str
    candidate: str
    timing: list[float]
    error: str


def _run_with_timeout(ops: TritonOps, launch: Launch) -> None:
    launch.run(ops.gpu.supports_pdl, ops.overlaps_launches)
    if ops.device.type == "cuda":
        event, deadline = torch.cuda.current_stream().record_event(), time.monotonic() + _LAUNCH_TIMEOUT
        while not event.query():
            if time.monotonic() > deadline:
                raise TimeoutError(f"{launch.kernel.__name__} did not end within {_LAUNCH_TIMEOUT} s")


class Search:
    def __init__(self, ops: TritonOps, variant: Variant, results_file: ResultsFile) -> None:
        self.variant = variant
        self.selection: Selection | None = None
        self.trials: list[Trial] = []
        self._ops, self._results_file = ops, results_file
        self._best: Any = None
        crashed = results_file.load_crashes()
        self.candidates, self.fallbacks = (
            [candidate for candidate in group if self._describe(candidate) not in crashed]
            for group in (variant.candidates, variant.fallbacks)
        )

    def _describe(self, candidate: Any) -> str:
        return f"{self.variant.name} with {candidate!r}"

    def restore_selection(self) -> None:
        """Select the best candidate so far, or else the next one. Other variants' checks may launch it."""
        if self.selection:
            self.variant.select(self._best)
        elif untried := [*self.candidates, *self.fallbacks]:
            self.variant.select(untried[0])

    def try_candidate(self, candidate: Any, *, timed: bool) -> None:
        variant, timing, error = self.variant, [], ""
        variant.select(candidate)
        try:
            with self._ops.divert_launches(lambda launch: _run_with_timeout(self._ops, launch)):
                for check in variant.checks:
                    check()
            timing = variant.measure() if variant.measure and timed else []
        except torch.OutOfMemoryError as exception:
            raise StartupError(f"The self-test of {variant.name} ran out of GPU memory: {exception}") from exception
        except (TimeoutError, torch.AcceleratorError) as exception:
            # Nothing else can run in this process after a device fault or a hang.
            self._results_file.record_crash(self._describe(candidate))
            raise StartupError(
                f"The self-test of {self._describe(candidate)} crashed the GPU: {exception}. "
                "Start again, and that kernel will be skipped."
            ) from exception
        except OutOfResources as exception:
            error = str(exception)
        # Triton reports a failed compiler pass as a plain RuntimeError, and PyTorch an unsupported FP8 product as a
        # ValueError.
        except (KernelMismatchError, TritonError, RuntimeError, ValueError) as exception:
            error = str(exception).strip()[-_MAX_ERROR_CHARACTERS:] or type(exception).__name__
            logger.warning("%s failed the self-test and will not be used: %s", self._describe(candidate), error)
        self.trials.append(Trial(variant.name, repr(candidate), timing, error))
        if not error and (not self.selection or (timing and timing[0] < _MIN_GAIN * self.selection.timing[0])):
            self._best, self.selection = candidate, Selection(repr(candidate), timing, candidate in variant.fallbacks)
        self.restore_selection()
