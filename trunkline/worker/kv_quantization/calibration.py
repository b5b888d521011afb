"""Calibrates the key means and smoothing scales that a quantized cache applies to keys.

Keys have large constant offsets and a few outlier channels, which would dominate a per-token scale. The statistics
come from a built-in text and never from requests, so they cannot leak user data.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from trunkline.kernels.kv_cache import KeyTransform
from trunkline.kernels.kv_layout import BLOCK_SIZE, KVLayout, LayerFormat, count_key_mean_rows
from trunkline.kernels.reference.ops import apply_hadamard, apply_rope, read_kv_tensor
from trunkline.models.config import AttentionSpec, ModelConfig
from trunkline.models.decoder import Decoder
from trunkline.models.layers.rotary_embedding import build_rope_table
from trunkline.worker.kv_quantization.sample_text import prefill_tokens
from trunkline.worker.memory_plan import BatchLimits

# The first keys are attention sinks, whose distribution differs from that of the other keys.
_SKIPPED_TOKENS = 4
_MAX_SMOOTHING_SCALE = 4096.0


def _average_rotary_pairs(x: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return ((first + second) / 2).repeat(1, 2)


def _compute_mean_rotation(spec: AttentionSpec, length: int) -> Tensor:
    """Return the mean RoPE table row of the first `length` positions. Only low-frequency pairs stay far from zero."""
    positions = torch.arange(0, length, math.ceil(length / 4093) | 1)
    return build_rope_table(spec, positions, scaled=False).mean(0, keepdim=True)


def _compute_key_statistics(keys: Tensor, query_power: Tensor, spec: AttentionSpec) -> Tensor:
    """Return the mean key and the smoothing scale, stacked.

    `keys` is `[tokens, num_kv_heads, head_dim]` before RoPE. `query_power` is each query channel's mean square.
    """
    mean = keys.mean(dim=0)
    captured_fraction = 2 * _average_rotary_pairs(_compute_mean_rotation(spec, BLOCK_SIZE).square())
    ratio = _average_rotary_pairs(keys.var(dim=0) + mean.square() * (1 - captured_fraction).clamp(min=0))
    ratio /= _average_rotary_pairs(query_power)
    # Only the ratios within a head matter. Padding channels and all-zero channels are not scaled.
    log_scale = ratio.log().where(ratio.isfinite() & (ratio > 0), math.nan) / 4
    smoothing_scale = (log_scale - log_scale.nanmean(dim=-1, keepdim=True)).nan_to_num(0).exp()
    return torch.stack([mean, smoothing_scale.clamp(1 / _MAX_SMOOTHING_SCALE, _MAX_SMOOTHING_SCALE)])


def calibrate_keys(decoder: Decoder, layout: KVLayout, limits: BatchLimits, tokens: list[int]) -> Tensor:
    """Return each layer's pre-RoPE mean key and smoothing scale, `[2, num_kv_heads, head_dim]`, in one flat tensor."""
    specs, device = [*decoder.config.kv_layers.values()], decoder.ops.device
    query_power = [torch.zeros(spec.num_kv_heads, spec.padded_head_dim, device=device) for spec in specs]

    def accumulate_query_power(layer: int, queries: Tensor) -> None:
        query_power[layer] += queries.float().square().unflatten(1, (specs[layer].num_kv_heads, -1)).sum(dim=(0, 2))

    cache, _ = prefill_tokens(
        decoder,
        replace(layout, formats=(LayerFormat(),) * layout.num_layers),
        limits,
        tokens,
        None,
        accumulate_query_power,
    )
    blocks = torch.arange(math.ceil(len(tokens) / BLOCK_SIZE), device=device)
    statistics = []
    for layer, power, spec in zip(cache.layers, query_power, specs, strict=True):
        keys = read_kv_tensor(layer.main.keys, blocks).cpu()[:, : len(tokens)].transpose(0, 1)
        unrotated_keys = apply_rope(keys, build_rope_table(spec, -torch.arange(len(tokens)), scaled=False))
        statistics.append(_compute_key_statistics(unrotated_keys[_SKIPPED_TOKENS:], power.cpu(), spec).flatten())
    return torch.cat(statistics)


def build_key_transforms(
    statistics: Tensor, config: ModelConfig, layout: KVLayout, max_model_len: int, device: torch.device
) -> list[KeyTransform]:
    """Build each layer's transform. A block's key mean depends only on its position, so sequences share one table."""
    specs = config.kv_layers.values()
    starts = BLOCK_SIZE * torch.arange(count_key_mean_rows(max_model_len))
    transforms = []
    rotations = {
        spec: (
            build_rope_table(spec, starts, scaled=False),
            _compute_mean_rotation(spec, BLOCK_SIZE),
            _compute_mean_rotation(spec, config.max_model_len),
        )
        for spec in config.attention_specs
    }
    for spec, layer_statistics in zip(
        specs, statistics.split([2 * spec.num_kv_heads * spec.padded_head_dim for spec in specs]), strict=True
    ):
        mean, smoothing_scale = layer_statistics.view(2, spec.num_kv_heads, -1)
        block_rotations, block_mean_rotation, global_mean_rotation = rotations[spec]
        # Subtracting a key mean shifts all of a query's scores equally, but would not shift its sink logit.
        key_mean = torch.zeros_like(mean) if spec.sinks else apply_rope(mean[None], global_mean_rotation)[0]
        block_key_means = apply_hadamard(
            (apply_rope(apply_rope(mean[None], block_mean_rotation), block_rotations) - key_mean) / smoothing_scale
        )
        affine = torch.stack([key_mean, smoothing_scale])
        transforms.append(KeyTransform.create_on_device(affine, block_key_means.transpose(0, 1), layout, device))
    return transforms
