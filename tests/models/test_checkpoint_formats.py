"""Tests of published checkpoint formats: multimodal, FP8 and MXFP4."""

import json
import logging

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from testing.random_models import (
    BASE_CONFIG,
    FAMILY_CONFIGS,
    make_greedy_params,
    make_random_prompt,
    randomize_weights,
    save_family,
)
from tests.engine_helpers import assert_matches_oracle, make_tiny_engine

TOWER = {"hidden_size": 32, "intermediate_size": 32}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
TOWERS = {
    "gemma3": SIGLIP,
    "gemma4": SIGLIP | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    "qwen3_5": QWEN_TOWER,
    "qwen3_5_moe": QWEN_TOWER,
}


def assert_matches_model(model, model_directory, **options):
    engine = make_tiny_engine(model_directory, dtype="float32", max_model_len=512, **options)
    assert_matches_oracle(model, engine.generate(make_random_prompt(70), make_greedy_params(8))[0])


def save_multimodal_model(model_directory, config):
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    randomize_weights(model)
    model.save_pretrained(model_directory)
    return model


def save_quantized_checkpoint(model_directory, quantized, dequantized, quantization):
    """Write the `quantized` tensors as the checkpoint, and return a reference model with the `dequantized` ones."""
    save_file(dequantized, model_directory / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32, disable_mmap=True)
    (model_directory / "model.safetensors").unlink()
    save_file(quantized, model_directory / "model.safetensors")
    config = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return model


@pytest.mark.parametrize("name", TOWERS)
def test_multimodal_checkpoint_loads_its_text_model(tmp_path, name):
    # No published Gemma 3 soft-caps its logits, and transformers' multimodal class ignores the setting.
    text = BASE_CONFIG | FAMILY_CONFIGS[name][1] | ({"final_logit_softcapping": None} if name == "gemma3" else {})
    config = AutoConfig.for_model(name, text_config=text, vision_config=TOWERS[name])
    assert_matches_model(save_multimodal_model(tmp_path, config), tmp_path)


def test_gemma4_unified_loads_its_text_model(tmp_path):
    text = BASE_CONFIG | FAMILY_CONFIGS["gemma4"][1] | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    del text["hidden_size_per_layer_input"], text["vocab_size_per_layer_input"]
    vision = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16}
    config = AutoConfig.for_model(
        "gemma4_unified", text_config=text, vision_config=vision, audio_config={"audio_embed_dim": 8}
    )
    assert_matches_model(save_multimodal_model(tmp_path, config), tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        FAMILY_CONFIGS["mistral"],
        FAMILY_CONFIGS["ministral3"],
        ("ministral", {"head_dim": 32, "sliding_window": 40, "layer_types": ["full_attention", "sliding_attention"]}),
    ],
    ids=["mistral", "ministral3", "ministral"],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_mistral3_loads_its_text_model(tmp_path, model_type, settings, is_tied):
    text = BASE_CONFIG | settings | {"model_type": model_type, "tie_word_embeddings": is_tied}
    config = AutoConfig.for_model("mistral3", text_config=text, vision_config=SIGLIP, tie_word_embeddings=is_tied)
    model = save_multimodal_model(tmp_path, config)
    # Published checkpoints may have this setting only in text_config.
    saved_config = json.loads((tmp_path / "config.json").read_text())
    del saved_config["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(saved_config))
    assert_matches_model(model, tmp_path)


def test_mistral_with_layer_types_has_a_window_only_in_those_layers(tmp_path):
    save_family(tmp_path, "mistral", layer_types=["full_attention", "sliding_attention"])
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config.model_type == "ministral"
    assert_matches_model(model, tmp_path)


@pytest.mark.parametrize(
    ("scale_name", "block", "quantization"),
    [
        ("weight_scale_inv", (16, 48), {"quant_method": "fp8", "weight_block_size": [16, 48]}),
        ("weight_scale", (1, 999), {"quant_method": "compressed-tensors"}),
        ("weight_scale", (999, 999), {"quant_method": "fp8"}),
        ("weight_scale_inv", (999, 999), {"quant_method": "fp8", "weight_block_size": None}),
    ],
    ids=["per-block", "per-row", "per-tensor", "per-tensor-mistral"],
)
def test_fp8_checkpoint_matches_dequantized_model(tmp_path, caplog, scale_name, block, quantization):
    save_family(tmp_path, "qwen3_moe")
    dequantized = load_file(tmp_path / "model.safetensors")
    quantized = dict(dequantized)
    for name in [name for name in dequantized if name.endswith("_proj.weight")]:
        rows, columns = (torch.arange(size) // step for size, step in zip(dequantized[name].shape, block, strict=True))
        scales = torch.empty(rows[-1] + 1, columns[-1] + 1).uniform_(0.004, 0.02)
        quantized[name] = (dequantized[name] / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        quantized[name.replace("weight", scale_name)] = scales.squeeze() if scales.numel() == 1 else scales
        dequantized[name] = quantized[name].float() * scales[rows][:, columns]
    with caplog.at_level(logging.INFO):
        model = save_quantized_checkpoint(tmp_path, quantized, dequantized, quantization)
        assert_matches_model(model, tmp_path, kernels="reference")
    assert "(FP8)" in caplog.text


def test_mxfp4_checkpoint_matches_dequantized_model(tmp_path):
    save_family(tmp_path, "gpt_oss")
    dequantized = load_file(tmp_path / "model.safetensors")
    quantized = dict(dequantized)
    for name in [name for name in dequantized if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = quantized.pop(name).shape
        blocks = quantized[f"{name}_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        scales = quantized[f"{name}_scales"] = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        dequantized[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    assert_matches_model(
        save_quantized_checkpoint(tmp_path, quantized, dequantized, {"quant_method": "mxfp4"}),
        tmp_path,
        kernels="reference",
    )
