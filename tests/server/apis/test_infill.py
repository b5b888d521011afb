"""Fill in the middle, through Completions, Ollama's API and llama.cpp's route."""

import json
import math
import shutil

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.server.harness import make_random_text, run_server
from trunkline.frontend.infill import InfillEncoder
from trunkline.frontend.input_processor import InputProcessor
from trunkline.frontend.request_params import RequestCacheOptions
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper
from trunkline.protocol.request import EngineInfo

UNUSED_TOKENS = ("<issue_start>", "<issue_comment>", "<issue_closed>")
QWEN_MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")


def rename_tokens(text, markers):
    for token, marker in zip(UNUSED_TOKENS, markers, strict=True):
        text = text.replace(token, marker)
    return text


@pytest.fixture(scope="module")
def shared_server(model_directory, tmp_path_factory):
    directory = shutil.copytree(model_directory, tmp_path_factory.mktemp("infill"), dirs_exist_ok=True)
    for path in directory.glob("token*.json"):
        path.write_text(rename_tokens(path.read_text(), QWEN_MARKERS))
    with run_server(directory) as server:
        yield server


def send_infill(server, **fields):
    response = server.send_request("POST", "/infill", **{"input_prefix": "a", "temperature": 0} | fields)
    assert response.status_code == 200, response.text
    if not fields.get("stream"):
        return response.json()
    events = [json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if line.startswith("data")]
    return events[-1] | {"content": "".join(event["content"] for event in events)}


def test_every_route_builds_the_same_prompt(server):
    prefix, suffix = make_random_text(30), make_random_text(20)
    expected = server.create_completion(f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>", max_tokens=5)
    expected = (expected["choices"][0]["text"], expected["usage"]["prompt_tokens"] - 1)
    completion = server.create_completion(prefix, suffix=suffix, max_tokens=5)
    assert (completion["choices"][0]["text"], completion["prompt_cache"]["cached_tokens"]) == expected
    options = {"temperature": 0, "num_predict": 5}
    generated = server.send_request(
        "POST", "/api/generate", prompt=prefix, suffix=suffix, options=options, stream=False
    )
    assert (generated.json()["response"], generated.json()["prompt_eval_cached_count"]) == expected
    fields = {"input_prefix": prefix[:9], "prompt": prefix[9:], "input_suffix": suffix, "n_predict": 5}
    paths = ["content", "timings/cache_n"]
    assert send_infill(server, response_fields=paths, samplers=["infill"], **fields) == dict(
        zip(paths, expected, strict=True)
    )


def test_other_files_precede_the_prefix(server):
    text = make_random_text(30)
    prompt = (
        f"<repo_name>project\n<file_sep>a.py\n{text}<file_sep>current_file\n<|fim_prefix|>a<|fim_suffix|><|fim_middle|>"
    )
    prompt_tokens = server.create_completion(prompt)["usage"]["prompt_tokens"]
    result = send_infill(server, input_extra=[{"filename": "a.py", "text": text}], n_predict=0)
    assert (result["tokens_evaluated"], result["tokens_cached"]) == (prompt_tokens, prompt_tokens - 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({}, "x\n    y\n\n  z\nw", "eos"),
        ({"stop": ["z"]}, "x\n    y\n\n  ", "word"),
        ({"n_indent": 4}, "x\n    y\n\n", "limit"),
    ],
)
def test_stop_conditions(server, set_model_output, stream, fields, content, stop_type):
    set_model_output("x\n    y\n\n  z\nw<file_sep>next")
    result = send_infill(server, stream=stream, **fields)
    assert (result["content"], result["stop_type"]) == (content, stop_type)


def test_the_time_limit_stops_at_the_end_of_a_line(server, set_model_output):
    set_model_output("a b c\n" * 200)
    result = send_infill(server, t_max_predict_ms=1e-6)
    assert result["content"].endswith("c\n") and result["tokens_predicted"] < 800 and result["stop_type"] == "limit"


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (QWEN_MARKERS, "<|fim_prefix|>a{}<|fim_suffix|>b<|fim_middle|>"),
        (("[PREFIX]", "[SUFFIX]", "[MIDDLE]"), "[SUFFIX]b[PREFIX]a{}"),
    ],
)
def test_markers_in_the_code_stay_text(tokenizer, markers, expected):
    # Qwen's markers are added tokens that are not special.
    spec = rename_tokens(tokenizer.backend_tokenizer.to_str(), markers).replace('"special":true', '"special":false')
    wrapper = TokenizerWrapper(PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(spec)))
    encoder = InfillEncoder(wrapper, InputProcessor(wrapper, EngineInfo(99, 1 << 16, 1, {}), math.inf), 99)
    tokens = encoder.encode(f"a{markers[1]}", "b", RequestCacheOptions()).prompt.tokens
    assert wrapper.decode(tokens) == expected.format(markers[1])
    assert tokens.count(tokenizer.convert_tokens_to_ids(UNUSED_TOKENS[1])) == 1
