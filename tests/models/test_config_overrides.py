"""`--hf-overrides`, with the YaRN settings that Qwen's model cards give."""

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engine_helpers import assert_matches_oracle, make_tiny_engine
from trunkline import SamplingParams, StartupError
from trunkline.models.config_overrides import apply_config_overrides

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("is_multimodal", [False, True])
@pytest.mark.parametrize(
    "config",
    [{"rope_theta": 5e5, "rope_scaling": None}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}],
)
@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
        {"text_config": {"rope_parameters": YARN}},
    ],
)
def test_either_spelling_of_rope_overrides_either_and_keeps_theta(config, overrides, is_multimodal):
    result = apply_config_overrides({"text_config": config} if is_multimodal else config, overrides)
    assert AutoConfig.for_model("qwen3", **result.get("text_config", result)).rope_parameters == YARN | {
        "rope_theta": 5e5
    }


def test_an_override_that_no_layer_would_read_is_rejected():
    with pytest.raises(StartupError, match="each of full_attention"):
        apply_config_overrides({"rope_parameters": {"full_attention": {}}}, {"rope_scaling": YARN})


def test_overrides_change_the_model_and_its_disk_fingerprint(tiny_model, tmp_path):
    directory, model = tiny_model
    prompt, params = list(range(3, 73)), SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
    make_tiny_engine(directory, cache_dir=tmp_path).prewarm(prompt, ttl=60)
    engine = make_tiny_engine(directory, cache_dir=tmp_path, hf_overrides={"rope_scaling": YARN})
    [result] = engine.generate(prompt, params)
    assert (result.cached_tokens, result.cache.loss) == (0, "model_changed")
    rope_parameters = model.config.rope_parameters | YARN
    assert_matches_oracle(AutoModelForCausalLM.from_pretrained(directory, rope_parameters=rope_parameters), result)
