"""Repetition, presence and frequency penalties, applied only to the tokens that have occurred."""

from array import array
from collections.abc import Iterable
from copy import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trunkline.protocol.request import SamplingParams
from trunkline.worker.device_transfer import copy_to_device


class TokenCounts:
    """The distinct tokens of a sequence, and how often each was generated.

    The repetition penalty covers the prompt too, as in transformers; the other two count generated tokens.
    """

    def __init__(self, prompt: array, params: SamplingParams) -> None:
        self.penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        self.tokens = array("i", set(prompt) if params.repetition_penalty != 1 else ())
        self.counts = array("f", [0]) * len(self.tokens)
        self._token_indices = {token: index for index, token in enumerate(self.tokens)}
        self._counted_length = 0

    @staticmethod
    def has_penalties(params: SamplingParams) -> bool:
        return bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)

    def update_counts(self, output_tokens: list[int], end: int) -> None:
        self._add_tokens(output_tokens[self._counted_length : end])
        self._counted_length = max(self._counted_length, end)

    def copy_with_token(self, token: int) -> Self:
        """Return the counts after one more `token`, which may still be rejected."""
        other = copy(self)
        other.tokens, other.counts, other._token_indices = self.tokens[:], self.counts[:], self._token_indices.copy()
        other._add_tokens([token])
        return other

    def _add_tokens(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if token not in self._token_indices:
                self._token_indices[token] = len(self.tokens)
                self.tokens.append(token)
                self.counts.append(0)
            self.counts[self._token_indices[token]] += 1


def _penalize_logits(logits: Tensor, counts: Tensor, penalties: Tensor) -> Tensor:
    repetition, presence, frequency = penalties.unbind(1)
    return (
        torch.where(logits > 0, logits / repetition, logits * repetition) - presence * (counts > 0) - frequency * counts
    )


def apply_penalties(logits: Tensor, rows: list[tuple[int, TokenCounts, bool]], last_tokens: Tensor) -> None:
    """Penalize `logits` in place. A row's last token may not be on the host yet, so it is counted on the device.

    Each of `rows` is a row index, the counts before the row's last token, and whether that token was generated.
    """
    device, flat_logits = logits.device, logits.view(-1)
    row_indices, histories, last_is_generated = zip(*rows, strict=True)
    row_ids = copy_to_device(np.array(row_indices), device)
    penalties = copy_to_device(np.array([history.penalties for history in histories], np.float32), device)
    last_counts = copy_to_device(np.array(last_is_generated, np.float32), device)
    row_of_token = copy_to_device(
        np.repeat(np.arange(len(rows), dtype=np.int32), [len(h.tokens) for h in histories]), device
    )
    tokens = copy_to_device(np.concatenate([np.array(history.tokens, np.int32) for history in histories]), device)
    counts = copy_to_device(np.concatenate([np.array(history.counts, np.float32) for history in histories]), device)

    row_starts = row_ids * logits.shape[1]
    last_offsets, seen_offsets = row_starts + last_tokens[row_ids], row_starts[row_of_token] + tokens
    seen_logits = _penalize_logits(
        flat_logits[seen_offsets],
        counts + (seen_offsets == last_offsets[row_of_token]) * last_counts[row_of_token],
        penalties[row_of_token],
    )
    flat_logits[last_offsets] = _penalize_logits(flat_logits[last_offsets], last_counts, penalties)
    # This write comes second, so that a last token that also occurred earlier gets its full count.
    flat_logits[seen_offsets] = seen_logits
