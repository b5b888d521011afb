"""Compares the tensors of GGUF files with the `gguf` package's, and their models with transformers."""

import logging

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as TensorType

from testing.random_models import FAMILY_CONFIGS, make_greedy_params, make_random_prompt, save_tiny_model
from tests.engine_helpers import assert_matches_oracle, make_tiny_engine
from tests.models.gguf_writer import convert_model, make_random_blocks, write_gguf
from trunkline.kernels.quantization.weight_format import Q8_0
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.models.loader.gguf.blocks import unpack_rows
from trunkline.models.loader.gguf.source import GgufSource
from trunkline.models.loader.gguf.tensor_types import NATIVE_TYPES

QUANTIZED_TYPES = [TensorType(key) for key, tensor_type in NATIVE_TYPES.items() if tensor_type.format]
MIXED_TYPES = (TensorType.Q8_0, TensorType.Q5_0, TensorType.Q4_0, TensorType.MXFP4, TensorType.F16)
_LLAMA_3_ROPE = {
    **{"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
_GEMMA_3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_DELTA_NET_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 32}
# GGUF does not store Mistral's window, Gemma 3's layer types and attention scale, or Qwen3-MoE's dense layers.
OVERRIDES = {
    "llama": {"rope_parameters": _LLAMA_3_ROPE, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": None},
    "smollm3": {"head_dim": 16},
    "gemma3": {
        **{"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32},
        "rope_parameters": _GEMMA_3_ROPE,
    },
    "gemma4_moe": {"moe_intermediate_size": 32},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [], "moe_intermediate_size": 32},
    "qwen3_5": _DELTA_NET_HEADS,
    "qwen3_5_moe": _DELTA_NET_HEADS,
}


def make_model(directory, family, **overrides):
    model_type, settings = FAMILY_CONFIGS.get(family, (family, {}))
    settings = {"tie_word_embeddings": False, "intermediate_size": 96} | settings | OVERRIDES.get(family, {})
    return save_tiny_model(directory / "original", model_type, **settings | overrides)


def assert_file_matches_oracle(path, model):
    # The reference kernels do not quantize activations, so the tolerance is that of fp32.
    engine = make_tiny_engine(path, kernels="reference", dtype="float32", max_model_len=256)
    [result] = engine.generate(make_random_prompt(100), make_greedy_params(4))
    assert_matches_oracle(model, result)


def open_source(path):
    checkpoint = Checkpoint.from_pretrained(str(path))
    return GgufSource(checkpoint.gguf, checkpoint.fetch_weight_files())


def fuse_tensors(tensors, fused_module, modules):
    for name in [name for name in tensors if f".{modules[0]}." in name]:
        parts = [name.replace(f".{modules[0]}.", f".{module}.") for module in modules]
        arrays, tensor_types = zip(*map(tensors.pop, parts), strict=True)
        fused = np.concatenate(arrays, int("_exps" in name))
        tensors[name.replace(f".{modules[0]}.", f".{fused_module}.")] = fused, tensor_types[0]


@pytest.mark.parametrize("tensor_type", QUANTIZED_TYPES, ids=lambda tensor_type: tensor_type.name)
def test_native_type_equals_the_library_dequantization(tensor_type):
    rows = make_random_blocks((6, 512), tensor_type)
    expected = torch.from_numpy(gguf.dequantize(rows, tensor_type))
    weight = unpack_rows(rows, NATIVE_TYPES[tensor_type])
    assert NATIVE_TYPES[tensor_type][:3] == (tensor_type.name, *gguf.GGML_QUANT_SIZES[tensor_type])
    assert torch.equal(weight.dequantize(), expected)
    for tensor in (tensor for tensor in weight.tensors if tensor is not None):
        original = tensor.clone()
        tensor.copy_(original.unflatten(1, (-1, 2)).flip(2).flatten(1))
        assert not torch.equal(weight.dequantize(), expected), "swapped codes or scales were not detected"
        tensor.copy_(original)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", *FAMILY_CONFIGS])
def test_family_with_mixed_types_matches_transformers(family, tmp_path):
    model = make_model(tmp_path, family)
    assert_file_matches_oracle(write_gguf(tmp_path / "model.gguf", *convert_model(model, MIXED_TYPES)), model)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_shards_with_fused_tensors_match_transformers(family, tmp_path):
    model = make_model(tmp_path, family)
    architecture, metadata, tensors = convert_model(model, [TensorType.Q8_0])
    fuse_tensors(tensors, "attn_qkv_gate", ["attn_qkv", "attn_gate"])
    fuse_tensors(tensors, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])
    fuse_tensors(tensors, "attn_qkv", ["attn_q", "attn_k", "attn_v"])
    fuse_tensors(tensors, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"])
    metadata[f"{architecture}.nextn_predict_layers"] = 1
    metadata[f"{architecture}.block_count"] += 1
    for name in ("nextn.enorm", "attn_norm"):
        tensors[f"blk.{model.config.num_hidden_layers}.{name}.weight"] = tensors["output_norm.weight"]
    write_gguf(tmp_path / "model.gguf", architecture, metadata, tensors, split_max_tensors=12, small_first_shard=True)
    assert_file_matches_oracle(max(tmp_path.glob("model-*.gguf")), model)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Return a converted Qwen3.5 in which `ffn_down` and `ssm_out` have two K-quant blocks in each row."""
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 128}
    return convert_model(make_model(tmp_path_factory.mktemp("wide"), "qwen3_5", intermediate_size=512, **heads))


def replace_tensor(directory, converted, name, tensor_type):
    """Return a source in which the tensor `name` is random blocks of `tensor_type`, and that tensor's values."""
    architecture, metadata, tensors = converted
    rows = make_random_blocks(tensors[name][0].shape, tensor_type)
    path = write_gguf(directory / "model.gguf", architecture, metadata, tensors | {name: (rows, tensor_type)})
    return open_source(path), torch.from_numpy(gguf.dequantize(rows, tensor_type))


def assert_within_8_bit_rounding(weight, expected):
    assert weight.format == Q8_0
    errors, magnitudes = ((x.abs().unflatten(1, (-1, 32)).amax(2)) for x in (weight.dequantize() - expected, expected))
    assert (errors <= magnitudes / 200 + 1e-5).all()


def test_range_of_a_matrix_is_read_exactly(wide_model, tmp_path):
    source, expected = replace_tensor(tmp_path, wide_model, "blk.0.ffn_down.weight", TensorType.Q5_K)
    weight = source.read_matrix("model.layers.0.mlp.down_proj.weight", slice(5, 40), slice(256, 512))
    assert torch.equal(weight.dequantize(), expected[5:40, 256:])


@pytest.mark.parametrize("type_name", ["Q4_1", "Q2_K", "Q3_K", "IQ4_XS"])
def test_rare_type_is_converted_to_8_bits_and_logged(wide_model, tmp_path, type_name, caplog):
    with caplog.at_level(logging.WARNING, "trunkline"):
        source, expected = replace_tensor(tmp_path, wide_model, "blk.0.ffn_down.weight", TensorType[type_name])
    name = "model.layers.0.mlp.down_proj.weight"
    assert source.get_format(name) == Q8_0 and f"1 of type {type_name}" in caplog.text
    assert_within_8_bit_rounding(source.read_matrix(name, slice(0, 64), slice(0, 512)), expected)


def test_value_heads_that_share_a_block_are_reordered(wide_model, tmp_path):
    source, stored = replace_tensor(tmp_path, wide_model, "blk.0.ssm_out.weight", TensorType.Q4_K)
    weight = source.read_matrix("model.layers.0.linear_attn.out_proj.weight", slice(0, 64), slice(0, 512))
    assert_within_8_bit_rounding(weight, stored.unflatten(1, (4, 128))[:, [0, 2, 1, 3]].flatten(1))
