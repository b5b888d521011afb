"""Allocates the large tensors that every step reads: weights and the KV cache."""

import math

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 4096
_ARENA_BYTES = 64 << 20


def allocate_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized tensor. On a CPU, NumPy allocates it: its huge pages avoid a TLB miss every 4 KiB."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    byte_count = math.prod(shape) * dtype.itemsize
    raw = np.empty(byte_count + _ALIGNMENT, np.uint8)
    return torch.from_numpy(raw[-raw.ctypes.data % _ALIGNMENT :])[:byte_count].view(dtype).view(shape)


class Arena:
    """Allocates host tensors consecutively, so that small ones also get huge pages and prefetching spans tensors."""

    def __init__(self) -> None:
        self._free_bytes = torch.empty(0, dtype=torch.uint8)

    def allocate_bytes(self, byte_count: int) -> Tensor:
        aligned_bytes = math.ceil(byte_count / 64) * 64
        if aligned_bytes > len(self._free_bytes):
            self._free_bytes = allocate_empty((max(aligned_bytes, _ARENA_BYTES),), torch.uint8, torch.device("cpu"))
        allocation, self._free_bytes = self._free_bytes[:byte_count], self._free_bytes[aligned_bytes:]
        return allocation

    def copy_tensor(self, x: Tensor) -> Tensor:
        """Return a contiguous copy of `x` in the arena."""
        return self.allocate_bytes(x.nbytes).view(x.dtype).view(x.shape).copy_(x)
