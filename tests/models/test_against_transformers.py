import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from testing.random_models import (
    compute_logprob_differences,
    compute_reference_logprobs,
    make_greedy_params,
    make_random_prompt,
    save_tiny_model,
)
from tests.engine_helpers import SMOL, assert_matches_oracle, make_tiny_engine
from trunkline import SamplingParams


def make_rope_config(rope_type, **fields):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5000.0, **fields}}


ORIGINAL_CONTEXT = {"original_max_position_embeddings": 64}
FAMILIES = {
    "llama 2": ("llama", {"num_key_value_heads": 4}),
    "llama 3": (
        "llama",
        make_rope_config("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL_CONTEXT),
    ),
    "llama, linear RoPE, tied": ("llama", make_rope_config("linear", factor=4.0) | {"tie_word_embeddings": True}),
    "llama, dynamic RoPE, biases": (
        "llama",
        make_rope_config("dynamic", factor=2.0) | {"attention_bias": True, "mlp_bias": True},
    ),
    "mistral, sharded": ("mistral", {"sliding_window": None, "head_dim": 64, "shard_size": "100KB"}),
    "qwen2, one windowed layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}),
    "qwen2, YaRN": ("qwen2", make_rope_config("yarn", factor=16.0, **ORIGINAL_CONTEXT)),
    "qwen3, padded head_dim": ("qwen3", {"head_dim": 40, "num_key_value_heads": 1}),
}
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Name three rivers in Europe.",
]


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_matches_transformers(tmp_path, name, kernels):
    family, overrides = FAMILIES[name]
    model = save_tiny_model(tmp_path, family, **overrides)
    engine = make_tiny_engine(tmp_path, kernels=kernels, max_num_batched_tokens=48)
    for result in engine.generate([make_random_prompt(100), make_random_prompt(7, seed=1)], make_greedy_params(24)):
        assert_matches_oracle(model, result)


@pytest.fixture(scope="module")
def reference_model():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()


def test_real_weights_in_fp32_match_transformers(reference_model):
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    engine = make_tiny_engine(SMOL, dtype="float32", kv_cache_size="64MiB")
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for conversation, result in zip(conversations, engine.chat(conversations, make_greedy_params(40)), strict=True):
        assert (
            result.prompt_token_ids == tokenizer.apply_chat_template(conversation, add_generation_prompt=True).input_ids
        )
        assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
        assert_matches_oracle(reference_model, result)


# docs/accuracy.md documents these tolerances.
@pytest.mark.parametrize(
    ("kv_cache_type", "mean_tolerance", "p99_tolerance"), [("auto", 0.02, 0.15), ("q8", 0.03, 0.25), ("q4", 0.13, 1.0)]
)
def test_real_weights_at_default_precision_are_within_tolerance_of_fp32(
    reference_model, pytestconfig, kv_cache_type, mean_tolerance, p99_tolerance
):
    text = (pytestconfig.rootpath / "LICENSE").read_text()[:4000]
    engine = make_tiny_engine(SMOL, kv_cache_type=kv_cache_type, kv_cache_size="64MiB")
    [result] = engine.generate(text, SamplingParams(max_tokens=0, prompt_logprobs=0))
    tokens = result.prompt_token_ids
    expected = compute_reference_logprobs(reference_model, tokens)[range(len(tokens) - 1), tokens[1:]]
    errors = (torch.tensor([entry.logprob for entry in result.prompt_logprobs]) - expected).abs()
    assert errors.mean() < mean_tolerance and errors.quantile(0.99) < p99_tolerance


@pytest.mark.parametrize(("kv_cache_type", "mean_tolerance"), [("auto", 0.02), ("q8", 0.03), ("q4", 0.06)])
def test_real_weights_at_default_precision_match_between_warm_and_cold_runs(
    pytestconfig, kv_cache_type, mean_tolerance
):
    text = (pytestconfig.rootpath / "LICENSE").read_text()
    engine = make_tiny_engine(SMOL, kv_cache_type=kv_cache_type, kv_cache_size="128MiB")
    prompts = [text[:900] + text[start : start + 100] for start in range(2000, 8000, 1000)]
    cold = [
        engine.generate(prompt, make_greedy_params(16), cache_salt=str(index))[0]
        for index, prompt in enumerate(prompts)
    ]
    warm = engine.generate(prompts, make_greedy_params(16), cache_salt="0")
    differences = compute_logprob_differences(cold, warm)
    assert all(result.cached_tokens >= 128 for result in warm)
    assert len(differences) > 48 and differences.abs().mean() < mean_tolerance
