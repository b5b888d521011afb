"""Runs a step's `ReuseWork` on every rank. The work is done once for each request, so it uses plain PyTorch."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.kv_cache import KVCache
from trunkline.kernels.kv_layout import BLOCK_SIZE
from trunkline.models.decoder import Decoder
from trunkline.models.layers.rotary_embedding import build_rope_table
from trunkline.scheduler.sequence import QueryProbe, RunCopy
from trunkline.worker.device_transfer import copy_to_device
from trunkline.worker.input_buffers import BatchShape, InputBuffers
from trunkline.worker.parallel.mirroring import mirrored
from trunkline.worker.reuse.kv_shift import shift_layer_kv
from trunkline.worker.reuse.relevance import count_unmeasured_layers, select_relevant_tokens, sum_attention
from trunkline.worker.reuse.token_access import ConsecutiveTokens, ScatteredTokens, Tokens

# The size limit of a temporary tensor. A CPU is fastest if it fits in the cache, and a GPU with few launches.
_MAX_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 24}


class _PackedRun(NamedTuple):
    """A `RunCopy` that is hashable, as the arguments of a mirrored method must be."""

    source_blocks: bytes
    source_start: int
    target_start: int
    length: int


type _Transfer = tuple[Tokens, Tokens, Tensor]
"""Source tokens, target tokens, and the index of each token's run, or one index for all of them."""


def _unpack_blocks(blocks: bytes) -> np.ndarray:
    return np.frombuffer(blocks, np.int32).astype(np.int64)


def _iter_consecutive_transfers(block_table: bytes, runs: tuple[_PackedRun, ...], limit: int) -> Iterator[_Transfer]:
    def select_tokens(blocks: bytes, first_index: int, start: int, length: int) -> ConsecutiveTokens:
        indices = slice(start // BLOCK_SIZE - first_index, (start + length - 1) // BLOCK_SIZE + 1 - first_index)
        return ConsecutiveTokens(torch.from_numpy(_unpack_blocks(blocks)[indices]), start, length)

    for index, run in enumerate(runs):
        for offset in range(0, run.length, limit):
            length = min(limit, run.length - offset)
            source = select_tokens(run.source_blocks, run.source_start // BLOCK_SIZE, run.source_start + offset, length)
            yield source, select_tokens(block_table, 0, run.target_start + offset, length), torch.tensor([index])


def _iter_scattered_transfers(
    block_table: bytes, runs: tuple[_PackedRun, ...], limit: int, device: torch.device
) -> Iterator[_Transfer]:
    def locate_tokens(blocks: bytes, first_index: int, start: int, length: int) -> list[np.ndarray]:
        block_indices, offsets = np.divmod(np.arange(start, start + length), BLOCK_SIZE)
        return [_unpack_blocks(blocks)[block_indices - first_index], offsets, block_indices]

    fields_by_run = [
        np.stack([
            np.full(run.length, index),
            *locate_tokens(run.source_blocks, run.source_start // BLOCK_SIZE, run.source_start, run.length),
            *locate_tokens(block_table, 0, run.target_start, run.length),
        ])
        for index, run in enumerate(runs)
    ]  # fmt: skip
    for fields in copy_to_device(np.concatenate(fields_by_run, axis=1), device).split(limit, dim=1):
        yield ScatteredTokens(*fields[1:4]), ScatteredTokens(*fields[4:]), fields[0]


class ReuseRunner:
    def __init__(self, decoder: Decoder, cache: KVCache, inputs: InputBuffers) -> None:
        self._decoder, self._cache, self._inputs = decoder, cache, inputs
        self._specs = list(decoder.config.kv_layers.values())
        self._max_elements = _MAX_ELEMENTS[cache.device.type]
        self.select_indices: Callable[[Sequence[Tensor], int], Tensor] = select_relevant_tokens
        self.first_measured_layer = count_unmeasured_layers(len(self._specs))

    def copy_runs(self, block_table: array, runs: list[RunCopy]) -> None:
        packed_runs = tuple(_PackedRun(run.source_blocks.tobytes(), *run[1:]) for run in runs)
        self._copy_packed_runs(block_table.tobytes(), packed_runs)

    def select_tokens(self, probe: QueryProbe) -> list[int]:
        """Run the probe, wait for the device, and return the selected indices in ascending order."""
        chunk = probe.chunk
        shape = self._inputs.prepare_inputs([chunk])
        attention = self._measure_attention(shape, chunk.block_table.tobytes(), chunk.start + chunk.num_tokens)
        candidates = torch.cat([torch.arange(run.start, run.stop) for run in probe.runs])
        attention_by_run = attention.cpu()[candidates].split([len(run) for run in probe.runs])
        return sorted(candidates[self.select_indices(attention_by_run, probe.selection_count)].tolist())

    @mirrored
    def _copy_packed_runs(self, block_table: bytes, runs: tuple[_PackedRun, ...]) -> None:
        device, layout = self._cache.device, self._cache.layout
        distances = torch.tensor([run.target_start - run.source_start for run in runs])
        # The stored keys already have RoPE's attention scaling.
        rotations = {spec: build_rope_table(spec, distances, scaled=False).to(device) for spec in set(self._specs)}
        limit = max(BLOCK_SIZE, self._max_elements // (layout.num_kv_heads * layout.head_dim))
        transfers = (
            _iter_consecutive_transfers(block_table, runs, limit)
            if layout.tokens_innermost
            else _iter_scattered_transfers(block_table, runs, limit, device)
        )
        for source, target, run_indices in transfers:
            rope_rows = {spec: table[run_indices] for spec, table in rotations.items()}
            for spec, layer in zip(self._specs, self._cache.layers, strict=True):
                shift_layer_kv(layer, source, target, rope_rows[spec])

    @mirrored
    def _measure_attention(self, shape: BatchShape, block_table: bytes, token_count: int) -> Tensor:
        """Return the attention that the prepared rows give to each token, summed over the measured layers and ranks."""
        tokens = ConsecutiveTokens(copy_to_device(_unpack_blocks(block_table), self._cache.device), 0, token_count)
        attention = torch.zeros(token_count, device=self._cache.device)

        def add_layer_attention(index: int, queries: Tensor) -> None:
            if index >= self.first_measured_layer:
                layer, scale = self._cache.layers[index], self._specs[index].scale
                attention.add_(sum_attention(queries, layer, tokens, scale, self._max_elements))

        self._decoder.forward(self._inputs.get_forward_batch(shape), self._cache, add_layer_attention)
        self._decoder.collectives.all_reduce(attention)
        return attention
