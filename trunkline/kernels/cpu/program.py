"""A program is a list of kernels and their arguments, the CPU counterpart of a CUDA graph.

A kernel's signature is `kernel(arguments, task, scratch)`. Consecutive tasks should process consecutive rows.
"""

import struct
from collections.abc import Callable
from functools import partial
from itertools import groupby

import numpy as np
from torch import Tensor

from trunkline.kernels.cpu.target import compile_native

HEADER_WORDS, INSTRUCTION_WORDS = 3, 40

Argument = Tensor | int | float | None
Instruction = list[int]
Collective = Callable[[], None]


def _encode_argument(argument: Argument) -> int:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return struct.unpack("i", struct.pack("f", argument))[0]
    return argument or 0


def make_instruction(
    kernel: Callable[[int, int, int], None],
    task_count: int,
    *arguments: Argument,
    task_multiplier: Tensor | None = None,
) -> Instruction:
    """Encode `task_count` calls of `kernel`. At run time the count is multiplied by the int32 in `task_multiplier`.

    Tensors are passed by address, so they must outlive the instruction. Floats are passed as their fp32 bits.
    """
    words = [
        compile_native(kernel).address,
        task_count,
        _encode_argument(task_multiplier),
        *map(_encode_argument, arguments),
    ]
    return words + [0] * (INSTRUCTION_WORDS - len(words))


def link_step(
    recorded: list[Instruction | Collective], run_program: Callable[[np.ndarray], None]
) -> Callable[[], None]:
    """Return a function that runs `recorded`. A collective runs in Python, so it splits the step into programs."""
    segments: list[Callable[[], None]] = []
    for is_collective, items in groupby(recorded, callable):
        if is_collective:
            segments += [item for item in items if callable(item)]
        else:
            segments.append(partial(run_program, np.array([*items], np.int64)))

    def run_segments() -> None:
        for run_segment in segments:
            run_segment()

    return run_segments
