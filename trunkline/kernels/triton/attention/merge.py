"""Merges each row's partial attention results by their log-sum-exp, and undoes the values' rotation."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.kernels.ops import AttentionMetadata
from trunkline.kernels.triton.launch import Launch, begin_kernel
from trunkline.kernels.triton.rotation import apply_hadamard

# Few rows have many partials each, to be loaded side by side; many rows have one or two.
SMALL_BATCH_ROWS = 16


@triton.jit(do_not_specialize=["head_count"])
def _merge_kernel(
    row_starts: tl.tensor,
    row_entries: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    head_count: int,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    HEADS: tl.constexpr,
    ENTRIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    heads, channels = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, HEAD_DIM)
    first, end = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    begin_kernel(PDL)
    if not ROTATED and end - first == 1:
        # The attention kernel has written this row itself.
        return
    row_max = tl.full([HEADS], -1e30, tl.float32)
    row_sum = tl.zeros([HEADS], tl.float32)
    if sinks is not None:
        row_max, row_sum = tl.load(sinks + heads, mask=heads < head_count, other=0), row_sum + 1
    accumulator = tl.zeros([HEADS, HEAD_DIM], tl.float32)
    for start in range(first, end, ENTRIES):
        ranks = start + tl.arange(0, ENTRIES)
        sources = tl.load(row_entries + ranks, mask=ranks < end, other=0)[:, None] * head_count + heads[None, :]
        valid = (ranks < end)[:, None] & (heads < head_count)[None, :]
        lse = tl.load(partial_lse + sources, mask=valid, other=float("-inf"))
        offsets = sources.to(tl.int64)[:, :, None] * HEAD_DIM + channels[None, None, :]
        values = tl.load(partials + offsets, mask=valid[:, :, None], other=0)
        new_max = tl.maximum(row_max, tl.max(lse, 0))
        rescale_factor, weights = tl.exp2(row_max - new_max), tl.exp2(lse - new_max[None, :])
        row_max, row_sum = new_max, row_sum * rescale_factor + tl.sum(weights, 0)
        accumulator = accumulator * rescale_factor[:, None] + tl.sum(values * weights[:, :, None], 0)
    accumulator *= (1 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    if ROTATED:
        accumulator = apply_hadamard(accumulator, HEADS, HEAD_DIM)
    targets = (row * head_count + heads).to(tl.int64)[:, None] * HEAD_DIM + channels[None, :]
    tl.store(out + targets, accumulator, mask=(heads < head_count)[:, None])


def make_merge_launch(metadata: AttentionMetadata, rotated: bool, sinks: Tensor | None, out: Tensor) -> Launch:
    row_count, head_count, head_dim = out.shape
    heads, entries = (1, min(32, 8192 // head_dim)) if row_count <= SMALL_BATCH_ROWS else (8, 2)
    return Launch(
        _merge_kernel,
        (row_count, triton.cdiv(head_count, heads)),
        (
            metadata.row_starts,
            metadata.row_entries,
            metadata.partial_outputs,
            metadata.partial_lse,
            sinks,
            out,
            head_count,
        ),
        {"HEAD_DIM": head_dim, "ROTATED": rotated, "HEADS": heads, "ENTRIES": entries},
        warps=4,
    )
