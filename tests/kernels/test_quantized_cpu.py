from dataclasses import replace

import llvmlite.binding as llvm
import pytest
import torch
from llvmlite import ir

from trunkline.kernels.cpu import linear
from trunkline.kernels.cpu.ops import CpuOps
from trunkline.kernels.cpu.quantized import integer_ops
from trunkline.kernels.cpu.simd import WORDS
from trunkline.kernels.cpu.target import HAS_AVX2, HAS_AVX512
from trunkline.kernels.ops import SILU, MoeLayer, MoeWorkspace
from trunkline.kernels.quantization import weight_format as formats
from trunkline.kernels.quantization.random_weight import make_random_weight
from trunkline.kernels.quantization.weight_format import CodeType, OffsetType, ScaleType, WeightFormat

FORMATS = [
    formats.Q8_0,
    formats.Q4_K,
    formats.Q5_K,
    formats.Q6_K,
    formats.MXFP4,
    formats.NVFP4,
    WeightFormat(CodeType.INT8, 0, ScaleType.FP32),
    WeightFormat(CodeType.INT8, 32, ScaleType.FP16, OffsetType.ZERO_POINT),
    WeightFormat(CodeType.INT4, 128, ScaleType.BF16, OffsetType.ZERO_POINT),
    WeightFormat(CodeType.FP8, 128, ScaleType.FP32),
]
each_format = pytest.mark.parametrize("weight_format", FORMATS, ids=str)


@pytest.fixture(scope="module")
def ops():
    return CpuOps(torch.float32, thread_count=2)


@pytest.fixture
def generator():
    return torch.Generator().manual_seed(0)


def get_depth(weight_format):
    """Return a depth at which a group of 128 leaves a short last group."""
    return 512 if weight_format.scale_type == ScaleType.INT8 else 320


def make_exact_activations(row_count, depth, generator):
    """Return rows that quantize without rounding, so that the weights' decoding is checked tightly."""
    x = torch.randint(-63, 64, (row_count, depth), generator=generator).float()
    x[:, 0::32], x[:, 1::32] = 127, 0
    return x * 2.0 ** torch.randint(-8, -4, (row_count, 1), generator=generator)


def run_linear(ops, x, weight, bias=None):
    out = torch.full((len(x), weight.shape[0]), torch.nan)
    ops.run_linear(x, ops.pack_weight(weight, bias), out)
    return out


def get_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@each_format
def test_linear_equals_the_dequantized_product(ops, generator, weight_format):
    weight = make_random_weight(weight_format, (37, get_depth(weight_format)), generator)
    x, bias = make_exact_activations(13, weight.shape[1], generator), torch.randn(37, generator=generator)
    expected = x @ weight.dequantize().T + bias
    # Only 8-bit products drop low bits.
    tolerance = 2e-3 if weight_format.code_type == CodeType.INT8 else 1e-5
    actual = run_linear(ops, x, weight, bias)
    assert get_relative_error(actual, expected) < tolerance
    for row_count in range(1, 13):
        assert torch.equal(run_linear(ops, x[:row_count], weight, bias), actual[:row_count])

    swapped_codes = weight.codes.clone()
    swapped_codes[:, [2, 3]] = weight.codes[:, [3, 2]]
    for faulty in (replace(weight, codes=swapped_codes), replace(weight, scales=weight.scales[[1, 0, *range(2, 37)]])):
        assert get_relative_error(run_linear(ops, x, faulty, bias), expected) > 5 * tolerance


@each_format
def test_largest_codes_and_activations_do_not_overflow(ops, generator, weight_format):
    weight = make_random_weight(weight_format, (16, get_depth(weight_format)), generator)
    code_type = weight_format.code_type
    weight.codes.fill_({CodeType.FP8: 0x7E, CodeType.FP4: 7}.get(code_type, 2**code_type.bits - 1))
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, weight.shape[1])
    assert get_relative_error(run_linear(ops, x, weight), x @ weight.dequantize().T) < 0.01


@each_format
def test_embedding_is_exact_and_the_weight_has_its_planned_size(ops, generator, weight_format):
    weight = make_random_weight(weight_format, (64, get_depth(weight_format)), generator)
    layer, out = ops.pack_weight(weight), torch.empty(64, weight.shape[1])
    token_ids = torch.randperm(64, generator=generator, dtype=torch.int32)
    ops.embed_tokens(token_ids, layer, out)
    torch.testing.assert_close(out, weight.dequantize()[token_ids], rtol=1e-6, atol=1e-8)
    assert layer.weight.nbytes == 64 * weight_format.count_row_bytes(weight.shape[1])


@pytest.mark.parametrize("weight_format", [formats.Q8_0, formats.Q4_K], ids=str)
def test_rows_of_any_magnitude_round_alike_and_only_a_non_finite_row_is_lost(ops, generator, weight_format):
    weight = make_random_weight(weight_format, (32, 512), generator)
    x = torch.randn(7, 512, generator=generator) * torch.tensor([1e-12, 1, 1e12, 0, 1, 1, 1])[:, None]
    x[4, 100], x[5, 7], x[6, 300] = torch.nan, torch.inf, -torch.inf
    actual, expected = run_linear(ops, x, weight), x @ weight.dequantize().T
    assert all(get_relative_error(actual[row], expected[row]) < 0.015 for row in range(3))
    assert actual[3].abs().max() < 1e-20
    assert not actual[4:].isfinite().any()


def test_dropped_product_bits_leave_no_bias(ops, generator):
    weight = make_random_weight(formats.Q8_0, (256, 2048), generator)
    x = make_exact_activations(8, 2048, generator)
    x[4:] *= torch.arange(2048) % 32 < 8
    errors = run_linear(ops, x, weight) - x @ weight.dequantize().T
    assert (errors.mean(1).abs() < 0.3 * errors.std(1)).all()


def test_gated_product_of_more_rows_than_scratch_memory_holds(ops, generator, monkeypatch):
    monkeypatch.setattr(linear, "_ROW_BLOCK_BYTES", 1 << 30)
    weight = make_random_weight(formats.Q4_K, (2 * 21, 8192), generator)
    x = make_exact_activations(400, 8192, generator)
    out = torch.zeros(400, 30)
    ops.run_gated_linear(x, ops.pack_weight(weight, gated=True), out[:, 4:25])
    gate, up = (x @ weight.dequantize().T).chunk(2, 1)
    assert get_relative_error(out[:, 4:25], torch.nn.functional.silu(gate) * up) < 1e-5
    assert not out[:, :4].any() and not out[:, 25:].any()


def test_replayed_step_quantizes_its_new_activations(ops, generator):
    weight = make_random_weight(formats.Q4_K, (64, 256), generator)
    layer, x, out = ops.pack_weight(weight), torch.empty(3, 256), torch.empty(3, 64)
    replay = ops.record_step(lambda: ops.run_linear(x, layer, out))
    for _ in range(3):
        x.copy_(make_exact_activations(3, 256, generator))
        replay()
        assert get_relative_error(out, x @ weight.dequantize().T) < 1e-5


def test_experts_equal_dequantized_experts(ops, generator):
    row_count, hidden_size, intermediate_size, expert_count, top_k = 9, 96, 64, 5, 2
    shapes = (expert_count, 2 * intermediate_size, hidden_size), (expert_count, hidden_size, intermediate_size)
    weights = [make_random_weight(formats.MXFP4, shape, generator, magnitude=0.3) for shape in shapes]
    biases = [torch.randn(shape[:2], generator=generator) for shape in shapes]
    x, router_logits = (torch.randn(row_count, size, generator=generator) for size in (hidden_size, expert_count))
    pair_count, outputs = row_count * top_k, []
    workspace = MoeWorkspace(
        torch.empty(2, pair_count, dtype=torch.int32),
        torch.empty(row_count, top_k),
        torch.empty(3 * expert_count + 4, dtype=torch.int32),
        *(torch.empty(pair_count, size) for size in (hidden_size, intermediate_size, hidden_size)),
    )
    for gate_up, down in (weights, [weight.dequantize() for weight in weights]):
        matrices = ops.pack_weight(gate_up, biases[0], gated=True), ops.pack_weight(down, biases[1])
        outputs.append(torch.empty(row_count, hidden_size))
        ops.run_fused_moe(x, router_logits, MoeLayer(*matrices, top_k, True, None, SILU), workspace, outputs[-1])
    assert get_relative_error(*outputs) < 0.02


@pytest.mark.skipif(not HAS_AVX2, reason="VNNI is an x86 extension")
def test_dot_product_compiles_to_one_vnni_instruction(monkeypatch):
    monkeypatch.setattr(integer_ops, "HAS_VNNI", True)
    monkeypatch.setattr(integer_ops, "SUMS_PAIRS_IN_INT16", False)
    function = ir.Function(ir.Module(), ir.FunctionType(WORDS, [integer_ops.BYTES, WORDS]), "multiply")
    builder = ir.IRBuilder(function.append_basic_block())
    dot_product = integer_ops.DotProduct(builder, max_code=255, shift=0)
    dot_product.add_products(*function.args)
    builder.ret(dot_product.get_total())
    machine = llvm.Target.from_default_triple().create_target_machine(cpu="znver4" if HAS_AVX512 else "alderlake")
    assert machine.emit_assembly(llvm.parse_assembly(str(function.module))).count("vpdpbusd") == 1
