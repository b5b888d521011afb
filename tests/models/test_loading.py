import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from testing.random_models import BASE_CONFIG, make_greedy_params, make_random_prompt
from tests.engine_helpers import make_tiny_engine
from trunkline import InvalidRequestError, SamplingParams, StartupError


@pytest.fixture
def model_directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model[0], tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Mine"}}, "remote code"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"head_dim": 1024}, "head_dim=1024"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"num_hidden_layers": 3}, "missing model.layers.2"),
        ({"num_hidden_layers": 1}, "contains model.layers.1"),
        ({"intermediate_size": 89}, "intermediate_size=89"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ({"intermediate_size": 90}, "has shape"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_unsupported_config_is_rejected_with_the_setting_name(model_directory, changes, expected_message):
    edit_json(model_directory / "config.json", **changes)
    with pytest.raises(StartupError, match=expected_message):
        make_tiny_engine(model_directory)


def test_pickles_are_never_loaded(model_directory):
    torch.save(load_file(model_directory / "model.safetensors"), model_directory / "pytorch_model.bin")
    (model_directory / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="safetensors only"):
        make_tiny_engine(model_directory)


def test_quantized_tensors_are_rejected_without_a_quantization_config(model_directory):
    tensors = load_file(model_directory / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, model_directory / "other")
    (model_directory / "other").replace(model_directory / "model.safetensors")
    with pytest.raises(StartupError, match="I8"):
        make_tiny_engine(model_directory)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_truncated_file_is_named_in_the_error(model_directory, name):
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:-20])
    with pytest.raises(StartupError, match=name):
        make_tiny_engine(model_directory)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_dummy_weights_need_only_a_config(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(BASE_CONFIG | {"model_type": "qwen3"}), encoding=encoding)
    engine = make_tiny_engine(tmp_path, load_format="dummy")
    first, second = engine.generate([make_random_prompt(9, seed) for seed in (1, 2)], make_greedy_params(8))
    assert len(first.token_ids) == 8 and first.token_ids != second.token_ids
    with pytest.raises(InvalidRequestError, match="no tokenizer"):
        engine.generate("text")


@pytest.mark.parametrize("changes", [{"eos_token_id": "2"}, {"eos_token_id": [2.0]}, {"top_p": "0.9"}], ids=str)
def test_generation_setting_of_the_wrong_type_is_named_in_the_error(model_directory, changes):
    edit_json(model_directory / "generation_config.json", **changes)
    with pytest.raises(StartupError, match=next(iter(changes))):
        make_tiny_engine(model_directory)


def test_generation_config_sets_sampling_defaults_and_eos_tokens(model_directory):
    prompt = make_random_prompt(9)
    [baseline] = make_tiny_engine(model_directory).generate(prompt, make_greedy_params(6))
    edit_json(
        model_directory / "generation_config.json", top_k=1, do_sample=True, eos_token_id=[baseline.token_ids[3], 0]
    )
    engine = make_tiny_engine(model_directory)
    [defaulted], [overridden] = (engine.generate(prompt, SamplingParams(6, top_k=k, seed=1)) for k in (None, -1))
    assert (defaulted.token_ids, defaulted.choices[0].finish_reason) == (baseline.token_ids[:4], "stop")
    assert overridden.token_ids != defaulted.token_ids
    assert engine.generate(prompt, make_greedy_params(6))[0].token_ids == baseline.token_ids
