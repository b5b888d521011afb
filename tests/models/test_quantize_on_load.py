"""Tests of `--quantization` on a float checkpoint."""

import logging
import re

import pytest
import torch

from testing.random_models import (
    VOCAB_SIZE,
    compute_reference_logprobs,
    make_greedy_params,
    make_random_prompt,
    save_tiny_model,
)
from tests.engine_helpers import assert_matches_oracle, make_tiny_engine
from trunkline import StartupError
from trunkline.kernels.quantization.weight_format import Q8_0
from trunkline.models.loader.quantizing_source import QuantizingSource, quantize_matrix
from trunkline.models.loader.random_source import RandomSource
from trunkline.models.quantization_config import parse_quantization
from trunkline.worker import weight_self_check
from trunkline.worker.kv_quantization.sample_text import load_sample_tokens

NAME = "model.layers.0.mlp.up_proj.weight"
METHODS = ["fp8", "int8", "int4"]


def get_layer_format(method):
    return parse_quantization({}, None, method).get_format(NAME)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(("method", "max_error"), [("fp8", 0.028), ("int8", 0.0056), ("int4", 0.079)])
def test_error_is_near_the_formats_limit(method, max_error):
    x = torch.randn(500, 576, generator=torch.Generator().manual_seed(0)) / 20
    x[0], x[1], x[2] = 0, x[1].abs(), x[2] * 1e-9
    values = quantize_matrix(x, get_layer_format(method)).dequantize()
    assert compute_relative_error(values, x) < max_error
    assert not values[0].any() and compute_relative_error(values[1], x[1]) < max_error


def test_int4_search_beats_rounding_to_each_groups_range():
    x = torch.randn(200, 32, generator=torch.Generator().manual_seed(0))
    low, high = x.aminmax(dim=1, keepdim=True)
    scales = (high - low) / 15
    zero_points = (-low / scales).round()
    rounded = (((x / scales).round() + zero_points).clamp(0, 15) - zero_points) * scales
    searched = quantize_matrix(x, get_layer_format("int4")).dequantize()
    assert compute_relative_error(searched, x) < 0.96 * compute_relative_error(rounded, x)


@pytest.mark.parametrize("method", METHODS)
def test_shard_has_the_values_of_the_whole_matrix(method):
    shapes, device = {NAME: (40, 576)}, torch.device("cpu")
    floats = RandomSource(shapes, lambda name: None, device, torch.bfloat16, 0)
    source = QuantizingSource(floats, shapes, parse_quantization({}, None, method), device)
    whole, shard = (slice(0, 40), slice(0, 576)), (slice(7, 21), slice(288, 480))
    assert torch.equal(
        source.read_matrix(NAME, *shard).dequantize(), source.read_matrix(NAME, *whole).dequantize()[shard]
    )


@pytest.mark.parametrize("method", METHODS)
def test_engine_runs_the_quantized_weights_and_reports_their_kl(tmp_path, caplog, monkeypatch, method):
    monkeypatch.setattr(weight_self_check, "_CHECK_TOKENS", 48)
    model = save_tiny_model(tmp_path, head_dim=32, intermediate_size=96)
    tokens = load_sample_tokens("self_check.txt", 48, None, VOCAB_SIZE)
    expected = compute_reference_logprobs(model, tokens)
    for name, weight in model.state_dict().items():
        if weight.dim() == 2:
            weight.copy_(quantize_matrix(weight, get_layer_format(method) if "layers" in name else Q8_0).dequantize())
    expected_kl = float((expected.exp() * (expected - compute_reference_logprobs(model, tokens))).sum(-1).mean())
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            engine = make_tiny_engine(tmp_path, kernels="reference", quantization=method, max_model_len=128)
    assert_matches_oracle(model, engine.generate(make_random_prompt(20), make_greedy_params(4))[0])
    reports = re.findall(rf"Self-check \((\w+)\): {method.upper()} weights give KL (\S+)", caplog.text)
    assert [origin for origin, _ in reports] == ["measured", "cached"]
    assert [float(kl) for _, kl in reports] == pytest.approx([expected_kl] * 2, rel=0.06)


def test_stored_blocks_are_reused_only_with_the_same_quantization(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_self_check, "_CHECK_TOKENS", 8)

    def count_cached_tokens(method):
        options = {"kernels": "reference", "cache_dir": str(tmp_path), "max_model_len": 128, "quantization": method}
        engine = make_tiny_engine(tiny_model[0], **options)
        [result] = engine.generate(make_random_prompt(70), make_greedy_params(1))
        engine.core.offload_manager.drain_queues()
        return result.cached_tokens

    assert [count_cached_tokens(method) for method in (None, "int8", "int4", "int8", None)] == [0, 0, 0, 64, 64]


def test_non_finite_weight_is_named_in_the_error(tmp_path):
    model = save_tiny_model(tmp_path, head_dim=32)
    model.state_dict()[NAME][3, 5] = torch.inf
    model.save_pretrained(tmp_path)
    for method in METHODS:
        with pytest.raises(StartupError, match=f"{NAME} cannot be quantized"):
            make_tiny_engine(tmp_path, kernels="reference", quantization=method)
