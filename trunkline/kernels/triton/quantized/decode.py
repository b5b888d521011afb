"""Loads a tile of quantized weights and decodes it in registers. Every kernel for quantized weights calls this.

Codes become 16-bit floats by bit operations on two at a time, because a conversion instruction has an eighth of their
throughput. Without `ASSEMBLY`, the same steps use Triton's own operators, for the interpreter and the fallback.

Triton decodes in the tensor cores' register layout only if every operand derives from loads and constants. One range or
scalar among them sends the decoded tile through shared memory instead. So constant bit positions come from
`_make_indices`, and the others are looked up in `identity_table`, which holds the int32 values 0 to 31.
"""

import math

import triton
import triton.language as tl

from trunkline.kernels.triton.quantized.layout import RUN_LENGTH, PackedLayout

_RUN_LENGTH = tl.constexpr(RUN_LENGTH)
_SCALE_EXPONENT = tl.constexpr(100)


@triton.constexpr_function
def _compute_gcd(a: int, b: int) -> int:
    return math.gcd(a, b)


@triton.constexpr_function
def _compute_log2(power: int) -> int:
    return power.bit_length() - 1


@triton.constexpr_function
def _get_deferred_exponent(layout: PackedLayout, dtype: tl.dtype) -> int:
    """Return the power of two that float codes lack in bf16 if they have group scales, and otherwise 0.

    That saves a multiplication for each weight. The group's scale supplies `_SCALE_EXPONENT` of it, and the row's scale
    the rest, so that neither overflows.
    """
    if dtype != tl.bfloat16 or layout.is_integer or layout.scale is None:
        return 0
    return 120 if layout.bits == 8 else 126


@triton.constexpr_function
def _get_insert_assembly(mask: int) -> str:
    """Return PTX that shifts `$2` right by `$3`, or left if that is negative. The assembler folds a constant shift."""
    return (
        "{ .reg .b32 right, left, t; max.s32 right, $3, 0; sub.s32 left, right, $3; shr.b32 t, $2, right; "
        f"shl.b32 t, t, left; lop3.b32 $0, t, {mask * 0x10001}, $1, 0x6a; }}"
    )


@triton.jit
def _insert_bits(
    base: tl.tensor,
    words: tl.tensor,
    source: tl.tensor,
    TARGET: tl.constexpr,
    BITS: tl.constexpr,
    ASSEMBLY: tl.constexpr,
) -> tl.tensor:
    """XOR `BITS` bits of each 16-bit word, from position `source`, into `base` at position `TARGET`."""
    MASK: tl.constexpr = (1 << BITS) - 1 << TARGET
    if ASSEMBLY:
        result = tl.inline_asm_elementwise(
            _get_insert_assembly(MASK), "=r,r,r,r,r", [base, words, source - TARGET], tl.int16, True, 2
        )
    else:
        result = (words.to(tl.int32) >> source << TARGET & MASK).to(tl.int16) ^ base
    return result


@triton.jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, ASSEMBLY: tl.constexpr) -> tl.tensor:
    if ASSEMBLY:
        CODE: tl.constexpr = (
            "fma.rn.bf16x2 $0, $1, $2, $3;" if a.dtype == tl.bfloat16 else "fma.rn.f16x2 $0, $1, $2, $3;"
        )
        result = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    else:
        result = (a.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)).to(a.dtype)
    return result


@triton.jit
def _fill_bits(PATTERN: tl.constexpr) -> tl.tensor:
    return tl.full([1, 1], PATTERN - (PATTERN >> 15 << 16), tl.int16)


@triton.jit
def _fill_float(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.full([1, 1], VALUE, tl.float32).to(DTYPE)


@triton.jit
def _repeat_columns(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    repeated = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], WIDTH // x.shape[1]))
    return tl.reshape(repeated, (x.shape[0], WIDTH))


@triton.jit
def _make_indices(COUNT: tl.constexpr) -> tl.tensor:
    """Return `tl.arange(0, COUNT)[None, :]`, built from constants."""
    indices = tl.zeros([1, 1], tl.int32)
    for level in tl.static_range(_compute_log2(COUNT)):
        indices = tl.reshape(tl.join(2 * indices, 2 * indices + 1), (1, 2 << level))
    return indices


@triton.jit
def _find_positions(
    identity_table: tl.tensor,
    start: int,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WORD_INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Return the bit position at every `STEP` inputs, if a word holds `BITS` bits for each `GROUP_SIZE` inputs."""
    if WORD_INPUTS == GROUP_SIZE:
        positions = tl.zeros([1, DEPTH // STEP], tl.int32)
    elif DEPTH % WORD_INPUTS == 0:
        positions = _make_indices(DEPTH // STEP) * STEP % WORD_INPUTS // GROUP_SIZE * BITS
    else:
        positions = (start + tl.arange(0, DEPTH // STEP)[None, :] * STEP) % WORD_INPUTS // GROUP_SIZE * BITS
        if identity_table is not None:
            positions = tl.load(identity_table + positions)
    return positions


@triton.jit
def _load_bounded(pointers: tl.tensor, indices: tl.tensor, END: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, mask=indices < END, other=0) if MASKED else tl.load(pointers)


@triton.jit
def _load_plane(
    rows: tl.tensor,
    identity_table: tl.tensor,
    start: int,
    LENGTH: tl.constexpr,
    BITS: tl.constexpr,
    DEPTH: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Return the word that holds each input's `BITS` bits, and their position in it."""
    RUN_INPUTS: tl.constexpr = 16 // BITS * _RUN_LENGTH.value
    RUNS: tl.constexpr = max(1, DEPTH // RUN_INPUTS)
    indices = start // RUN_INPUTS * _RUN_LENGTH + tl.arange(0, RUNS * _RUN_LENGTH)[None, :]
    runs = tl.reshape(_load_bounded(rows + indices, indices, LENGTH, MASKED), (rows.shape[0], RUNS, 1, _RUN_LENGTH))
    runs = tl.broadcast_to(runs, (rows.shape[0], RUNS, DEPTH // (RUNS * _RUN_LENGTH), _RUN_LENGTH))
    positions = _find_positions(identity_table, start, BITS, _RUN_LENGTH, RUN_INPUTS, DEPTH, _RUN_LENGTH)
    return tl.reshape(runs, (rows.shape[0], DEPTH)), _repeat_columns(positions, DEPTH)


@triton.jit
def _load_field(
    scale_rows: tl.tensor,
    identity_table: tl.tensor,
    start: int,
    LAYOUT: tl.constexpr,
    NAME: tl.constexpr,
    STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Return the fp32 value of the field `NAME` at every `STEP` inputs."""
    FIELD: tl.constexpr = getattr(LAYOUT, NAME)
    MASKED: tl.constexpr = LAYOUT.inputs % DEPTH != 0
    BITS: tl.constexpr = FIELD.bits
    GROUP_SIZE: tl.constexpr = FIELD.group_size
    ENCODING: tl.constexpr = FIELD.encoding
    WORD_INPUTS: tl.constexpr = 32 // BITS * GROUP_SIZE
    WORD_STEP: tl.constexpr = _compute_gcd(WORD_INPUTS, DEPTH)
    indices = (start // WORD_STEP + tl.arange(0, DEPTH // WORD_STEP)[None, :]) // (WORD_INPUTS // WORD_STEP)
    words = _load_bounded(scale_rows + (FIELD.first_word + indices) * STRIDE, indices, FIELD.word_count, MASKED)
    words = _repeat_columns(words, DEPTH // STEP)
    position = _find_positions(identity_table, start, BITS, GROUP_SIZE, WORD_INPUTS, DEPTH, STEP)
    top_aligned = words << 32 - BITS - position
    if ENCODING == "float16":
        values = (words >> position).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif ENCODING == "int8":
        values = (top_aligned >> 24).to(tl.float32)
    elif ENCODING == "uint8":
        values = (words >> position & 0xFF).to(tl.float32)
    elif ENCODING == "float8_e8m0fnu":
        values = ((words >> position & 0xFF) << 23).to(tl.float32, bitcast=True)
    elif ENCODING == "float8_e4m3fn":
        values = (top_aligned >> 4 & ~0x780FFFFF).to(tl.float32, bitcast=True) * 2.0**120
    else:
        values = (top_aligned & -1 << 32 - BITS).to(tl.float32, bitcast=True)
    return values


@triton.jit
def load_row_scales(
    scale_rows: tl.tensor, LAYOUT: tl.constexpr, STRIDE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Return the fp32 factor that `load_weights` leaves out."""
    if LAYOUT.row_scale is None:
        row_scales = tl.full([1, 1], 1.0, tl.float32)
    else:
        row_scales = tl.load(scale_rows + LAYOUT.row_scale.first_word * STRIDE).to(tl.float32, bitcast=True)
    if _get_deferred_exponent(LAYOUT, DTYPE):
        row_scales *= 1 << _get_deferred_exponent(LAYOUT, DTYPE) - _SCALE_EXPONENT.value
    return row_scales


@triton.jit
def _load_values(
    code_rows: tl.tensor,
    identity_table: tl.tensor,
    start: int,
    zero_points: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
    HALF: tl.constexpr,
    ASSEMBLY: tl.constexpr,
) -> tl.tensor:
    """Return each code's exact value in the 16-bit dtype `HALF`, less `zero_points` or the deferred exponent."""
    BITS: tl.constexpr = LAYOUT.bits
    MASKED: tl.constexpr = LAYOUT.inputs % DEPTH != 0
    MANTISSA_BITS: tl.constexpr = 7 if tl.bfloat16 == HALF else 10
    EXPONENT_BIAS: tl.constexpr = 127 if tl.bfloat16 == HALF else 15
    if BITS == 8:
        inputs = start + tl.arange(0, DEPTH)[None, :]
        words = _load_bounded(code_rows + inputs, inputs, LAYOUT.inputs, MASKED)
        if ASSEMBLY:
            CODE: tl.constexpr = "{ .reg .b32 t; mov.b32 t, $2; prmt.b32 $0, t, 0, 0x4140; prmt.b32 $1, t, 0, 0x4342; }"
            words = tl.inline_asm_elementwise(CODE, "=r,=r,r", [words], tl.int16, True, 4)
        words = words.to(tl.int16)
        position = tl.zeros([1, 1], tl.int32)
    else:
        words, position = _load_plane(code_rows, identity_table, start, LAYOUT.low_length, 4, DEPTH, MASKED)

    if LAYOUT.is_integer:
        # In the mantissa of 2 ** MANTISSA_BITS, each unit adds one.
        LOW_BITS: tl.constexpr = min(8, MANTISSA_BITS) if BITS == 8 else 4
        power = _fill_bits(EXPONENT_BIAS + MANTISSA_BITS << MANTISSA_BITS)
        bits = _insert_bits(power, words, position, 0, LOW_BITS, ASSEMBLY)
        if BITS == 5 or BITS == 6:
            HIGH_LENGTH: tl.constexpr = LAYOUT.row_length - LAYOUT.low_length
            high_rows = code_rows + LAYOUT.low_length
            high_words, high_position = _load_plane(
                high_rows, identity_table, start, HIGH_LENGTH, BITS - 4, DEPTH, MASKED
            )
            bits = _insert_bits(bits, high_words, high_position, 4, BITS - 4, ASSEMBLY)
        values, one = bits.to(HALF, bitcast=True), _fill_float(1.0, HALF)
        if BITS > MANTISSA_BITS:
            # The eighth bit does not fit in bf16. It turns an addend of -256 into -128, which leaves `code - 128`.
            addend = _insert_bits(_fill_bits(0xC380), words, position + 7, 7, 1, ASSEMBLY)
            values = _multiply_add(values, one, addend.to(HALF, bitcast=True), ASSEMBLY)
        if BITS <= MANTISSA_BITS or LAYOUT.zero_point is not None or LAYOUT.minimum is not None:
            addends = ((128.0 if BITS > MANTISSA_BITS else -(2.0**MANTISSA_BITS)) - zero_points).to(HALF)
            values = _multiply_add(values, one, _repeat_columns(addends, DEPTH), ASSEMBLY)
    else:
        # With its exponent and mantissa in position, a code is off only by the difference of the exponent biases.
        CODE_MANTISSA_BITS: tl.constexpr = 3 if BITS == 8 else 1
        CODE_EXPONENT_BIAS: tl.constexpr = 7 if BITS == 8 else 1
        bits = _insert_bits(_fill_bits(0), words, position, MANTISSA_BITS - CODE_MANTISSA_BITS, BITS - 1, ASSEMBLY)
        bits = _insert_bits(bits, words, position + BITS - 1, 15, 1, ASSEMBLY)
        values = bits.to(HALF, bitcast=True)
        if not _get_deferred_exponent(LAYOUT, HALF):
            factor = _fill_float(2.0 ** (EXPONENT_BIAS - CODE_EXPONENT_BIAS), HALF)
            values = _multiply_add(values, factor, _fill_float(0.0, HALF), ASSEMBLY)
    return values


@triton.jit
def load_weights(
    code_rows: tl.tensor,
    scale_rows: tl.tensor,
    identity_table: tl.tensor,
    start: int,
    LAYOUT: tl.constexpr,
    STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    ASSEMBLY: tl.constexpr,
) -> tl.tensor:
    """Return `[outputs, DEPTH]` weights from input `start`, a multiple of `DEPTH`, without their row scales.

    `code_rows` and `scale_rows` are `[outputs, 1]` pointers, and `STRIDE` is the matrix's number of outputs. Weights
    past the end of a row are finite. In fp32, which requires `ASSEMBLY` to be false, no scale is rounded.
    """
    STEP: tl.constexpr = DEPTH if LAYOUT.scale is None else _compute_gcd(LAYOUT.scale.group_size, DEPTH)
    # Centered codes halve the error of a scale that is rounded to 16 bits.
    CENTER: tl.constexpr = 0.0 if LAYOUT.minimum is not None and tl.float32 == DTYPE else 2.0 ** (LAYOUT.bits - 1)
    if LAYOUT.zero_point is None:
        zero_points = _fill_float(CENTER, tl.float32)
    else:
        zero_points = _load_field(scale_rows, identity_table, start, LAYOUT, "zero_point", STRIDE, DEPTH, STEP)
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    weights = _load_values(code_rows, identity_table, start, zero_points, LAYOUT, DEPTH, HALF, ASSEMBLY).to(DTYPE)
    if LAYOUT.scale is not None:
        scales = _load_field(scale_rows, identity_table, start, LAYOUT, "scale", STRIDE, DEPTH, STEP)
        if LAYOUT.outer_scale is not None:
            scales *= _load_field(scale_rows, identity_table, start, LAYOUT, "outer_scale", STRIDE, DEPTH, STEP)
        if _get_deferred_exponent(LAYOUT, DTYPE):
            scales *= 2.0**_SCALE_EXPONENT.value
        if LAYOUT.minimum is None:
            addends = _fill_float(0.0, DTYPE)
        else:
            minima = _load_field(scale_rows, identity_table, start, LAYOUT, "minimum", STRIDE, DEPTH, STEP)
            minima *= _load_field(scale_rows, identity_table, start, LAYOUT, "outer_minimum", STRIDE, DEPTH, STEP)
            addends = _repeat_columns((scales * CENTER - minima).to(DTYPE), DEPTH)
        weights = _multiply_add(weights, _repeat_columns(scales.to(DTYPE), DEPTH), addends, ASSEMBLY)
    return weights
