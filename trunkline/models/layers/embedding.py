"""Looks up tokens in an embedding table of which each rank holds a range of rows."""

import torch
from torch import Tensor

from trunkline.kernels.ops import ElementwiseFunction, Linear, Ops
from trunkline.models.collectives import Collectives


class ShardedEmbeddingLookup:
    def __init__(self, ops: Ops, collectives: Collectives, vocab_size: int, local_tokens: range, max_rows: int) -> None:
        self._ops, self._collectives = ops, collectives
        # These tables let the backends' row gather compute each token's local row, and whether this rank holds it.
        offsets = torch.arange(vocab_size, dtype=torch.int32, device=ops.device)[:, None] - local_tokens.start
        self._local_row_table = offsets.clamp(0, len(local_tokens) - 1)
        self._mask_table = (offsets == self._local_row_table).float()
        self._local_rows = self._local_row_table.new_zeros(max_rows, 1)
        self._mask = self._mask_table.new_zeros(max_rows, 1)

    def embed_tokens(self, token_ids: Tensor, embedding: Linear, out: Tensor) -> None:
        ops, local_rows, mask = self._ops, self._local_rows[: len(token_ids)], self._mask[: len(token_ids)]
        # In overlapped steps, the previous step's samples exist only on rank 0's device.
        self._collectives.broadcast(token_ids)
        ops.gather_rows(self._local_row_table, token_ids, local_rows)
        ops.gather_rows(self._mask_table, token_ids, mask)
        ops.embed_tokens(local_rows[:, 0], embedding, out)
        ops.apply_elementwise(ElementwiseFunction.IDENTITY, out, mask, None, out)
        self._collectives.all_reduce(out)
