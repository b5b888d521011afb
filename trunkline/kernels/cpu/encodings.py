"""The storage encodings of a matrix product's B operand, and their decoders. A depth is a reduction index."""

from enum import IntEnum
from typing import Any

from llvmlite import ir

from trunkline.kernels.cpu.simd import FLOATS, HALVES, I8, I16, I64, WORDS, emit_call, emit_load
from trunkline.kernels.cpu.target import LANES, PANEL_WIDTH

_BYTES = ir.VectorType(I8, LANES)
_PANEL_SHORTS = ir.VectorType(I16, PANEL_WIDTH)
# The bf16 bit patterns of 0 to 15. The table is repeated so that the fifth index bit need not be cleared.
_NIBBLE_AS_BF16 = [
    0 if n == 0 else (126 + n.bit_length() << 7) + (n << 8 - n.bit_length() & 127) for n in range(16)
] * 2


class Encoding(IntEnum):
    F32 = 0
    F16 = 1
    BF16 = 2
    INT8 = 3
    NIBBLE_COLUMNS = 4
    """For 4-bit values. Each byte holds two columns of one depth, and even columns decode before odd ones."""
    NIBBLE_DEPTHS = 5
    """For 4-bit keys. Each byte holds two depths of one column."""
    BF16_DEPTHS = 6
    """For packed weights. Each 32-bit lane holds two depths of one column."""

    @property
    def depths_per_row(self) -> int:
        return 2 if self >= Encoding.NIBBLE_DEPTHS else 1

    @property
    def panel_row_bytes(self) -> int:
        return PANEL_WIDTH * (32, 16, 16, 8, 4, 8, 32)[self] // 8


def _load_halves(builder: Any, address: Any, value_type: Any, encoding: Encoding) -> list[Any]:
    return [
        emit_load(builder, builder.add(address, I64(half * encoding.panel_row_bytes // 2)), value_type)
        for half in (0, 1)
    ]


def decode_floats(builder: Any, encoding: Encoding, row: Any) -> list[list[Any]]:
    """Decode the stored panel row at address `row` into fp32 vectors, indexed as `[depth][panel half]`."""

    def decode_nibbles(raw: Any) -> list[Any]:
        wide = builder.zext(raw, WORDS)
        return [builder.sitofp(x, FLOATS) for x in (builder.and_(wide, WORDS(15)), builder.lshr(wide, WORDS(4)))]

    match encoding:
        case Encoding.F32:
            return [_load_halves(builder, row, FLOATS, encoding)]
        case Encoding.F16:
            return [[builder.fpext(raw, FLOATS) for raw in _load_halves(builder, row, HALVES, encoding)]]
        case Encoding.INT8:
            return [[builder.sitofp(raw, FLOATS) for raw in _load_halves(builder, row, _BYTES, encoding)]]
        case Encoding.NIBBLE_COLUMNS:
            return [decode_nibbles(emit_load(builder, row, _BYTES))]
        case Encoding.NIBBLE_DEPTHS:
            halves = map(decode_nibbles, _load_halves(builder, row, _BYTES, encoding))
            return [list(depth) for depth in zip(*halves, strict=True)]
    assert encoding == Encoding.BF16_DEPTHS
    pairs = _load_halves(builder, row, WORDS, encoding)
    return [
        [builder.bitcast(builder.shl(raw, WORDS(16)), FLOATS) for raw in pairs],
        [builder.bitcast(builder.and_(raw, WORDS(-(1 << 16))), FLOATS) for raw in pairs],
    ]


def decode_pairs(builder: Any, encoding: Encoding, rows: list[Any]) -> list[Any]:
    """Decode two depths of a panel, from one or two stored `rows`, into two vectors with a bf16 pair in each lane.

    bf16 represents every 8-bit and 4-bit code exactly.
    """

    def interleave_lanes(first: Any, second: Any, lanes: range) -> Any:
        order = [lane + side * first.type.count for lane in lanes for side in (0, 1)]
        return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), PANEL_WIDTH)(order))

    def convert_nibbles(nibbles: Any) -> Any:
        table, indices = _PANEL_SHORTS(_NIBBLE_AS_BF16), builder.bitcast(nibbles, _PANEL_SHORTS)
        return emit_call(builder, "llvm.x86.avx512.permvar.hi.512", _PANEL_SHORTS, table, indices)

    match encoding:
        case Encoding.BF16:
            first, second = (emit_load(builder, row, _PANEL_SHORTS) for row in rows)
            return [interleave_lanes(first, second, range(start, start + LANES)) for start in (0, LANES)]
        case Encoding.INT8:
            depths = [
                [builder.bitcast(x, _PANEL_SHORTS) for x in decode_floats(builder, encoding, row)[0]] for row in rows
            ]
            return [
                interleave_lanes(first, second, range(1, PANEL_WIDTH, 2)) for first, second in zip(*depths, strict=True)
            ]
        case Encoding.NIBBLE_COLUMNS:
            first, second = (emit_load(builder, row, _BYTES) for row in rows)
            wide = builder.zext(interleave_lanes(first, second, range(LANES)), _PANEL_SHORTS)
            return [convert_nibbles(wide), convert_nibbles(builder.lshr(wide, _PANEL_SHORTS(4)))]
        case Encoding.NIBBLE_DEPTHS:
            halves = [builder.zext(raw, WORDS) for raw in _load_halves(builder, rows[0], _BYTES, encoding)]
            return [convert_nibbles(builder.or_(wide, builder.shl(wide, WORDS(12)))) for wide in halves]
    assert encoding == Encoding.BF16_DEPTHS
    return _load_halves(builder, rows[0], WORDS, encoding)
