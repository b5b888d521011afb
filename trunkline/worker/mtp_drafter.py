"""Runs the MTP head: after every step to keep its KV complete, and before a step to draft tokens."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import numpy as np
from torch import Tensor

from trunkline.scheduler.cache.radix_tree import TOKEN_TYPE
from trunkline.scheduler.sequence import ScheduledChunk, SchedulerOutput
from trunkline.worker.device_transfer import copy_to_device
from trunkline.worker.input_buffers import BatchShape, InputBuffers, Padding, Program


def _make_head_shape(model_shape: BatchShape) -> BatchShape:
    return BatchShape(model_shape.row_count, 0, None, model_shape.group_item_counts, program=Program.MTP_HEAD)


class MtpDrafter:
    def __init__(
        self,
        inputs: InputBuffers,
        logits: Tensor,
        run_program: Callable[[BatchShape, bool], None],
        get_padding: Callable[[int, int], Padding | None],
    ) -> None:
        """`run_program(shape, is_padded)` runs prepared inputs on every rank."""
        self._inputs, self._logits, self._run_program, self._get_padding = inputs, logits, run_program, get_padding
        self._last_chunks: dict[int, tuple[int, ScheduledChunk]] = {}
        """The first row and the chunk of each sequence in the last step."""

    def process_step(self, step: SchedulerOutput, shape: BatchShape, samples: Tensor, *, is_padded: bool) -> None:
        """Run the head on the rows of `step`, which has just sampled `samples` on the device.

        An accepted row's next token is its sample, so the head's KV is right whichever rows turn out to be accepted.
        """
        chunks = step.chunks
        row_starts = [0, *accumulate(chunk.num_tokens for chunk in chunks)]
        self._last_chunks = {chunk.sequence_id: (row, chunk) for chunk, row in zip(chunks, row_starts, strict=False)}
        if step.draft_row_count:
            self._inputs.tokens[: len(samples)] = samples.clamp(min=0)
        else:
            next_tokens = np.zeros(row_starts[-1], np.int32)
            for chunk, row in zip(chunks, row_starts, strict=False):
                next_tokens[row : row + len(chunk.tokens[1:])] = chunk.tokens[1:]
            self._inputs.write_tokens(next_tokens)
            if sampled := [(row_starts[index + 1] - 1, index) for index, c in enumerate(chunks) if c.is_sampled]:
                rows, indices = copy_to_device(np.array(sampled).T.copy(), samples.device)
                self._inputs.tokens.index_copy_(0, rows, samples.index_select(0, indices).clamp_(min=0))
        self._run_program(_make_head_shape(shape), is_padded)

    def can_draft(self, chunk: ScheduledChunk) -> bool:
        """Return whether `chunk` is in the last step or continues it, so that the head's output for it is kept."""
        _, last_chunk = self._last_chunks.get(chunk.sequence_id, (0, None))
        return last_chunk is not None and 0 <= chunk.start - last_chunk.start <= last_chunk.num_tokens

    def draft_tokens(self, chunks: list[ScheduledChunk], lengths: list[int]) -> list[list[int]]:
        """Return `lengths[i]` tokens to follow the one token of `chunks[i]`, whose block must have slots for them.

        `lengths` must be in descending order, so that the chunks which need another token are always the first rows.
        """
        drafts: list[list[int]] = [[] for _ in chunks]
        rows = []
        for chunk in chunks:
            first_row, last_chunk = self._last_chunks[chunk.sequence_id]
            rows.append(first_row + chunk.start - 1 - last_chunk.start)
        self._last_chunks = {}
        for depth in range(lengths[0]):
            if depth:
                rows = [row for row, length in enumerate(lengths) if length > depth]
                head_chunks = [
                    replace(chunk, start=chunk.start + depth - 1, tokens=array(TOKEN_TYPE, draft[-1:]))
                    for chunk, draft in zip(chunks[: len(rows)], drafts, strict=False)
                ]
                padding = self._get_padding(len(rows), len(rows))
                shape = self._inputs.prepare_inputs(head_chunks, padding=padding)
                self._run_program(_make_head_shape(shape), padding is not None)
            padding = self._get_padding(len(rows), len(rows))
            self._run_program(self._inputs.prepare_head_logits(rows, padding), padding is not None)
            for draft, token in zip(drafts, self._logits[: len(rows)].argmax(1).tolist(), strict=False):
                draft.append(token)
        return drafts
