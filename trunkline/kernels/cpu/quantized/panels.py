"""The layout of a quantized panel of `PANEL_WIDTH` output columns: how it is packed, and how kernels decode it.

A panel holds its codes, then each of its scale and offset tensors as `[n, PANEL_WIDTH]`. Codes are stored in steps of
`STEP_DEPTH` depths. An FP8 step is `[STEP_DEPTH, PANEL_WIDTH]`. Any other step unpacks to 16 vectors, one for each
quad (four depths) and half of the panel, with a column's quad in each 32-bit lane. Below 8 bits, the low nibbles of
both halves share a stored vector, and further vectors hold the remaining high bits.
"""

from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from trunkline.kernels.cpu.quantized.integer_ops import BYTES, emit_table_lookup
from trunkline.kernels.cpu.simd import FLOATS, HALVES, I8, I16, I64, SHORTS, WORDS, emit_load, emit_offset
from trunkline.kernels.cpu.target import LANES, PANEL_WIDTH
from trunkline.kernels.quantization.quantized_weight import QuantizedWeight
from trunkline.kernels.quantization.weight_format import (
    FP4_VALUES,
    IN_FEATURES_MULTIPLE,
    SUPERBLOCK_SIZE,
    CodeType,
    OffsetType,
    ScaleType,
    WeightFormat,
)

STEP_DEPTH = IN_FEATURES_MULTIPLE
QUAD_DEPTH = 4
# Twice an FP4 value is an integer, and this zero point makes it unsigned.
_FP4_ZERO_POINT = 12
_FP4_TABLE = [int(2 * value) + _FP4_ZERO_POINT for value in FP4_VALUES]
# An e4m3 number whose bits are moved into an fp16 number is divided by this factor.
_E4M3_FACTOR = 256.0
_LANE_BYTES = ir.VectorType(I8, LANES)


def _pack_bit_fields(vectors: Tensor, bits: int) -> Tensor:
    """Merge each run of `8 // bits` vectors of the int32 `[..., vectors, LANES]` into one, low bits first."""
    first, *others = (vectors & 0x01010101 * (2**bits - 1)).unflatten(-2, (-1, 8 // bits)).unbind(-2)
    for index, field in enumerate(others, 1):
        first |= field << bits * index
    return first


def pack_panels(weight: QuantizedWeight) -> Tensor:
    """Return uint8 `[panels, panel bytes]` for a matrix whose row count is a multiple of `PANEL_WIDTH`."""
    code_type = weight.format.code_type
    codes, *scales = (x.unflatten(0, (-1, PANEL_WIDTH)) for x in weight.tensors if x is not None)
    if code_type == CodeType.FP8:
        codes = codes.mT
    else:
        codes = codes.view(torch.int32).mT.reshape(len(codes), -1, 2 * STEP_DEPTH // QUAD_DEPTH, LANES)
    if code_type.bits < 8:
        high_bits = [_pack_bit_fields(codes >> 4, code_type.bits - 4)] if code_type.bits > 4 else []
        codes = torch.cat([_pack_bit_fields(codes, 4), *high_bits], -2)
    return torch.cat([x.flatten(1).view(torch.uint8) for x in (codes, *(x.mT for x in scales))], 1)


def get_max_code(code_type: CodeType) -> int:
    return max(_FP4_TABLE) if code_type == CodeType.FP4 else 2**code_type.bits - 1


class PanelDecoder:
    """Emits the decoding of the panel at `address`. A weight is `scale * code - offset`."""

    def __init__(self, builder: Any, weight_format: WeightFormat, address: Any, depth: Any) -> None:
        self._builder, self._format, self._codes = builder, weight_format, address
        self._zero_point = FLOATS(2.0 ** (weight_format.code_type.bits - 1))
        self.step_count = builder.udiv(depth, I64(STEP_DEPTH))
        self.step_bytes = STEP_DEPTH * PANEL_WIDTH * weight_format.code_type.bits // 8
        self.groups_per_step = 2 if weight_format.group_size == STEP_DEPTH // 2 else 1
        last_group = self._get_group_index(builder.sub(self.step_count, I64(1)), self.groups_per_step - 1)
        group_count = builder.add(last_group, I64(1))
        self._scales = emit_offset(builder, address, self.step_count, self.step_bytes)
        self._offsets = emit_offset(
            builder, self._scales, group_count, PANEL_WIDTH * weight_format.scale_type.item_size
        )
        self._outer_scales = emit_offset(
            builder, self._offsets, group_count, PANEL_WIDTH * (weight_format.offset_type != OffsetType.NONE)
        )
        superblock_count = builder.udiv(depth, I64(SUPERBLOCK_SIZE))
        self._outer_offsets = emit_offset(builder, self._outer_scales, superblock_count, 2 * PANEL_WIDTH)

    def _get_group_index(self, step: Any, part: int) -> Any:
        if self.groups_per_step == 2:
            return emit_offset(self._builder, I64(part), step, 2)
        steps_per_group = self._format.group_size // STEP_DEPTH
        return self._builder.udiv(step, I64(steps_per_group)) if steps_per_group else I64(0)

    def _load_codes(self, step: Any, offset: int, value_type: Any) -> Any:
        address = emit_offset(self._builder, self._codes, step, self.step_bytes)
        return emit_load(self._builder, self._builder.add(address, I64(offset)), value_type)

    def _load_half(self, tensor: Any, index: Any, half: int, value_type: Any, item_size: int) -> Any:
        address = emit_offset(self._builder, tensor, index, PANEL_WIDTH * item_size)
        return emit_load(self._builder, self._builder.add(address, I64(half * LANES * item_size)), value_type)

    def _convert_e4m3(self, raw: Any) -> Any:
        """Return the bytes of `raw` as fp32 numbers, divided by `_E4M3_FACTOR`."""
        builder, count = self._builder, raw.type.count
        shorts = ir.VectorType(I16, count)
        bits = builder.and_(builder.shl(builder.sext(raw, shorts), shorts(7)), shorts(0xBF80))
        halves = builder.bitcast(bits, ir.VectorType(ir.HalfType(), count))
        return builder.fpext(halves, ir.VectorType(ir.FloatType(), count))

    def decode_fp8(self, step: Any, depth: int) -> list[Any]:
        """Return the codes of one depth as an fp32 vector for each half of the panel."""
        values = self._convert_e4m3(self._load_codes(step, depth * PANEL_WIDTH, ir.VectorType(I8, PANEL_WIDTH)))
        return [self._builder.shuffle_vector(values, values, WORDS([*range(i, i + LANES)])) for i in (0, LANES)]

    def decode_quad(self, step: Any, quad: int) -> list[Any]:
        """Return the unsigned codes of one quad as a byte vector for each half of the panel."""
        builder, code_type = self._builder, self._format.code_type
        if code_type.bits == 8:
            return [self._load_codes(step, (2 * quad + half) * BYTES.count, BYTES) for half in (0, 1)]

        def extract_field(vector: int, source_bit: int, target_bit: int, bits: int) -> Any:
            raw = self._load_codes(step, vector * BYTES.count, WORDS)
            shift = builder.lshr if source_bit > target_bit else builder.shl
            mask = WORDS(0x01010101 * (2**bits - 1 << target_bit))
            return builder.and_(shift(raw, WORDS(abs(source_bit - target_bit))), mask)

        halves = []
        for half in (0, 1):
            codes = extract_field(quad, 4 * half, 0, 4)
            if high_bits := code_type.bits - 4:
                vector, source_bit = divmod((2 * quad + half) * high_bits, 8)
                codes = builder.or_(codes, extract_field(STEP_DEPTH // QUAD_DEPTH + vector, source_bit, 4, high_bits))
            codes = builder.bitcast(codes, BYTES)
            halves.append(emit_table_lookup(builder, _FP4_TABLE, codes) if code_type == CodeType.FP4 else codes)
        return halves

    def decode_inner_scale(self, step: Any, part: int, half: int) -> tuple[Any, Any]:
        """Return the int32 scales and offsets of a group with `ScaleType.INT8`, which the outer ones multiply."""
        group = self._get_group_index(step, part)
        scale = self._builder.sext(self._load_half(self._scales, group, half, _LANE_BYTES, 1), WORDS)
        if self._format.offset_type == OffsetType.NONE:
            return scale, scale
        return scale, self._builder.zext(self._load_half(self._offsets, group, half, _LANE_BYTES, 1), WORDS)

    def decode_outer_scale(self, step: Any, half: int) -> tuple[Any, Any]:
        builder = self._builder
        superblock = builder.udiv(step, I64(SUPERBLOCK_SIZE // STEP_DEPTH))
        scale = builder.fpext(self._load_half(self._outer_scales, superblock, half, HALVES, 2), FLOATS)
        if self._format.offset_type == OffsetType.NONE:
            return scale, builder.fmul(scale, self._zero_point)
        return scale, builder.fpext(self._load_half(self._outer_offsets, superblock, half, HALVES, 2), FLOATS)

    def _decode_float_scale(self, group: Any, half: int) -> Any:
        builder, scale_type = self._builder, self._format.scale_type
        raw_type = {1: _LANE_BYTES, 2: SHORTS, 4: FLOATS}[scale_type.item_size]
        raw = self._load_half(self._scales, group, half, raw_type, scale_type.item_size)
        match scale_type:
            case ScaleType.FP16:
                return builder.fpext(builder.bitcast(raw, HALVES), FLOATS)
            case ScaleType.BF16 | ScaleType.E8M0:
                shift = 16 if scale_type == ScaleType.BF16 else 23
                return builder.bitcast(builder.shl(builder.zext(raw, WORDS), WORDS(shift)), FLOATS)
            case ScaleType.E4M3:
                outer = builder.fmul(self._load_half(self._outer_scales, I64(0), half, FLOATS, 4), FLOATS(_E4M3_FACTOR))
                return builder.fmul(self._convert_e4m3(raw), outer)
        return raw

    def decode_scale(self, step: Any, part: int, half: int) -> tuple[Any, Any]:
        """Return the fp32 scales and offsets of group `part` of the step, for one half of the panel."""
        builder, (code_type, _, scale_type, offset_type) = self._builder, self._format
        if scale_type == ScaleType.INT8:
            pairs = zip(self.decode_inner_scale(step, part, half), self.decode_outer_scale(step, half), strict=True)
            scale, offset = (builder.fmul(builder.sitofp(inner, FLOATS), outer) for inner, outer in pairs)
            return scale, offset
        group = self._get_group_index(step, part)
        scale, zero_point = self._decode_float_scale(group, half), self._zero_point
        if code_type == CodeType.FP8:
            return builder.fmul(scale, FLOATS(_E4M3_FACTOR)), FLOATS(None)
        if code_type == CodeType.FP4:
            scale, zero_point = builder.fmul(scale, FLOATS(0.5)), FLOATS(float(_FP4_ZERO_POINT))
        elif offset_type == OffsetType.ZERO_POINT:
            zero_point = builder.uitofp(self._load_half(self._offsets, group, half, _LANE_BYTES, 1), FLOATS)
        return scale, builder.fmul(scale, zero_point)
