"""How the attention loops read quantized KV without integer-to-float conversions.

A code that is moved into an fp16's mantissa is a subnormal number, exactly `code * CODE_UNIT`. Scales are applied to
the scores and the softmax weights, not to each element.
"""

import triton
import triton.language as tl

from trunkline.kernels.kv_layout import KEY_MEAN_PADDING_ROWS
from trunkline.kernels.triton.attention.items import PAGE_SIZE

CODE_UNIT = tl.constexpr(2.0**-24)
# A weight times a value's scale is multiplied in fp16. This factor keeps small products out of the subnormal range.
WEIGHT_SCALE = tl.constexpr(64.0)
# One matrix product gives the queries' scores against the key means of this many blocks.
MEAN_BLOCKS = tl.constexpr(KEY_MEAN_PADDING_ROWS // 2)


@triton.jit
def load_scales(scales: tl.tensor, pages: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return each key's stored scale and minimum. The 8-bit format stores no minimum."""
    pointers = scales + pages * (8 // BITS * PAGE_SIZE) + tl.arange(0, pages.shape[0]) % PAGE_SIZE
    scale = tl.load(pointers)
    return scale, scale if BITS == 8 else tl.load(pointers + PAGE_SIZE)


@triton.jit
def decode_scales(stored: tl.tensor, present: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return fp32 `scale` and `minimum` such that a value is `unsigned code * scale + minimum`.

    Unless `present` is `None`, absent keys get zeros: their slots may hold another request's NaN.
    """
    scale, minimum = stored
    if present is not None:
        scale, minimum = tl.where(present, scale, 0.0), tl.where(present, minimum, 0.0)
    scale = scale.to(tl.float32)
    return scale, scale * -128 if BITS == 8 else minimum.to(tl.float32)
