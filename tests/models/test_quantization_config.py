"""Tests that a config alone gives each matrix's format and the model's true size."""

import json

import pytest

from tests.cli.helpers import run_cli_json
from trunkline import StartupError
from trunkline.kernels.quantization.weight_format import NVFP4, Q8_0
from trunkline.models.config_parser import parse_config
from trunkline.models.quantization_config import parse_quantization
from trunkline.models.weights import ModelSpec
from trunkline.worker.fingerprint import list_quantization_parts

HIDDEN, INTERMEDIATE, VOCAB = 256, 512, 1000
LLAMA = {
    **{"model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "vocab_size": VOCAB},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128},
}
LAYER_WEIGHTS, LAYER_ROWS = 4 * HIDDEN**2 + 3 * HIDDEN * INTERMEDIATE, 5 * HIDDEN + 2 * INTERMEDIATE
INT4_GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128}}
MODULES = [
    "self_attn.q_proj",
    "linear_attn.in_proj_a",
    "mlp.gate",
    "mlp.experts.up_proj",
    "mlp.shared_expert.gate_proj",
]


def count_weight_bytes(raw_config, quantization=None):
    return ModelSpec(parse_config(raw_config, quantization)).count_weight_bytes(2)


def parse_settings(settings, requested=None):
    return parse_quantization({"quantization_config": settings}, None, requested)


def make_compressed_settings(*groups, **settings):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups)), **settings}


@pytest.mark.parametrize(
    ("settings", "bytes_per_weight", "bytes_per_row"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, 1, 4),
        # Each row holds its own copy of a block's scale.
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 1 + 4 / 128, 0),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 0.5 + 3 / 128, 0),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}, 0.5 + 2 / 32, 0),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": False, "desc_act": True}, 1, 3),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}, 2, 0),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}, 0.5 + 1 / 16, 4),
        (make_compressed_settings(INT4_GROUP, ignore=["lm_head"]), 0.5 + 2 / 128, 0),
    ],
)
def test_layers_are_counted_at_their_quantized_size(settings, bytes_per_weight, bytes_per_row):
    saved_bytes = count_weight_bytes(LLAMA) - count_weight_bytes(LLAMA | {"quantization_config": settings})
    assert saved_bytes == 2 * ((2 - bytes_per_weight) * LAYER_WEIGHTS - bytes_per_row * LAYER_ROWS)


def test_gpt_oss_120b_is_planned_at_its_published_size():
    # transformers' defaults for this family are the shape of gpt-oss-120b, whose files hold 65.25 GB of tensors.
    raw_config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    assert count_weight_bytes(raw_config) == pytest.approx(65.25e9, rel=1e-3)


def test_plan_reads_side_files_and_the_quantization_option(tmp_path):
    path = tmp_path / "llama_config.json"
    path.write_text(json.dumps(LLAMA))
    plan = run_cli_json("plan", path, "--quantization", "int8")
    int8_bytes = (2 * LAYER_WEIGHTS + 2 * VOCAB * HIDDEN) * 34 // 32 + 5 * 4 * HIDDEN
    assert (plan["quantization"], plan["weight_bytes"]) == ("INT8", int8_bytes)
    side_file = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (tmp_path / "llama_hf_quant_config.json").write_text(json.dumps(side_file))
    plan = run_cli_json("plan", path)
    fp8_bytes = count_weight_bytes(LLAMA | {"quantization_config": {"quant_method": "fp8"}})
    assert (plan["quantization"], plan["widened_from"], plan["weight_bytes"]) == ("FP8", None, fp8_bytes)


@pytest.mark.parametrize(
    ("settings", "expected_bits"),
    [
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.1.mlp.gate", "in_proj_a"]}, [8, 0, 0, 8, 8]),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.1.self_attn", "layers.10"]}, [0, 8, 0, 8, 8]),
        ({"quant_method": "mxfp4"}, [0, 0, 0, 4, 0]),
        ({"quant_algo": "NVFP4", "ignore": ["model.language_model.layers.1.self_attn*"]}, [0, 4, 0, 4, 4]),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "model.language_model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
                    "model.language_model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                },
            },
            [8, 0, 0, 4, 0],
        ),
        (
            {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*shared_expert.*": {}, "+:.*attn.q.*": {"bits": 8}}},
            [8, 0, 0, 4, 0],
        ),
        (
            make_compressed_settings(
                INT4_GROUP,
                {"targets": [r"re:.*experts\.\d+\.up_proj$"], "weights": {"type": "float"}},
                ignore=["re:.*linear_attn.*"],
            ),
            [4, 0, 0, 8, 4],
        ),
    ],
)
def test_patterns_select_each_modules_format(settings, expected_bits):
    formats = [parse_settings(settings).get_format(f"model.layers.1.{module}.weight") for module in MODULES]
    assert [weight_format.code_type.bits if weight_format else 0 for weight_format in formats] == expected_bits


def test_head_is_quantized_only_where_the_method_does_so():
    def get_head_format(settings, requested=None):
        return parse_settings(settings, requested).get_format("lm_head.weight")

    assert get_head_format({"quant_method": "awq"}) is None
    assert get_head_format({"quant_algo": "NVFP4"}) == NVFP4
    assert get_head_format(None, "int4") == Q8_0


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ({"bits": 4, "group_size": 64}, "quant_method=None"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": "128"}, "group_size='128'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:(": {}}}, "not valid"),
        ({"quant_method": "awq", "version": "GEMV"}, "version='gemv'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo='W4A8_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        (make_compressed_settings(INT4_GROUP, format="marlin-24"), "format='marlin-24'"),
        (make_compressed_settings(INT4_GROUP | {"weights": {"num_bits": 2}}), "num_bits=2"),
        (make_compressed_settings(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (
            make_compressed_settings(transform_config={"config_groups": {"v": {"apply": [{"location": "input"}]}}}),
            "transform_config",
        ),
        ("fp8", "not valid"),
    ],
)
def test_unsupported_scheme_is_named_in_the_error(settings, expected_message):
    with pytest.raises(StartupError, match=expected_message):
        parse_settings(settings)


def test_option_may_name_the_checkpoints_own_scheme():
    awq = {"quant_method": "awq"}
    assert parse_settings(awq, "awq") == parse_settings(awq, "int4") == parse_settings(awq)
    with pytest.raises(StartupError, match="--quantization gptq does not match"):
        parse_settings(awq, "gptq")
    with pytest.raises(StartupError, match="--quantization awq requires a checkpoint in that format"):
        parse_settings(None, "awq")


@pytest.mark.parametrize("settings", [None, {"quant_method": "fp8"}, {"quant_method": "mxfp4"}])
def test_checkpoints_of_earlier_releases_keep_their_fingerprint_and_value_order(settings):
    raw_config = {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "quantization_config": settings}
    config = parse_config(raw_config)
    assert list_quantization_parts(config.quantization, is_dummy=False) == []
    (output_projection,) = (matrix for matrix in ModelSpec(config).matrices if "o_proj" in matrix.modules[0][0])
    channel_indices = output_projection.inputs[0].channel_indices
    assert channel_indices == config.attention_specs[0].channel_indices != sorted(channel_indices)
