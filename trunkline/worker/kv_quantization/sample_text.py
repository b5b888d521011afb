"""Runs a built-in text through the decoder on a small, separate KV cache."""

import math
from array import array
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from trunkline.kernels.kv_cache import KeyTransform, KVCache
from trunkline.kernels.kv_layout import BLOCK_SIZE, KVLayout
from trunkline.models.decoder import Decoder
from trunkline.scheduler.sequence import ScheduledChunk
from trunkline.worker.input_buffers import InputBuffers
from trunkline.worker.memory_plan import BatchLimits


def load_sample_tokens(file_name: str, token_count: int, tokenizer: Any | None, vocab_size: int) -> list[int]:
    if tokenizer is None:
        return torch.randint(vocab_size, (token_count,), generator=torch.Generator().manual_seed(token_count)).tolist()
    text = files(__package__).joinpath(file_name).read_text(encoding="utf-8")
    return [token for token in tokenizer.encode(text, verbose=False) if token < vocab_size][:token_count]


def prefill_tokens(
    decoder: Decoder,
    layout: KVLayout,
    limits: BatchLimits,
    tokens: list[int],
    transforms: list[KeyTransform] | None = None,
    query_hook: Callable[[int, Tensor], None] | None = None,
) -> tuple[KVCache, Tensor]:
    """Return a cache that holds `tokens` in consecutive blocks, and every position's final hidden state."""
    block_count = math.ceil(len(tokens) / BLOCK_SIZE)
    cache = KVCache(
        layout,
        block_count,
        block_count,
        decoder.ops.device,
        transforms,
        block_count if layout.window else layout.num_resume_blocks,
    )
    inputs = InputBuffers(decoder.ops, layout, decoder.config, limits, len(tokens))
    block_table = array("i", range(block_count))
    hidden_states = []
    for start in range(0, len(tokens), limits.max_rows):
        end = min(start + limits.max_rows, len(tokens))
        chunk = ScheduledChunk(
            0, start, end - start, array("i", tokens[start:end]), block_table, block_table, is_sampled=False
        )
        chunk.scored_positions, chunk.state_slot = range(start, end), 0
        chunk.unquantized_slots = (0, *range(start // BLOCK_SIZE, math.ceil(end / BLOCK_SIZE)))
        decoder.forward(inputs.get_forward_batch(inputs.prepare_inputs([chunk])), cache, query_hook)
        # Output row 0 is the chunk's last row, and the scored rows follow it.
        hidden_states.append(decoder.final_hidden_states[1 : 1 + chunk.num_tokens].clone())
    return cache, torch.cat(hidden_states)
