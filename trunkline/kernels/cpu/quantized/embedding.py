"""Looks up token embeddings in a quantized packed matrix."""

from typing import Any

import numpy as np
from numba.core import cgutils
from torch import Tensor

from trunkline.kernels.cpu.emitters import compile_emitter
from trunkline.kernels.cpu.program import Instruction, make_instruction
from trunkline.kernels.cpu.quantized.panels import QUAD_DEPTH, STEP_DEPTH, PanelDecoder
from trunkline.kernels.cpu.simd import FLOATS, I64, as_pointer, call_native, emit_offset, emit_store, read_words
from trunkline.kernels.cpu.target import LANES, PANEL_WIDTH
from trunkline.kernels.quantization.weight_format import CodeType, WeightFormat


def _emit_dequantize_column(
    builder: Any, weight_format: WeightFormat, address: Any, column: Any, depth: Any, out: Any
) -> None:
    panel = PanelDecoder(builder, weight_format, address, depth)
    is_first_half, lane = builder.icmp_unsigned("<", column, I64(LANES)), builder.urem(column, I64(LANES))

    def extract_column(halves: Any, index: Any = lane) -> Any:
        return builder.extract_element(builder.select(is_first_half, *halves), index)

    with cgutils.for_range(builder, panel.step_count) as step:
        group_size = STEP_DEPTH // panel.groups_per_step
        for part in range(panel.groups_per_step):
            halves = [panel.decode_scale(step.index, part, half) for half in (0, 1)]
            scale, offset = map(extract_column, zip(*halves, strict=True))
            for index in range(part * group_size, (part + 1) * group_size):
                if weight_format.code_type == CodeType.FP8:
                    code = extract_column(panel.decode_fp8(step.index, index))
                else:
                    byte_index = emit_offset(builder, I64(index % QUAD_DEPTH), lane, QUAD_DEPTH)
                    quad = panel.decode_quad(step.index, index // QUAD_DEPTH)
                    code = builder.uitofp(extract_column(quad, byte_index), FLOATS.element)
                target = emit_offset(builder, builder.add(out, I64(4 * index)), step.index, 4 * STEP_DEPTH)
                emit_store(builder, target, builder.fsub(builder.fmul(code, scale), offset))


def _embed_quantized_kernel(arguments: int, row: int, scratch: int) -> None:
    dequantize_column, token_ids, panels, panel_bytes, width, out, out_stride = read_words(arguments, 7)
    token = as_pointer(token_ids, np.int32)[row]
    panel = panels + token // PANEL_WIDTH * panel_bytes
    call_native(dequantize_column, (panel, token % PANEL_WIDTH, width, out + row * out_stride))


def make_quantized_embed_instruction(
    token_ids: Tensor, panels: Tensor, weight_format: WeightFormat, out: Tensor
) -> Instruction:
    return make_instruction(
        _embed_quantized_kernel, len(out), compile_emitter(_emit_dequantize_column, weight_format, 4),
        token_ids, panels, panels.stride(0), out.shape[1], out, 4 * out.stride(0),
    )  # fmt: skip
