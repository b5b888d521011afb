"""The Triton kernels for quantized weights, in the interpreter, against `QuantizedWeight.dequantize`."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from testing.weight_formats import WEIGHT_FORMATS
from trunkline.kernels.ops import SILU, Activation
from trunkline.kernels.quantization import weight_format as formats
from trunkline.kernels.quantization.weight_format import CodeType, OffsetType, ScaleType, WeightFormat
from trunkline.kernels.triton.configs import H100, Gpu
from trunkline.kernels.triton.ops import Op, TritonOps
from trunkline.kernels.triton.quantized import configs, decode
from trunkline.kernels.triton.quantized.configs import LibraryMatmul, MatmulConfig, QuantizedKey
from trunkline.kernels.triton.quantized.layout import get_layout
from trunkline.models.config import MoeSpec
from trunkline.worker.autotune.kernel_checks import KernelMismatchError, check_experts, make_scaled_weight
from trunkline.worker.autotune.quantized_checks import (
    check_quantized_embedding,
    check_quantized_linear,
)

FP8, AWQ = WEIGHT_FORMATS["FP8"], WEIGHT_FORMATS["AWQ"]
FORMATS = [
    *WEIGHT_FORMATS.values(),
    WeightFormat(CodeType.INT8, 0, ScaleType.BF16, OffsetType.ZERO_POINT),
    WeightFormat(CodeType.INT4, 96, ScaleType.FP32),
    WeightFormat(CodeType.INT4, 512, ScaleType.BF16, OffsetType.ZERO_POINT),
]


def get_input_count(weight_format):
    """Where the format allows it, the row ends within a tile and within a group."""
    return 768 if weight_format.scale_type == ScaleType.INT8 else 608


@pytest.fixture
def ops():
    return TritonOps(torch.device("cpu"), torch.float16)


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_products_and_embeddings_match_the_dequantized_weight(ops, weight_format):
    weight = make_scaled_weight(ops, weight_format, 22, get_input_count(weight_format))
    check_quantized_linear(ops, weight, 3, bias=True, activation=None)
    check_quantized_linear(ops, weight, 17, bias=True, activation=SILU)
    check_quantized_embedding(ops, weight)


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_a_packed_row_has_the_planned_size(ops, weight_format):
    layer = ops.pack_weight(make_scaled_weight(ops, weight_format, 3, 4096))
    assert 0 <= (layer.weight.nbytes + layer.scales[0].nbytes) / 3 - weight_format.count_row_bytes(4096) <= 8


def convert_bf16(values, source_dtype, *_):
    """The interpreter's own conversion truncates, and mishandles subnormal values."""
    if source_dtype == tl.bfloat16:
        return (values.astype("uint32") << 16).view("float32")
    return torch.tensor(values).bfloat16().view(torch.uint16).numpy()


@triton.jit
def _decode_kernel(codes, scales, out, LAYOUT: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    rows, start = tl.arange(0, ROWS)[:, None], tl.program_id(0) * DEPTH
    weights = decode.load_weights(
        codes + rows * LAYOUT.row_length, scales + rows, None, start, LAYOUT, ROWS, DEPTH, tl.bfloat16, False
    )
    weights = weights.to(tl.float32) * decode.load_row_scales(scales + rows, LAYOUT, ROWS, tl.bfloat16)
    tl.store(out + rows * LAYOUT.inputs + start + tl.arange(0, DEPTH)[None, :], weights)


@pytest.mark.parametrize("weight_format", FORMATS, ids=str)
def test_decoding_is_exact_in_fp32_and_within_rounding_in_bf16(ops, monkeypatch, weight_format):
    """The interpreter cannot multiply bf16 matrices, but it can run the bit operations that are specific to bf16."""
    weight = make_scaled_weight(ops, weight_format, 16, 512)
    layer, expected, actual = ops.pack_weight(weight), weight.dequantize(), torch.empty(16, 512)
    ops.embed_tokens(torch.arange(16, dtype=torch.int32), layer, actual)
    # NVFP4's two scales are applied in the other order.
    torch.testing.assert_close(actual, expected, rtol=2e-7 * (weight_format == formats.NVFP4), atol=0)
    monkeypatch.setattr(interpreter, "_convert_float", convert_bf16)
    _decode_kernel[4,](layer.weight, layer.scales[0], actual, get_layout(weight_format, 512), 16, 128)
    has_minimum = weight_format.offset_type == OffsetType.MINIMUM
    torch.testing.assert_close(actual, expected, rtol=2**-6, atol=has_minimum * 2**-7 * expected.abs().max())


def swap_nibbles(layer):
    code_bytes = layer.weight.view(torch.uint8)
    return replace(layer, weight=(code_bytes >> 4 | code_bytes << 4).view(layer.weight.dtype))


def swap_scales(layer):
    return replace(layer, scales=(layer.scales[0].roll(1, -1),))


@pytest.mark.parametrize("corrupt", [swap_nibbles, swap_scales])
@pytest.mark.parametrize("weight_format", [AWQ, FP8, formats.Q4_K, formats.MXFP4], ids=str)
def test_a_swapped_nibble_or_scale_fails_the_checks(ops, monkeypatch, weight_format, corrupt):
    pack_weight, weight = ops.pack_weight, make_scaled_weight(ops, weight_format, 16, 256)
    monkeypatch.setattr(ops, "pack_weight", lambda *arguments, **_: corrupt(pack_weight(*arguments)))
    with pytest.raises(KernelMismatchError):
        check_quantized_linear(ops, weight, 3, bias=False, activation=None)
    with pytest.raises(KernelMismatchError):
        check_quantized_embedding(ops, weight)


# The last limit has the candidates of the one before it.
@pytest.mark.parametrize("max_rows", configs.ROW_LIMITS[:-1])
@pytest.mark.parametrize(("weight_format", "activation"), [(FP8, None), (formats.Q5_0, SILU)], ids=["fp8", "gated q5"])
def test_every_candidate_matches_the_dequantized_weight(ops, weight_format, activation, max_rows):
    key = QuantizedKey(weight_format, 48, 1120 if max_rows == 8 else 160, True, bool(activation), max_rows)
    weight, candidates = make_scaled_weight(ops, *key[:3]), configs.list_quantized_configs(H100, key)
    assert max_rows > 8 or all(config.splits > 1 for config in candidates)
    for config in [*candidates, *[configs.PLAIN_CONFIG] * (max_rows == 32)]:
        ops.quantized.configs = {key: config}
        check_quantized_linear(ops, weight, min(max_rows - 3, 131), bias=True, activation=activation)
        assert len(ops.quantized.configs) == 1


@pytest.mark.parametrize("method", LibraryMatmul)
def test_library_products_are_sliced_to_fit_the_workspace(ops, monkeypatch, method):
    monkeypatch.setattr(configs, "WORKSPACE_BYTES", 128 * 128)
    launches, key = [], QuantizedKey(FP8, 144, 64, True, False, 256)
    ops.quantized.configs[key] = method
    with ops.divert_launches(lambda launch: launches.append(launch.run(False, False))):
        check_quantized_linear(ops, make_scaled_weight(ops, *key[:3]), 131, bias=True, activation=None)
    assert len(launches) == 4


@pytest.mark.parametrize(
    ("row_count", "expert_formats", "reference_ops"),
    [
        (1, (formats.MXFP4, formats.MXFP4), set()),
        (9, (AWQ, None), {Op.EXPERTS}),
        (80, (formats.NVFP4, FP8), set()),
    ],
)
def test_quantized_experts_match_the_reference(ops, row_count, expert_formats, reference_ops):
    ops.reference_ops = reference_ops
    spec = MoeSpec(3, 2, 32, has_bias=True)
    check_experts(ops, row_count, 96, spec, Activation(1.702, 0, 2, 1), formats=expert_formats)


@pytest.mark.parametrize("gpu", [H100, Gpu(86, 82), Gpu(120, 188)])
def test_split_products_fit_the_workspace_and_have_no_empty_split(gpu):
    shapes = itertools.product((AWQ, FP8), (8, 576, 6144, 128_256), (32, 576, 2880, 14_336), configs.ROW_LIMITS)
    for weight_format, outputs, inputs, max_rows in shapes:
        key = QuantizedKey(weight_format, outputs, inputs, False, False, max_rows)
        for config in configs.list_quantized_configs(gpu, key, exhaustive=True):
            if isinstance(config, MatmulConfig) and config.splits > 1:
                tile_count = math.ceil(outputs / config.columns) * math.ceil(max_rows / config.rows)
                step_count = math.ceil(inputs / config.depth)
                assert tile_count <= configs.MAX_SPLIT_TILES and max_rows < configs.ROW_LIMITS[-1]
                assert 4 * tile_count * config.splits * config.rows * config.columns <= configs.WORKSPACE_BYTES
                assert math.ceil(step_count / config.splits) * (config.splits - 1) < step_count
