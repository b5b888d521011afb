"""The Hadamard transform that quantized caches apply to each head."""

import triton
import triton.language as tl


@triton.jit
def _apply_butterfly(x: tl.tensor, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    pairs = tl.reshape(x, (ROWS * HEAD_DIM // (2 * SPAN), 2, SPAN))
    # Each lane gets its partner's value from an integer sum, which is exact and moves nothing through memory.
    bits = pairs.to(tl.int32, bitcast=True)
    partners = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    is_first = tl.arange(0, 2)[None, :, None] == 0
    return tl.reshape(tl.where(is_first, partners + pairs, partners - pairs), (ROWS, HEAD_DIM))


@triton.jit
def apply_hadamard(x: tl.tensor, ROWS: tl.constexpr, HEAD_DIM: tl.constexpr) -> tl.tensor:
    """Apply the orthonormal transform along the last axis of fp32 `[ROWS, HEAD_DIM]`, for `HEAD_DIM` up to 512."""
    for level in tl.static_range(9):
        if 1 << level < HEAD_DIM:
            x = _apply_butterfly(x, ROWS, HEAD_DIM, 1 << level)
    return x * HEAD_DIM**-0.5
