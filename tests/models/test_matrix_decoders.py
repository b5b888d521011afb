"""Tests that each safetensors layout decodes to the values that its writer defines."""

import pytest
import torch
from safetensors.torch import save_file

from tests.models.quantized_checkpoints import CASES
from trunkline import StartupError
from trunkline.config.engine_options import EngineOptions
from trunkline.models.loader.matrix_transforms import dequantize_matrix
from trunkline.models.loader.safetensors_source import SafetensorsSource
from trunkline.models.loader.weight_loader import WeightLoader
from trunkline.models.quantization_config import parse_quantization
from trunkline.worker.backend_selection import select_ops

MODULE, SHAPE = "model.layers.0.mlp.down_proj", (200, 384)
NAME, WHOLE = f"{MODULE}.weight", (slice(0, SHAPE[0]), slice(0, SHAPE[1]))
EXPERTS = "model.layers.0.mlp.experts"


def encode_case(case, shape=SHAPE):
    return CASES[case][0](torch.randn(shape) / 16)


def parse_scheme(settings):
    return parse_quantization({"quantization_config": settings}, "float32", None)


def open_source(path, tensors, settings, shapes=None):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return SafetensorsSource([path], shapes or {NAME: SHAPE}, set(), parse_scheme(settings))


def open_module(path, tensors, settings):
    return open_source(path, {f"{MODULE}.{key}": tensor for key, tensor in tensors.items()}, settings)


def read_values(source, *ranges, name=NAME):
    return dequantize_matrix(source.read_matrix(name, *ranges))


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", CASES)
def test_any_range_equals_the_writers_dequantization(tmp_path, case):
    tensors, expected = encode_case(case)
    source = open_module(tmp_path / "file", tensors, CASES[case][1])
    assert source.get_format(NAME) == parse_scheme(CASES[case][1]).get_format(NAME)
    assert (source.get_format(NAME) is None) == (case == "gptq-activation-order")
    for ranges in (WHOLE, (slice(51, 133), slice(128, 256)), (slice(199, 200), slice(256, 384))):
        assert torch.equal(read_values(source, *ranges), expected[ranges])


@pytest.fixture(scope="module", params=["cpu", "triton"])
def ops(request):
    return select_ops(EngineOptions(device="cpu", kernels=request.param, dtype="float32", threads=1), None)


@pytest.mark.parametrize("case", CASES)
def test_backend_multiplies_by_the_writers_dequantization(tmp_path, ops, case):
    shape = (32, 256)
    tensors, expected = encode_case(case, shape)
    tensors = {f"{MODULE}.{key}": tensor for key, tensor in tensors.items()}
    source = open_source(tmp_path / "file", tensors, CASES[case][1], {NAME: shape})
    layer = WeightLoader(source, ops).load_linear([(MODULE, shape[0])], shape[1])
    # Inputs of equal magnitude with zeros between them are exact in the CPU's quantized activations.
    x, out = torch.randn(4, shape[1]).sign() * torch.eye(2).repeat(2, shape[1] // 2), torch.empty(4, shape[0])
    ops.run_linear(x, layer, out)
    # Without VNNI, products of 8-bit codes lose their lowest bits. Swapping two scales gives an error near 0.1.
    torch.testing.assert_close(out, x @ expected.T, atol=5e-3 if "W8" in case else 1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_swapped_nibbles_or_scales_change_the_values(tmp_path, case):
    tensors, expected = encode_case(case)
    code_key = next(key for key in ("qweight", "weight_packed", "weight") if key in tensors)
    code_bytes = tensors[code_key].view(torch.uint8)
    faults = {code_key: (code_bytes << 4 | code_bytes >> 4).view(tensors[code_key].dtype)}
    for key, tensor in tensors.items():
        if "scale" in key and key != "input_scale":
            is_scalar = tensor.numel() == 1
            faults[key] = 1 / tensor if is_scalar else tensor.float().flatten().roll(1).view_as(tensor).to(tensor.dtype)
    assert len(faults) > 1
    for key, tensor in faults.items():
        source = open_module(tmp_path / key, tensors | {key: tensor}, CASES[case][1])
        assert not torch.allclose(read_values(source, *WHOLE), expected, atol=1e-3)


def test_gptq_v1_zero_point_of_zero_borrows_from_its_neighbor(tmp_path):
    tensors, _ = encode_case("gptq-v2")
    tensors["qzeros"] &= 0x0F0FF0F0
    expected = read_values(open_module(tmp_path / "v2", tensors, CASES["gptq-v2"][1]), *WHOLE)
    tensors["qzeros"] -= 0x11111111
    assert torch.equal(read_values(open_module(tmp_path / "v1", tensors, CASES["gptq-v1"][1]), *WHOLE), expected)


@pytest.mark.parametrize("case", ["fp8-block", "compressed-NVFP4", "compressed-int4"])
def test_stacked_experts_are_split_into_gate_and_up(tmp_path, case):
    experts = [encode_case(case, (192, 128)) for _ in range(3)]
    keys = set(experts[0][0]) - {"weight_shape", "input_scale"}
    suffixes = {"weight": "", "weight_scale_inv": "_scale_inv"}
    tensors = {
        f"{EXPERTS}.gate_up_proj{suffixes.get(key, f'.{key}')}": torch.stack([parts[key] for parts, _ in experts])
        for key in keys
    }
    shapes = {f"{EXPERTS}.{name}_proj.weight": (3, 96, 128) for name in ("gate", "up")}
    source = open_source(tmp_path / "file", tensors, CASES[case][1], shapes)
    for index, name in enumerate(shapes):
        assert source.get_format(name)
        for expert, (_, expected) in enumerate(experts):
            actual = read_values(source, slice(5, 96), slice(64, 128), expert, name=name)
            assert torch.equal(actual, expected.chunk(2)[index][5:, 64:])


def test_experts_in_different_formats_are_read_as_floats(tmp_path):
    experts = [encode_case(case, (64, 128)) for case in ("compressed-int4", "compressed-FP8")]
    tensors = {
        f"{EXPERTS}.{expert}.down_proj.{key}": tensor
        for expert, (parts, _) in enumerate(experts)
        for key, tensor in parts.items()
    }
    name = f"{EXPERTS}.down_proj.weight"
    source = open_source(tmp_path / "file", tensors, CASES["compressed-int4"][1], {name: (2, 64, 128)})
    assert source.get_format(name) is None
    for expert, (_, expected) in enumerate(experts):
        assert torch.equal(source.read_matrix(name, slice(0, 64), slice(6, 100), expert), expected[:, 6:100])


@pytest.mark.parametrize(
    ("case", "changes", "expected_message"),
    [
        ("fp8-block", {"weight_scale_inv": None}, "missing .*weight_scale_inv"),
        ("fp8-block", {"weight_scale_inv": torch.ones(5, 101)}, r"weight_scale_inv has shape \[5, 101\]"),
        ("fp8-block", {"weight": torch.zeros(SHAPE, dtype=torch.float8_e5m2)}, "F8_E5M2"),
        ("modelopt-nvfp4", {"weight_scale_2": None}, "weight_scale has dtype F8_E4M3"),
        ("modelopt-nvfp4", {"pre_quant_scale": torch.ones(384)}, "contains .*pre_quant_scale"),
        ("compressed-int4", {"weight_packed": torch.zeros(200, 36, dtype=torch.int32)}, "4 or 8 bits"),
        ("compressed-int4", {"weight_scale": None}, "weight_packed has dtype I32"),
        ("awq", {"qweight": torch.zeros(48, 200, dtype=torch.int32)}, "qweight has shape"),
        ("gptq-v1", {"bias": torch.ones(200)}, "contains .*bias"),
        ("gptq-v1", {"g_idx": torch.full([384], 6, dtype=torch.int32)}, "g_idx has an index outside"),
        ("gptq-symmetric", {"qzeros": torch.zeros(12, 25, dtype=torch.int32)}, "checkpoint_format"),
    ],
)
def test_inconsistent_tensor_is_named_in_the_error(tmp_path, case, changes, expected_message):
    tensors = {key: tensor for key, tensor in (encode_case(case)[0] | changes).items() if tensor is not None}
    with pytest.raises(StartupError, match=expected_message):
        read_values(open_module(tmp_path / "file", tensors, CASES[case][1]), *WHOLE)
