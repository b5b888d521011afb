import math

import pytest

from testing.random_models import save_family
from trunkline.models.arithmetic_cost import compute_balanced_context_length
from trunkline.models.config_parser import parse_config
from trunkline.models.loader.checkpoint import fetch_config


@pytest.mark.parametrize("family", ["smollm3", "qwen3_moe"])
def test_attention_at_the_balanced_length_costs_as_much_as_the_active_weights(tmp_path, family):
    model = save_family(tmp_path, family)
    config = model.config
    active_weights = sum(
        weight.numel() * (config.num_experts_per_tok / len(weight) if ".experts." in name else 1)
        for name, weight in model.model.layers.named_parameters()
        if "_proj" in name
    )
    cost_per_key = sum(2 * layer.self_attn.q_proj.out_features for layer in model.model.layers)
    length = compute_balanced_context_length(parse_config(fetch_config(str(tmp_path))))
    assert length * cost_per_key == pytest.approx(active_weights)


def test_a_model_with_only_sliding_windows_has_no_balanced_length(tmp_path):
    save_family(tmp_path, "mistral")
    assert compute_balanced_context_length(parse_config(fetch_config(str(tmp_path)))) == math.inf
