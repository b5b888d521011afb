"""A kernel launch as a value, so that the same one can be run or only compiled.

Every kernel takes the constant `PDL` (programmatic dependent launch, sm_90 and later). With it, a kernel starts while
its predecessor still runs, so every program must call `wait_for_predecessor` before it reads an activation or writes
anything. Weights and staged indices may be read earlier.
"""

from dataclasses import dataclass, field
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def release_successor(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_predecessor(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def begin_kernel(PDL: tl.constexpr) -> None:
    """The prologue of a kernel that has nothing to do before its inputs are ready."""
    release_successor(PDL)
    wait_for_predecessor(PDL)


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any] = field(default_factory=dict)
    warps: int = 4
    stages: int = 1
    max_registers: int | None = None

    def get_options(self, overlap: bool) -> dict[str, Any]:
        # Fused multiply-adds are requested by name because Triton's default is changing.
        return {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.max_registers,
            "enable_fp_fusion": True,
            "launch_pdl": overlap,
        }

    def run(self, pdl: bool, overlap: bool, *, compile_only: bool = False) -> Any:
        """`pdl` compiles the instructions in, and `overlap` lets the launch start before its predecessor ends."""
        options = self.get_options(overlap)
        return self.kernel.run(
            *self.arguments, grid=self.grid, warmup=compile_only, **self.constants, PDL=pdl, **options
        )
