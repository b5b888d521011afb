"""Counts the multiply-adds that one token costs."""

import math

from trunkline.models.config import AttentionSpec, LayerSpec, ModelConfig


def _count_active_weights(layer: LayerSpec, hidden_size: int) -> int:
    mixer, moe = layer.mixer, layer.moe
    mixer_width = (
        2 * (mixer.num_query_heads + mixer.num_kv_heads) * mixer.head_dim
        if isinstance(mixer, AttentionSpec)
        else mixer.projected_size + mixer.num_value_heads * mixer.value_head_dim
    )
    intermediate_size = layer.intermediate_size + (moe.top_k * moe.intermediate_size if moe else 0)
    return hidden_size * (mixer_width + 3 * intermediate_size)


def compute_balanced_context_length(config: ModelConfig) -> float:
    """Return the position at which a token's full attention costs as much as its linear layers, or infinity."""
    cost_per_key = sum(
        2 * layer.mixer.num_query_heads * layer.mixer.head_dim
        for layer in config.layers
        if isinstance(layer.mixer, AttentionSpec) and not layer.mixer.sliding_window
    )
    linear_cost = sum(_count_active_weights(layer, config.hidden_size) for layer in config.layers)
    return linear_cost / cost_per_key if cost_per_key else math.inf
