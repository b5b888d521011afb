"""Translates GGUF metadata into the config.json that llama.cpp's converter read."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trunkline.errors import StartupError
from trunkline.models.loader.gguf.header import Metadata, TensorInfo

Config = dict[str, Any]
ROPE_DIVISORS = "rope_freqs.weight"

_REQUIRED = object()
_POSITION_KEYS = ("context_length", "rope.scaling.original_context_length", "attention.sliding_window")
_YARN_KEYS = {
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "mscale_all_dim": "yarn_log_multiplier",
    "truncate": "yarn_truncate",
}
# The converter does not store Gemma 3's attention scale. Only the 27B model, with 62 layers, has a different one.
_GEMMA_3_27B_LAYERS = 62


class _Settings:
    """The metadata keys of a file's architecture, and its tensors."""

    def __init__(self, name: str, metadata: Metadata, tensors: dict[str, TensorInfo]) -> None:
        self.name, self.tensors, self._metadata = name, tensors, metadata
        self.architecture = metadata["general.architecture"]
        self._max_size = max(len(tensors), *(size for tensor in tensors.values() for size in tensor.shape))
        # The blocks of the multi-token prediction head follow the decoder's layers.
        self.layer_count: int = self.get("block_count") - self.get("nextn_predict_layers", 0)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self._metadata.get(f"{self.architecture}.{key}", default)
        if value is _REQUIRED:
            raise StartupError(f"{self.name} has no metadata key {self.architecture}.{key}.")
        # Describing a model with a corrupted size, such as a billion layers, would exhaust the memory.
        sizes = value if isinstance(value, tuple) else (value,)
        if key not in _POSITION_KEYS and any(type(size) is int and size > self._max_size for size in sizes):
            raise StartupError(f"{self.name} sets {self.architecture}.{key}={value}, which its tensors cannot hold.")
        return value

    def get_layer_value(self, key: str, index: int = 0, default: Any = _REQUIRED) -> Any:
        """Return the value for layer `index` of `key`, which is a scalar or has an entry for each layer."""
        value = self.get(key, default)
        return value[index] if isinstance(value, tuple) else value

    def get_layer_flags(self, key: str, default_period: int) -> list[bool]:
        """Return a flag for each layer. `key` holds the flags, or a period whose last layer has the flag cleared."""
        pattern = self.get(key, default_period)
        if isinstance(pattern, tuple):
            return [*map(bool, pattern[: self.layer_count])]
        return [not pattern or (index + 1) % pattern > 0 for index in range(self.layer_count)]

    @property
    def head_dim(self) -> int:
        return self.get("attention.key_length", 0) or (
            self.get("embedding_length") // self.get_layer_value("attention.head_count")
        )

    def has_tensor(self, suffix: str) -> bool:
        return any(name.endswith(suffix) for name in self.tensors)

    def read_rope_divisors(self) -> list[float]:
        """Return the number that divides each RoPE frequency, or an empty list if the file has none."""
        if (tensor := self.tensors.get(ROPE_DIVISORS)) is None:
            return []
        if tensor.type.name != "F32" or tensor.shape != (self.head_dim // 2,):
            raise StartupError(f"{self.name} stores {ROPE_DIVISORS} as {tensor.type.name} with shape {tensor.shape}.")
        return np.frombuffer(tensor.file.read_range(tensor.offset, tensor.size), "<f4").tolist()


def _get_rope(settings: _Settings, default_theta: float = 1e4) -> Config:
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", default_theta)}
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear", 0))
    rope_type = settings.get("rope.scaling.type", "linear" if factor else "none")
    if rope_type == "none":
        return rope
    rope |= {"rope_type": rope_type, "factor": factor}
    if rope_type == "yarn":
        original_length = settings.get("rope.scaling.original_context_length", settings.get("context_length"))
        stored = {name: settings.get(f"rope.scaling.{key}", None) for name, key in _YARN_KEYS.items()}
        rope |= {"original_max_position_embeddings": original_length}
        rope |= {name: value for name, value in stored.items() if value is not None}
        rope |= {"mscale": 1.0} if rope.get("mscale_all_dim") else {}
    return rope


def _get_common_settings(settings: _Settings) -> Config:
    head_count, head_dim = settings.get_layer_value("attention.head_count"), settings.head_dim
    rotary_fraction = settings.get("rope.dimension_count", head_dim) / head_dim
    config = {
        "vocab_size": settings.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": settings.layer_count,
        "max_position_embeddings": settings.get("context_length"),
        "hidden_size": settings.get("embedding_length"),
        "num_attention_heads": head_count,
        "num_key_value_heads": settings.get_layer_value("attention.head_count_kv", 0, head_count),
        "head_dim": head_dim,
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _get_rope(settings),
        "tie_word_embeddings": "output.weight" not in settings.tensors,
        "attention_bias": settings.has_tensor("attn_output.bias"),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if intermediate_size := settings.get_layer_value("feed_forward_length", 0, 0):
        config["intermediate_size"] = intermediate_size
    if rotary_fraction != 1:
        config["rope_parameters"]["partial_rotary_factor"] = rotary_fraction
    return config if settings.get("attention.causal", True) else config | {"is_causal": False}


def _configure_llama(settings: _Settings) -> Config:
    if expert_count := settings.get("expert_count", 0):
        raise StartupError(f"{settings.name} is a Mixtral model (expert_count={expert_count}), which is not supported.")
    return {
        "model_type": "llama",
        "mlp_bias": settings.has_tensor("ffn_down.bias"),
        "rope_frequency_divisors": settings.read_rope_divisors(),
    }


def _configure_smollm3(settings: _Settings) -> Config:
    uses_rope = settings.get_layer_flags("attention.rope_pattern", 4)
    return _configure_llama(settings) | {"model_type": "smollm3", "no_rope_layers": [*map(int, uses_rope)]}


def _configure_mistral3(settings: _Settings) -> Config:
    if not (beta := settings.get("attention.temperature_scale", 0)):
        return _configure_llama(settings) | {"model_type": "mistral", "sliding_window": None}
    return {"model_type": "ministral3", "rope_parameters": _get_rope(settings) | {"llama_4_scaling_beta": beta}}


def _get_expert_settings(settings: _Settings, top_k_name: str = "num_experts_per_tok") -> Config:
    return {
        "num_experts": settings.get("expert_count"),
        top_k_name: settings.get("expert_used_count"),
        "moe_intermediate_size": settings.get_layer_value("expert_feed_forward_length"),
    }


def _configure_qwen3_5(settings: _Settings) -> Config:
    value_head_count = settings.get("ssm.time_step_rank")
    is_recurrent = settings.get_layer_flags("attention.recurrent_layers", settings.get("full_attention_interval", 4))
    return {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in is_recurrent],
        "partial_rotary_factor": settings.get("rope.dimension_count") / settings.head_dim,
        "linear_conv_kernel_dim": settings.get("ssm.conv_kernel"),
        "linear_num_key_heads": settings.get("ssm.group_count"),
        "linear_num_value_heads": value_head_count,
        "linear_key_head_dim": settings.get("ssm.state_size"),
        "linear_value_head_dim": settings.get("ssm.inner_size") // value_head_count,
    }


def _configure_qwen3_5_moe(settings: _Settings) -> Config:
    return {
        **_configure_qwen3_5(settings),
        **_get_expert_settings(settings),
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": settings.get("expert_shared_feed_forward_length"),
    }


def _get_window_settings(settings: _Settings, default_period: int) -> Config:
    window = settings.get("attention.sliding_window", 0)
    is_sliding = settings.get_layer_flags("attention.sliding_window_pattern", default_period)
    layer_types = ["sliding_attention" if flag and window else "full_attention" for flag in is_sliding]
    return {"layer_types": layer_types} | ({"sliding_window": window} if window else {})


def _get_gemma_settings(settings: _Settings, full_attention_rope: Config) -> Config:
    sliding_rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 1e4)}
    return _get_window_settings(settings, 6) | {
        "rope_parameters": {"full_attention": full_attention_rope, "sliding_attention": sliding_rope},
        "final_logit_softcapping": settings.get("final_logit_softcapping", 0) or None,
    }


def _configure_gemma3(settings: _Settings) -> Config:
    hidden_size_per_head = settings.get("embedding_length") // settings.get("attention.head_count")
    is_27b = settings.layer_count == _GEMMA_3_27B_LAYERS
    return _get_gemma_settings(settings, _get_rope(settings, 1e6)) | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": hidden_size_per_head if is_27b else settings.head_dim,
    }


def _configure_gemma4(settings: _Settings) -> Config:
    # The converter encodes proportional RoPE as divisors of 1 for the rotated pairs and 1e30 for the others.
    divisors = settings.read_rope_divisors() or [1]
    rope = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    config = _get_gemma_settings(settings, _get_rope(settings, 1e6) | rope)
    sliding_index, full_index = map(config["layer_types"].index, ("sliding_attention", "full_attention"))
    first_size, last_size = (settings.get_layer_value("feed_forward_length", index) for index in (0, -1))
    has_values = any(f"blk.{full_index}.{name}.weight" in settings.tensors for name in ("attn_v", "attn_qkv"))
    if settings.get("expert_count", 0):
        config |= _get_expert_settings(settings, "top_k_experts") | {"enable_moe_block": True}
    return config | {
        "model_type": "gemma4_text",
        "head_dim": settings.get("attention.key_length_swa"),
        "global_head_dim": settings.head_dim,
        "num_key_value_heads": settings.get_layer_value("attention.head_count_kv", sliding_index),
        "num_global_key_value_heads": settings.get_layer_value("attention.head_count_kv", full_index),
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": last_size == 2 * first_size,
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
    }


def _configure_gpt_oss(settings: _Settings) -> Config:
    rope = _get_rope(settings)
    return _get_window_settings(settings, 2) | {
        "model_type": "gpt_oss",
        "num_local_experts": settings.get("expert_count"),
        "num_experts_per_tok": settings.get("expert_used_count"),
        "intermediate_size": settings.get_layer_value("expert_feed_forward_length"),
        # Older files omit the setting, which is false in the published checkpoints.
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


_ARCHITECTURES: dict[str, Callable[[_Settings], Config]] = {
    "llama": _configure_llama,
    "smollm3": _configure_smollm3,
    "mistral3": _configure_mistral3,
    "qwen2": lambda settings: {"model_type": "qwen2"},
    "qwen3": lambda settings: {"model_type": "qwen3"},
    "qwen3moe": lambda settings: _get_expert_settings(settings) | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen35": _configure_qwen3_5,
    "qwen35moe": _configure_qwen3_5_moe,
    "gemma3": _configure_gemma3,
    "gemma4": _configure_gemma4,
    "gpt-oss": _configure_gpt_oss,
}


def check_architecture(name: str, metadata: Metadata) -> None:
    if (architecture := metadata.get("general.architecture")) not in _ARCHITECTURES:
        raise StartupError(
            f"{name} has the GGUF architecture {architecture!r}, which is not supported. The supported architectures "
            f"are {', '.join(_ARCHITECTURES)}."
        )
    if rotation_key := next((key for key in metadata if ".hadamard." in key), None):
        raise StartupError(f"{name} has rotated weights ({rotation_key}), which are not supported.")


def build_config(name: str, metadata: Metadata, tensors: dict[str, TensorInfo]) -> Config:
    if "token_embd.weight" not in tensors:
        raise StartupError(f"{name} has no token_embd.weight, so it is an adapter or a vocabulary, not a model.")
    try:
        settings = _Settings(name, metadata, tensors)
        return _get_common_settings(settings) | _ARCHITECTURES[settings.architecture](settings)
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise StartupError(f"The metadata of {name} has a value of the wrong type or range: {error}") from error
