"""Copies blocks between the pool and flat host buffers, in their stored format.

A block's record is the concatenation of its slices of the pool's tensors. The record of a prefix's first block
continues with its unquantized slot. With tensor parallelism, it is the concatenation of the ranks' records.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.kv_cache import KVCache
from trunkline.kernels.kv_layout import KVLayout
from trunkline.worker.parallel.block_transfers import TransferChannel
from trunkline.worker.parallel.mirroring import CallSender

_BATCH_BYTES = 16 << 20


class BlockLocation(NamedTuple):
    block: int
    unquantized_slot: int | None = None
    is_hybrid: bool = False


class GroupCache(NamedTuple):
    """The pools of all tensor-parallel ranks, as rank 0 reaches them."""

    layout: KVLayout
    """The combined layout of the ranks."""
    local_cache: KVCache
    sender: CallSender


OffloadedCache = KVCache | GroupCache


def _view_as_bytes(tensor: Tensor) -> Tensor:
    """Return a byte view of `tensor` with shape `[layers, blocks, bytes]`."""
    return (tensor if tensor.is_contiguous() else tensor.mT).flatten(2).view(torch.uint8)


class BlockCopier:
    """Copies blocks for a single thread. On a GPU it has its own stream, so steps do not wait for it."""

    def __init__(self, cache: OffloadedCache) -> None:
        self._layout = layout = cache.layout
        sender, cache = (cache.sender, cache.local_cache) if isinstance(cache, GroupCache) else (None, cache)
        pools = (cache.main_tensors, cache.unquantized_tensors, cache.hybrid_tensors)
        self._main_tensors, self._unquantized_tensors, self._hybrid_tensors = (
            [*map(_view_as_bytes, pool)] for pool in pools
        )
        self._stream = torch.cuda.Stream(cache.device) if cache.device.type == "cuda" else None
        self._max_block_bytes = max(layout.block_bytes, layout.hybrid_block_bytes)
        self.batch_size = max(1, _BATCH_BYTES // self._max_block_bytes)
        self._staging_bytes = layout.unquantized_block_bytes + self.batch_size * self._max_block_bytes
        self._rank_count = 1 + len(sender.connections) if sender else 1
        self._channel = TransferChannel(sender, self._staging_bytes) if sender else None

    @cached_property
    def _staging_buffer(self) -> Tensor:
        return torch.empty(self._staging_bytes, dtype=torch.uint8, pin_memory=self._stream is not None)

    def get_record_buffers(self, locations: list[BlockLocation]) -> list[np.ndarray]:
        """Return a staging buffer for each of `locations`. The next call reuses the memory."""
        layout = self._layout
        sizes = [
            layout.hybrid_block_bytes
            if location.is_hybrid
            else layout.get_record_bytes(location.unquantized_slot is None)
            for location in locations
        ]
        return [record.numpy() for record in self._staging_buffer[: sum(sizes)].split(sizes)]

    @contextmanager
    def use_copy_stream(self, after_event: torch.cuda.Event | None = None) -> Iterator[None]:
        """Run the enclosed copies after `after_event`, and wait for their completion on exit."""
        # After a read error the blocks are recomputed, and a copy still in flight would overwrite them.
        with ExitStack() as stack:
            if self._stream is not None:
                stack.callback(self._stream.synchronize)
                stack.enter_context(torch.cuda.stream(self._stream))
                if after_event is not None:
                    self._stream.wait_event(after_event)
            if self._channel:
                stack.callback(self._channel.flush_copies)
            yield

    def copy_to_host(self, location: BlockLocation, record: np.ndarray) -> None:
        for host_slice, pool_slice in self._iter_slice_pairs(location, record, is_to_device=False):
            host_slice.copy_(pool_slice, non_blocking=True)

    def copy_to_device(self, location: BlockLocation, record: np.ndarray) -> None:
        for host_slice, pool_slice in self._iter_slice_pairs(location, record, is_to_device=True):
            pool_slice.copy_(host_slice, non_blocking=True)

    def _iter_slice_pairs(
        self, location: BlockLocation, record: np.ndarray, *, is_to_device: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the slices of this rank's part of `record`, after queueing the copy of the followers' parts."""
        if self._channel:
            record, follower_parts = np.split(record, [len(record) // self._rank_count])
            self._channel.add_copy(location, follower_parts, is_to_device=is_to_device)
        pool_slices = [
            tensor[:, location.block] for tensor in (self._hybrid_tensors if location.is_hybrid else self._main_tensors)
        ]
        pool_slices += (
            []
            if location.unquantized_slot is None
            else [tensor[:, location.unquantized_slot] for tensor in self._unquantized_tensors]
        )
        for host_slice, pool_slice in zip(
            torch.from_numpy(record).split([x.numel() for x in pool_slices] or [0]), pool_slices, strict=False
        ):
            yield host_slice.view(pool_slice.shape), pool_slice
