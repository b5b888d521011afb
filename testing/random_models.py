"""Tiny checkpoints with random weights. transformers saves them and serves as their reference implementation."""

import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from trunkline import SamplingParams
from trunkline.api import Result

VOCAB_SIZE = 211
BASE_CONFIG: dict[str, Any] = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
}

_SLIDING_WINDOW_CONFIG = {
    "head_dim": 32,
    "sliding_window": 40,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_GEMMA_4_CONFIG = _SLIDING_WINDOW_CONFIG | {
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "final_logit_softcapping": 5.0,
}
_DELTA_NET_CONFIG = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 24},
}
_MINISTRAL_3_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    **{"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 32},
}
_MOE_CONFIG = {"num_experts": 6, "moe_intermediate_size": 24}
# Each config has every layer type of its family, and a sliding window shorter than the test prompts.
FAMILY_CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 40}),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": _MINISTRAL_3_ROPE, "pad_token_id": None}),
    "smollm3": ("smollm3", {"num_hidden_layers": 3, "no_rope_layer_interval": 2, "pad_token_id": None}),
    "gemma3": ("gemma3_text", _SLIDING_WINDOW_CONFIG | {"query_pre_attn_scalar": 24, "final_logit_softcapping": 5.0}),
    "gemma4": (
        "gemma4_text",
        _GEMMA_4_CONFIG | {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA_4_CONFIG
        | _MOE_CONFIG
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt_oss": (
        "gpt_oss",
        _SLIDING_WINDOW_CONFIG
        | {
            "intermediate_size": 32,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "max_position_embeddings": 131_072,
        },
    ),
    "qwen3_moe": (
        "qwen3_moe",
        _MOE_CONFIG | {"head_dim": 32, "num_experts_per_tok": 2, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET_CONFIG),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _DELTA_NET_CONFIG | _MOE_CONFIG | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 40},
    ),
}


@torch.no_grad()
def randomize_weights(model: Any) -> None:
    """Reinitialize `model`, whose default weights give almost uniform attention and would hide an incorrect key."""
    has_norm_offset = model.config.model_type.startswith(("gemma3", "qwen3_5"))
    for name, parameter in model.state_dict().items():
        if "A_log" in name:
            # Decay slowly, so that recurrent states persist across many blocks.
            parameter.uniform_(-6, -2)
        elif "norm" in name or "scal" in name:
            parameter.uniform_(0.7, 1.5).sub_(float(has_norm_offset and "linear_attn" not in name))
            # Gemma 4 has an attention scale of 1 and relies on the query norm's weight to scale the scores.
            parameter /= 4 if "q_norm" in name and model.config.model_type.startswith("gemma4") else 1
        else:
            parameter.normal_(std=0.5 if "bias" in name else 1.5 * parameter.shape[-1] ** -0.5)


def save_tiny_model(directory: Path | str, family: str = "llama", shard_size: str = "1GB", **overrides: Any) -> Any:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **BASE_CONFIG | overrides), dtype=torch.float32
    )
    randomize_weights(model)
    model.save_pretrained(directory, max_shard_size=shard_size)
    return model.eval()


def save_family(directory: Path | str, name: str, **overrides: Any) -> Any:
    """Save a random checkpoint of `FAMILY_CONFIGS[name]` to `directory`, and return the transformers model.

    The LM head is untied by default: with Gemma's scaled embeddings, a tied random head only repeats the last token.
    """
    model_type, settings = FAMILY_CONFIGS[name]
    return save_tiny_model(directory, model_type, **{"tie_word_embeddings": False} | settings | overrides)  # type: ignore[arg-type]


def make_random_prompt(length: int, seed: int = 0) -> list[int]:
    rng = random.Random(seed)
    return [rng.randrange(VOCAB_SIZE) for _ in range(length)]


def make_greedy_params(max_tokens: int, **fields: Any) -> SamplingParams:
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=0, **fields)


def get_logprobs(result: Result) -> Tensor:
    return torch.tensor([entry.logprob for entry in result.choices[0].logprobs])


def compute_logprob_differences(first: list[Result], second: list[Result]) -> Tensor:
    """Return the logprob differences between two runs, up to the token at which each pair of outputs diverges."""
    differences = []
    for a, b in zip(first, second, strict=True):
        is_common_prefix = (torch.tensor(a.token_ids) == torch.tensor(b.token_ids)).cumprod(0).bool()
        differences.append((get_logprobs(a) - get_logprobs(b))[is_common_prefix])
    return torch.cat(differences)


@torch.no_grad()
def compute_reference_logprobs(model: Any, tokens: list[int]) -> Tensor:
    """Return logprobs of shape `[len(tokens), vocab_size]`, in which row `i` predicts token `i + 1`."""
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)
