"""Tests of engines on quantized checkpoints, against transformers on the same values in fp32."""

import json
import logging

import pytest
import torch

from testing.random_models import (
    compute_reference_logprobs,
    get_logprobs,
    make_greedy_params,
    make_random_prompt,
    save_family,
    save_tiny_model,
)
from tests.engine_helpers import assert_matches_oracle, make_tiny_engine
from tests.models.quantized_checkpoints import CASES, make_modelopt_settings, quantize_checkpoint
from trunkline import StartupError

ALIGNED_MOE = {"intermediate_size": 96, "moe_intermediate_size": 32}
# RoPE rotates 64 of 128 channels, so the keys' order moves whole groups of 32.
ALIGNED_QWEN3_5 = {"head_dim": 128, "num_attention_heads": 2, "linear_value_head_dim": 32, "intermediate_size": 96}
PROJECTIONS = r"layers\..*(?<!per_layer)_proj(_qkv|_z)?"


def run_engine(model_directory, caplog, **options):
    with caplog.at_level(logging.INFO):
        engine = make_tiny_engine(
            model_directory, **{"kernels": "reference", "dtype": "float32", "max_model_len": 128} | options
        )
    return engine.generate(make_random_prompt(40), make_greedy_params(4))[0]


@pytest.mark.parametrize(
    ("family", "overrides", "case"),
    [
        ("qwen3_moe", ALIGNED_MOE, "awq"),
        ("qwen3_moe", ALIGNED_MOE, "compressed-MXFP4"),
        # The values keep the checkpoint's order, in the output gate and with the value norm's padding too.
        ("qwen3_5", ALIGNED_QWEN3_5 | {"partial_rotary_factor": 0.125}, "gptq-v1"),
        ("gemma4", {"head_dim": 96, "global_head_dim": 96, "intermediate_size": 96}, "compressed-int4"),
        ("qwen3_5", ALIGNED_QWEN3_5 | {"partial_rotary_factor": 0.5}, "compressed-FP8_BLOCK"),
    ],
)
def test_checkpoint_runs_without_dequantizing(tmp_path, caplog, family, overrides, case):
    save_family(tmp_path, family, **overrides)
    encode, settings = CASES[case]
    if family == "gemma4":
        encoders = {r"(o|down)_proj": CASES["compressed-int4-asymmetric"][0], PROJECTIONS: encode}
    else:
        encoders = {PROJECTIONS: encode}
    model = quantize_checkpoint(tmp_path, encoders, settings)
    assert_matches_oracle(model, run_engine(tmp_path, caplog))
    assert "The weights take" in caplog.text and "dequantized" not in caplog.text


@pytest.mark.parametrize(
    ("case", "overrides", "expected_message"),
    [
        ("gptq-activation-order", {"intermediate_size": 96}, "dequantized from INT4"),
        ("awq", {"intermediate_size": 88}, "2 quantized matrices, such as model.layers.0.mlp.down_proj"),
    ],
)
def test_matrix_without_a_kernel_layout_is_dequantized_and_logged(tmp_path, caplog, case, overrides, expected_message):
    save_tiny_model(tmp_path, head_dim=32, **overrides)
    zero_bias = {"model.layers.0.mlp.up_proj.bias": torch.zeros(overrides["intermediate_size"])}
    model = quantize_checkpoint(tmp_path, {PROJECTIONS: CASES[case][0]}, CASES[case][1], zero_bias)
    assert_matches_oracle(model, run_engine(tmp_path, caplog))
    assert expected_message in caplog.text


def test_experts_in_different_formats_are_dequantized_and_logged(tmp_path, caplog):
    save_family(tmp_path, "qwen3_moe", **ALIGNED_MOE)
    encode, settings = CASES["awq"]
    model = quantize_checkpoint(tmp_path, {r"(?<!experts\.3)\.\w+_proj": encode}, settings)
    assert_matches_oracle(model, run_engine(tmp_path, caplog))
    assert "6 matrices that the config describes as quantized, such as model.layers.0.mlp.experts" in caplog.text


@pytest.fixture(scope="module")
def mixed_checkpoint(tmp_path_factory):
    """Return a ModelOpt checkpoint with a side file, KV scales, and FP8, NVFP4 and float parts in one projection."""
    directory = tmp_path_factory.mktemp("mixed")
    # With every expert selected, rounding cannot change the routing.
    save_family(directory, "qwen3_moe", **ALIGNED_MOE, num_experts=2)
    encoders = {"q_proj": CASES["modelopt-fp8"][0], r"v_proj|mlp\..*_proj|lm_head": CASES["modelopt-nvfp4"][0]}
    kv_scales = {f"model.layers.0.self_attn.{kind}_proj.{kind}_scale": torch.tensor(0.02) for kind in "kv"}
    model = quantize_checkpoint(directory, encoders, None, kv_scales)
    layers = {"q_proj": "FP8"} | dict.fromkeys(("v_proj", "mlp.*_proj", "lm_head"), "NVFP4")
    quantized_layers = {module: {"quant_algo": algorithm} for module, algorithm in layers.items()}
    settings = make_modelopt_settings("MIXED_PRECISION", quantized_layers=quantized_layers, ignore=[])
    (directory / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return directory, model


def test_mixed_checkpoint_matches_in_the_reference_backend(mixed_checkpoint, caplog):
    directory, model = mixed_checkpoint
    assert_matches_oracle(model, run_engine(directory, caplog, quantization="modelopt_fp4"))
    assert "(FP8+NVFP4)" in caplog.text and "dequantized" not in caplog.text


def test_mixed_checkpoint_matches_in_the_cpu_backend(mixed_checkpoint, caplog):
    directory, model = mixed_checkpoint
    result = run_engine(directory, caplog, kernels="cpu")
    logprobs = compute_reference_logprobs(model, result.prompt_token_ids + result.token_ids)[-5:-1]
    # The CPU kernels quantize the activations.
    torch.testing.assert_close(get_logprobs(result), logprobs[range(4), result.token_ids], atol=0.06, rtol=0)


def test_quantization_option_must_match_a_quantized_checkpoint(mixed_checkpoint):
    with pytest.raises(StartupError, match=r"--quantization int8 does not match .* FP8\+NVFP4 \(modelopt\)"):
        make_tiny_engine(mixed_checkpoint[0], quantization="int8")


def test_undeclared_formats_are_planned_like_declared_ones(tmp_path):
    save_tiny_model(tmp_path, head_dim=32, intermediate_size=96)
    encode, settings = CASES["modelopt-fp8"]
    quantize_checkpoint(tmp_path, {PROJECTIONS: encode}, None)

    def get_weight_bytes(**options):
        return make_tiny_engine(tmp_path, kernels="reference", **options).cache_stats()["weight_bytes"]

    undeclared_bytes, float_bytes = get_weight_bytes(), get_weight_bytes(load_format="dummy")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert undeclared_bytes == get_weight_bytes(load_format="dummy") < 0.6 * float_bytes
