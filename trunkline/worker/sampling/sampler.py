"""Samples the next token of every chunk in one batch, on the device.

In a step with drafts, every row is sampled exactly as a plain step at its position would be: with the same seed, and
with the penalties and grammar state after the draft tokens before it.
"""

import hashlib
import secrets
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.kernels.ops import Ops, SamplingMetadata
from trunkline.protocol.request import GREEDY_TEMPERATURE_THRESHOLD, SamplingParams
from trunkline.scheduler.sequence import NO_SAMPLE, ScheduledChunk
from trunkline.worker.attention.partitioner import expand_counts
from trunkline.worker.device_transfer import copy_to_device
from trunkline.worker.input_buffers import get_last_row_indices
from trunkline.worker.sampling.grammar_matcher import GrammarMatcher
from trunkline.worker.sampling.logprobs import PendingLogprobs
from trunkline.worker.sampling.penalties import TokenCounts, apply_penalties

# The bias is finite, so that a grammar that allows only a stop token still ends.
_EARLY_STOP_BIAS = -1e9


class SamplingState:
    """One sequence's resolved sampling parameters, precomputed for use in every step."""

    __slots__ = (
        "early_stop_bias",
        "logit_bias",
        "matcher",
        "output_tokens",
        "params",
        "prompt",
        "seed",
        "settings",
        "token_counts",
        "uses_fast_path",
    )

    def __init__(
        self,
        prompt: array,
        params: SamplingParams,
        choice_index: int,
        vocab_size: int,
        matcher: GrammarMatcher | None = None,
        stop_tokens: Collection[int] = (),
    ) -> None:
        self.prompt, self.params, self.matcher = prompt, params, matcher
        self.output_tokens: list[int] = []
        """The engine appends each token as it commits it."""
        temperature, top_k = params.temperature or 0, params.top_k or 0
        is_greedy = temperature < GREEDY_TEMPERATURE_THRESHOLD or top_k == 1 or params.top_p == 0
        settings = (
            0 if is_greedy else temperature,
            top_k if 0 < top_k < vocab_size else 0,
            params.top_p,
            params.min_p,
        )
        self.settings = np.array(settings, np.float32).tobytes()
        seed = secrets.randbits(64) if params.seed is None else params.seed
        self.seed = int.from_bytes(hashlib.blake2b(f"{seed}:{choice_index}".encode(), digest_size=8).digest())
        self.token_counts = TokenCounts(prompt, params) if TokenCounts.has_penalties(params) else None
        bias_tokens, bias_values = params.logit_bias_arrays
        self.logit_bias = np.frombuffer(bias_tokens, np.int64), np.frombuffer(bias_values, np.float32)
        self.early_stop_bias = (
            np.array(list(stop_tokens), np.int64),
            np.full(len(stop_tokens), _EARLY_STOP_BIAS, np.float32),
        )
        """It applies to the first `params.min_tokens` output tokens."""
        self.uses_fast_path = (
            not (self.token_counts or matcher or params.logit_bias or params.min_tokens) and params.logprobs is None
        )


@dataclass(frozen=True)
class SamplerOutput:
    tokens: Tensor
    logprob_rows: list[int]
    logprobs: PendingLogprobs | None


class _SampledChunk(NamedTuple):
    rows: range
    """The chunk's rows of the logits: one for its last token, or one for each token if it has a draft."""
    chunk: ScheduledChunk
    state: SamplingState

    @property
    def output_index(self) -> int:
        """The index among the sequence's output tokens of the token that the first of `rows` samples."""
        return self.chunk.start + self.chunk.num_tokens - len(self.rows) + 1 - len(self.state.prompt)


def _derive_seeds(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return a seed per sequence and position, so that sampling is independent of batching and preemption."""
    x = (seeds + positions) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return (x >> np.uint64(32)).astype(np.uint32).view(np.int32)


def _iter_biases(sampled_chunks: list[_SampledChunk], vocab_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield indices into the flattened logits, each with the values to add there."""
    for sampled in sampled_chunks:
        state = sampled.state
        early_rows = sampled.rows[: max(0, state.params.min_tokens - sampled.output_index)]
        for rows, (tokens, values) in ((sampled.rows, state.logit_bias), (early_rows, state.early_stop_bias)):
            if len(tokens):
                yield from ((row * vocab_size + tokens, values) for row in rows)


def _iter_penalized_rows(sampled_chunks: list[_SampledChunk]) -> Iterator[tuple[int, TokenCounts, bool]]:
    for sampled in sampled_chunks:
        if counts := sampled.state.token_counts:
            counts.update_counts(sampled.state.output_tokens, max(0, sampled.output_index - 1))
            yield sampled.rows[0], counts, sampled.output_index > 0
            for row, previous_token in zip(sampled.rows[1:], sampled.chunk.tokens, strict=False):
                counts = counts.copy_with_token(previous_token)
                yield row, counts, True


def _fill_grammar_bitmasks(
    masks: np.ndarray, sampled: _SampledChunk, get_previous_tokens: Callable[[], list[int]]
) -> None:
    rows, chunk, state = sampled
    matcher = state.matcher
    assert matcher
    matcher.accept_tokens(state.output_tokens[matcher.accepted_token_count :])
    if chunk.input_sample_index != NO_SAMPLE:
        matcher.accept_tokens([max(0, get_previous_tokens()[chunk.input_sample_index])])
    matcher.fill_bitmask(masks[0])
    if len(rows) > 1:
        with matcher.explore_draft():
            for token, mask in zip(chunk.tokens[1:], masks[1:], strict=True):
                # A token that the grammar forbids cannot be sampled, so the rows from there on are rejected.
                matcher.try_draft_token(token)
                matcher.fill_bitmask(mask)


def _apply_grammars(
    ops: Ops, logits: Tensor, constrained: list[_SampledChunk], get_previous_tokens: Callable[[], list[int]]
) -> None:
    rows = [row for sampled in constrained for row in sampled.rows]
    masks, start = np.empty((len(rows), -(-logits.shape[1] // 32)), np.int32), 0
    for sampled in constrained:
        _fill_grammar_bitmasks(masks[start : start + len(sampled.rows)], sampled, get_previous_tokens)
        start += len(sampled.rows)
    device = logits.device
    ops.mask_logits(logits, copy_to_device(np.array(rows, np.int32), device), copy_to_device(masks, device))


def sample_tokens(
    ops: Ops,
    logits: Tensor,
    chunks: list[ScheduledChunk],
    states: list[SamplingState],
    input_tokens: Tensor,
    get_previous_tokens: Callable[[], list[int]],
) -> SamplerOutput:
    """Sample one token per row of the fp32 `logits`, which is overwritten. It has a row per chunk, or else per token.

    `input_tokens` are the step's tokens. `get_previous_tokens` blocks until the previous step's samples are on the
    host, while the device runs this step's layers.
    """
    device, has_drafts = logits.device, len(logits) > len(chunks)
    settings = np.frombuffer(bytearray().join([state.settings for state in states]), np.float32).reshape(-1, 4)
    seeds = np.array([state.seed for state in states], np.uint64)
    row_starts: Sequence[int] = range(len(chunks) + 1)
    if has_drafts:
        counts = [chunk.num_tokens for chunk in chunks]
        chunk_of_row, rank = expand_counts(np.array(counts))
        settings, seeds, row_starts = settings[chunk_of_row], seeds[chunk_of_row], [0, *accumulate(counts)]
        positions = (np.array([chunk.start + 1 for chunk in chunks])[chunk_of_row] + rank).astype(np.uint64)
    else:
        positions = np.array([chunk.start + chunk.num_tokens for chunk in chunks], np.uint64)

    slow_path = [
        _SampledChunk(range(row_starts[index], row_starts[index + 1]), chunks[index], state)
        for index, state in enumerate(states)
        if not state.uses_fast_path and chunks[index].is_sampled
    ]
    logprob_rows = [row for rows, _, state in slow_path if state.params.logprobs is not None for row in rows]
    if logprob_rows:
        logprob_row_indices = copy_to_device(np.array(logprob_rows), device)
        log_softmax = logits.index_select(0, logprob_row_indices).log_softmax(1)

    if biased := list(_iter_biases(slow_path, logits.shape[1])):
        logits.view(-1).index_add_(
            0, *(copy_to_device(np.concatenate(part), device) for part in zip(*biased, strict=True))
        )
    if penalized := list(_iter_penalized_rows(slow_path)):
        last_tokens = input_tokens if has_drafts else input_tokens[copy_to_device(get_last_row_indices(chunks), device)]
        apply_penalties(logits, penalized, last_tokens)
    if constrained := [sampled for sampled in slow_path if sampled.state.matcher]:
        _apply_grammars(ops, logits, constrained, get_previous_tokens)

    metadata = SamplingMetadata(
        copy_to_device(settings, device), copy_to_device(_derive_seeds(seeds, positions), device)
    )
    tokens = torch.empty(len(logits), dtype=torch.int32, device=device)
    ops.sample_tokens(logits, metadata, tokens)

    if not logprob_rows:
        return SamplerOutput(tokens, [], None)
    top_count = max(sampled.state.params.logprobs or 0 for sampled in slow_path)
    return SamplerOutput(
        tokens, logprob_rows, PendingLogprobs.from_log_softmax(log_softmax, tokens[logprob_row_indices], top_count)
    )
