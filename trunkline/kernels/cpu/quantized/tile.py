"""The register-tile microkernel for quantized weights. It has the interface of `tiles.py`, with records as A.

Codes are multiplied as integers (FP8 as floats), and each group's sum is then scaled into an fp32 accumulator. That
scaling costs half as much as multiplying 32 depths, so it is done once for as many steps as the format allows.
"""

import math
from typing import Any

from numba.core import cgutils

from trunkline.kernels.cpu.emitters import compile_emitter
from trunkline.kernels.cpu.quantized.activations import HALF_SUMS_OFFSET, SCALE_OFFSET, SUM_OFFSET, RecordFormat
from trunkline.kernels.cpu.quantized.integer_ops import SUMS_PAIRS_IN_INT16, DotProduct, emit_barrier
from trunkline.kernels.cpu.quantized.panels import QUAD_DEPTH, STEP_DEPTH, PanelDecoder, get_max_code
from trunkline.kernels.cpu.simd import (
    CACHE_LINE,
    FLOATS,
    I32,
    I64,
    WORDS,
    emit_load,
    emit_offset,
    emit_splat,
    emit_store,
    fma,
    prefetch,
)
from trunkline.kernels.cpu.target import LANES, PANEL_WIDTH, TILE_ROWS
from trunkline.kernels.cpu.tiles import TILE_ARGUMENT_COUNT, TileArguments, emit_row_count_cases
from trunkline.kernels.quantization.weight_format import SUPERBLOCK_SIZE, CodeType, OffsetType, ScaleType, WeightFormat

_SUPERBLOCK_STEPS = SUPERBLOCK_SIZE // STEP_DEPTH
_HALVES = (0, 1)


def get_tile_rows(weight_format: WeightFormat) -> int:
    """Unpacking integer codes takes registers, which leaves fewer for accumulators."""
    return TILE_ROWS if weight_format.code_type == CodeType.FP8 else 2 * TILE_ROWS // 3


def select_record_format(weight_format: WeightFormat, in_features: int) -> RecordFormat:
    code_type, group_size, scale_type, offset_type = weight_format
    if code_type == CodeType.FP8:
        return RecordFormat(is_integer=False)
    if scale_type == ScaleType.INT8:
        return RecordFormat(True, _SUPERBLOCK_STEPS)
    span_steps = 1 if math.gcd(group_size, in_features) % (2 * STEP_DEPTH) else 2
    # Dropping low bits lets a span's 8-bit products add up in int16. It adds about 2% to the variance from rounding.
    is_shifted = SUMS_PAIRS_IN_INT16 and code_type == CodeType.INT8 and offset_type == OffsetType.NONE
    return RecordFormat(True, span_steps, (2 + span_steps) * is_shifted)


class _TileEmitter:
    """Emits the tile for one row count. The registers hold the groups' sums, so the accumulators are in C."""

    def __init__(
        self, builder: Any, weight_format: WeightFormat, record_format: RecordFormat, rows: range, args: TileArguments
    ) -> None:
        self._builder, self._format, self._record_format = builder, weight_format, record_format
        self._rows, self._args = rows, args
        self._panel = PanelDecoder(builder, weight_format, args.b, args.depth)
        self._parts = range(self._panel.groups_per_step)

    def _get_accumulator(self, row: int, half: int, is_integer: bool = False) -> Any:
        return emit_offset(self._builder, self._args.c, 2 * (row + is_integer * TILE_ROWS) + half, 4 * LANES)

    def _clear_accumulators(self, is_integer: bool = False) -> None:
        for row in self._rows:
            for half in _HALVES:
                emit_store(self._builder, self._get_accumulator(row, half, is_integer), FLOATS(None))

    def _accumulate(self, row: int, half: int, *factor_pairs: tuple[Any, Any]) -> None:
        address = self._get_accumulator(row, half)
        total = emit_load(self._builder, address, FLOATS)
        for a, b in factor_pairs:
            total = fma(self._builder, a, b, total)
        emit_store(self._builder, address, total)

    def _broadcast_field(self, row: int, step: Any, offset: int, value_type: Any = FLOATS.element) -> Any:
        builder = self._builder
        records = emit_offset(builder, self._args.a, row, self._args.a_stride)
        record = emit_offset(builder, records, step, self._record_format.record_bytes)
        return emit_splat(builder, emit_load(builder, builder.add(record, I64(offset)), value_type))

    def _prefetch_step(self, step: Any) -> None:
        address = emit_offset(self._builder, self._args.prefetch_address, step, self._args.prefetch_stride)
        step_bytes = self._format.count_row_bytes(SUPERBLOCK_SIZE) * PANEL_WIDTH // _SUPERBLOCK_STEPS
        for line in range(0, step_bytes, CACHE_LINE):
            prefetch(self._builder, self._builder.add(address, I64(line)))

    def _multiply_integers(self, steps: list[Any], part: int) -> list[list[DotProduct]]:
        max_code, quad_count = get_max_code(self._format.code_type), STEP_DEPTH // QUAD_DEPTH // len(self._parts)
        shift = self._record_format.product_shift
        sums = [[DotProduct(self._builder, max_code, shift) for _ in _HALVES] for _ in self._rows]
        for step in steps:
            if part == 0:
                self._prefetch_step(step)
            for quad in range(part * quad_count, (part + 1) * quad_count):
                halves = self._panel.decode_quad(step, quad)
                for row in self._rows:
                    activations = self._broadcast_field(row, step, QUAD_DEPTH * quad, I32)
                    for half in _HALVES:
                        sums[row][half].add_products(halves[half], activations)
        return sums

    def _emit_integer_span(self, first_step: Any) -> None:
        builder = self._builder
        steps = [builder.add(first_step, I64(index)) for index in range(self._record_format.span_steps)]
        for part in self._parts:
            sums = self._multiply_integers(steps, part)
            sum_offset = HALF_SUMS_OFFSET + 4 * part if self._parts[1:] else SUM_OFFSET
            for half in _HALVES:
                scale, offset = self._panel.decode_scale(first_step, part, half)
                for row in self._rows:
                    products = builder.sitofp(sums[row][half].get_total(), FLOATS)
                    self._accumulate(
                        row,
                        half,
                        (builder.fneg(offset), self._broadcast_field(row, steps[-1], sum_offset)),
                        (products, builder.fmul(scale, self._broadcast_field(row, first_step, SCALE_OFFSET))),
                    )

    def _emit_superblock(self, first_step: Any) -> None:
        """Multiply by the groups' int8 scales as integers, and convert to fp32 only once."""
        builder, panel = self._builder, self._panel
        self._clear_accumulators(is_integer=True)
        with cgutils.for_range(builder, I64(_SUPERBLOCK_STEPS)) as loop:
            step = builder.add(first_step, loop.index)
            for part in self._parts:
                sums = self._multiply_integers([step], part)
                for half in _HALVES:
                    scale, _ = panel.decode_inner_scale(step, part, half)
                    for row in self._rows:
                        address = self._get_accumulator(row, half, is_integer=True)
                        total = builder.add(emit_load(builder, address, WORDS), sums[row][half].get_total(scale))
                        emit_store(builder, address, total)
        offset_sums = [[FLOATS(None) for _ in _HALVES] for _ in self._rows]
        for index in range(_SUPERBLOCK_STEPS):
            step = builder.add(first_step, I64(index))
            for part in self._parts:
                offsets = [builder.sitofp(panel.decode_inner_scale(step, part, half)[1], FLOATS) for half in _HALVES]
                sum_offset = HALF_SUMS_OFFSET + 4 * part if self._parts[1:] else SUM_OFFSET
                for row, pair in enumerate(offset_sums):
                    activation_sum = self._broadcast_field(row, step, sum_offset)
                    pair[:] = [
                        emit_barrier(builder, fma(builder, offsets[i], activation_sum, pair[i])) for i in _HALVES
                    ]
        for half in _HALVES:
            scale, offset = panel.decode_outer_scale(first_step, half)
            for row in self._rows:
                products = builder.sitofp(emit_load(builder, self._get_accumulator(row, half, True), WORDS), FLOATS)
                factor = builder.fmul(scale, self._broadcast_field(row, first_step, SCALE_OFFSET))
                self._accumulate(row, half, (builder.fneg(offset), offset_sums[row][half]), (products, factor))

    def _emit_fp8_step(self, step: Any) -> None:
        builder, depth_count = self._builder, STEP_DEPTH // len(self._parts)
        self._prefetch_step(step)
        for part in self._parts:
            sums = [[FLOATS(None) for _ in _HALVES] for _ in self._rows]
            for depth in range(part * depth_count, (part + 1) * depth_count):
                halves = self._panel.decode_fp8(step, depth)
                for row, pair in enumerate(sums):
                    activation = self._broadcast_field(row, step, 4 * depth)
                    pair[:] = [fma(builder, activation, halves[half], pair[half]) for half in _HALVES]
            for half in _HALVES:
                scale, _ = self._panel.decode_scale(step, part, half)
                for row in self._rows:
                    self._accumulate(row, half, (sums[row][half], scale))

    def emit_tile(self) -> None:
        self._clear_accumulators()
        span_steps = I64(self._record_format.span_steps)
        with cgutils.for_range_slice(self._builder, I64(0), self._panel.step_count, span_steps) as (step, _):
            if not self._record_format.is_integer:
                self._emit_fp8_step(step)
            elif self._format.scale_type == ScaleType.INT8:
                self._emit_superblock(step)
            else:
                self._emit_integer_span(step)


def _emit_quantized_tile(builder: Any, parameters: tuple[Any, ...], *arguments: Any) -> None:
    weight_format, record_format, args = parameters[0], RecordFormat(*parameters[1:]), TileArguments(*arguments)
    for row_count in emit_row_count_cases(builder, args, get_tile_rows(weight_format)):
        _TileEmitter(builder, weight_format, record_format, range(row_count), args).emit_tile()


def get_quantized_tile_address(weight_format: WeightFormat, record_format: RecordFormat) -> int:
    """Return the compiled tile's address. `prefetch_stride` is per step, and C is `2 * TILE_ROWS` contiguous rows."""
    return compile_emitter(_emit_quantized_tile, (weight_format, *record_format), TILE_ARGUMENT_COUNT)
