"""Gemma 3's activations exceed the range of float16, so it never runs with float16 activations."""

import pytest
import torch

from testing.random_models import make_greedy_params, make_random_prompt, save_family
from tests.engine_helpers import assert_matches_oracle, make_tiny_engine
from trunkline import StartupError


@pytest.fixture
def model(tmp_path):
    """A Gemma 3 that is stored in float16, and whose residual stream exceeds 65,504."""
    model = save_family(tmp_path, "gemma3")
    for layer in model.model.layers:
        layer.post_feedforward_layernorm.weight.data.fill_(30_000)
    model.half().save_pretrained(tmp_path)
    model.float()
    assert model(torch.tensor([make_random_prompt(9)]), output_hidden_states=True).hidden_states[-2].max() > 65_504
    return model


@pytest.mark.parametrize("kernels", ["triton", "reference"])
def test_float16_activations_are_rejected(tmp_path, model, kernels):
    with pytest.raises(StartupError, match="Use --dtype bfloat16"):
        make_tiny_engine(tmp_path, dtype="float16", kernels=kernels)


def test_float16_checkpoint_runs_in_bfloat16_by_default(tmp_path, model):
    engine = make_tiny_engine(tmp_path, kernels="reference")
    assert engine.core.runner.decoder.ops.precision.activations == torch.bfloat16
    assert engine.generate(make_random_prompt(9), make_greedy_params(4))[0].choices[0].finish_reason == "length"


def test_cpu_kernels_run_float16_weights_with_float32_activations(tmp_path, model):
    [result] = make_tiny_engine(tmp_path, dtype="float16").generate(make_random_prompt(9), make_greedy_params(4))
    # The KV cache is rounded to float16.
    assert_matches_oracle(model, result, tolerance=5e-3)
