"""Writes a transformers model as GGUF in the way that llama.cpp's converter does, with the `gguf` package's names."""

import itertools
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral"), "llama"),
    **{name: name for name in ("smollm3", "qwen2", "qwen3", "gemma3", "gemma4")},
    **{"ministral3": "mistral3", "qwen3_moe": "qwen3moe", "qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe"},
    "gpt_oss": "gpt-oss",
}
_SIZE_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
_RENAMES = {
    r"\.(sinks|layer_scalar)$": r".\1.weight",
    r"\.dt_bias$": ".dt_proj.bias",
    r"(experts\.\w+_proj)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "experts.down_proj.scale",
}


def _describe_model(model, architecture):
    """Return the metadata keys without their architecture prefix, and the tensors that are derived from the config."""
    config = model.config.to_dict()
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    values = {key: next(filter(None, map(config.get, names.split())), None) for key, names in _SIZE_KEYS.items()}
    values["rope.freq_base"], derived = rope["rope_theta"], {}
    if rope["rope_type"] in ("yarn", "linear"):
        values |= {key: rope.get(name) for key, name in _ROPE_KEYS.items()} | {"rope.scaling.type": rope["rope_type"]}
    if rope["rope_type"] == "llama3":
        frequencies = model.model.rotary_emb.inv_freq
        unscaled = rope["rope_theta"] ** -(torch.arange(len(frequencies)) / len(frequencies))
        derived["rope_freqs.weight"] = unscaled / frequencies
    if architecture == "smollm3":
        values["attention.rope_pattern"] = [*map(bool, config["no_rope_layers"])]
    if architecture.startswith("qwen35"):
        values["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config["layer_types"]]
        values["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        values["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
    if architecture == "gemma4":
        layers = [model.config.per_layer_config[index] for index in range(config["num_hidden_layers"])]
        values["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
        values["attention.key_length_swa"], values["attention.key_length"] = layers[0].head_dim, layers[-1].head_dim
        values["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
        values["feed_forward_length"] = [layer.mlp.up_proj.out_features for layer in model.model.layers]
        pair_count = layers[-1].head_dim // 2
        is_rotated = torch.arange(pair_count) < pair_count * rope["partial_rotary_factor"]
        derived["rope_freqs.weight"] = torch.where(is_rotated, 1, 1e30)
    return {key: value for key, value in values.items() if value is not None}, derived


def _split_experts(model, architecture):
    """Yield views of the parameters, in which each of the experts' projections is `[experts, outputs, inputs]`."""
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        is_gpt_oss = architecture == "gpt-oss"
        view = tensor.mT if is_gpt_oss and tensor.ndim == 3 else tensor
        if "gate_up_proj" in name and architecture != "gemma4":
            parts = (view[:, 0::2], view[:, 1::2]) if is_gpt_oss else view.chunk(2, 1)
            yield from zip((name.replace("gate_up", kind) for kind in ("gate", "up")), parts, strict=True)
        else:
            yield name, view


def _tile_value_heads(tensor, name, config):
    axis, head_count = int("out_proj" in name), config.linear_num_value_heads
    head_dim = 1 if tensor.shape[axis] == head_count else config.linear_value_head_dim
    rows = tensor.movedim(axis, 0)
    start = len(rows) - head_count * head_dim
    tiled = rows[start:].unflatten(0, (config.linear_num_key_heads, -1, head_dim)).transpose(0, 1).flatten(0, 2)
    return torch.cat([rows[:start], tiled]).movedim(0, axis)


def _convert_tensor(tensor, name, architecture, config):
    if architecture in ("llama", "smollm3", "mistral3") and re.search(r"[qk]_proj", name):
        return tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    if "linear_attn" in name and "norm" not in name:
        return _tile_value_heads(-tensor.exp() if "A_log" in name else tensor.squeeze(), name, config)
    if architecture in ("gemma3", "qwen35", "qwen35moe") and name.endswith("norm.weight") and "linear_attn" not in name:
        return tensor + 1
    return tensor.squeeze(0) if "shared_expert_gate" in name else tensor


def convert_model(model, tensor_types=(TensorType.F32,)):
    """Return the architecture, metadata and tensors of `model`. A tensor is an array and a type.

    The matrices take `tensor_types` in turn, and are rounded to them in `model`, which then remains an exact oracle.
    """
    architecture = ARCHITECTURES[model.config.model_type.removesuffix("_text")]
    metadata, derived = _describe_model(model, architecture)
    (architecture_id,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map, types = gguf.get_tensor_name_map(architecture_id, metadata["block_count"]), itertools.cycle(tensor_types)
    tensors = {name: (tensor.numpy(), TensorType.F32) for name, tensor in derived.items()}
    for name, tensor in _split_experts(model, architecture):
        converted = _convert_tensor(tensor, name, architecture, model.config).contiguous()
        is_matrix = converted.ndim > 1 and not name.endswith("bias") and converted.shape[-1] % 32 == 0
        tensor_type = next(types) if is_matrix else TensorType.F32
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        stored_name = name_map.get_name(name, (".weight", ".bias", ".scale"))
        tensors[stored_name] = gguf.quantize(converted.numpy().copy(), tensor_type), tensor_type
        rounded = gguf.dequantize(gguf.quantize(tensor.contiguous().numpy(), tensor_type), tensor_type)
        tensor.copy_(torch.from_numpy(rounded))
    return architecture, {f"{architecture}.{key}": value for key, value in metadata.items()}, tensors


def make_random_blocks(shape, tensor_type, seed=0):
    """Return random bytes for a tensor of `shape`, in which every block decodes to small finite values."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    block_count = np.prod(shape) // block_size
    candidates = np.random.default_rng(seed).integers(256, size=(40 * block_count, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        magnitudes = np.abs(gguf.dequantize(candidates, tensor_type)).max(1)
    blocks = candidates[(magnitudes > 0.01) & (magnitudes < 1000)][:block_count]
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(path, architecture, metadata, tensors, **options):
    """Write the files, and return the path of the first shard. `options` are those of `gguf.GGUFWriter`."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (array, tensor_type) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
