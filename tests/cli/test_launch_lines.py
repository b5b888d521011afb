"""`trunkline serve` with the arguments that vLLM's recipes and the model cards give for the supported families."""

import json
import logging
import os
import shlex
from operator import attrgetter

import pytest

from tests.cli.helpers import run_cli
from trunkline.config.engine_options import DEFAULT_MODEL
from trunkline.frontend.chat.template_file import read_chat_template
from trunkline.server.tenants import hash_api_key

# Each line maps to the options that it must set.
ACCEPTED_LINES = {
    "Qwen/Qwen3.6-35B-A3B --tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3 "
    """--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""": {
        "engine.tensor_parallel_size": 8,
        "engine.max_model_len": 262_144,
        "engine.speculative_method": "mtp",
    },
    "Qwen/Qwen3.5-397B-A17B-FP8 -dp 8 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 "
    "--enable-prefix-caching --mm-encoder-tp-mode data --mm-processor-cache-type shm": {
        "server.replicas": 8,
        "server.prefix_caching": True,
    },
    "Qwen/Qwen3.5-9B -tp 2 --enable-auto-tool-choice --tool-call-parser qwen3_coder "
    """--default-chat-template-kwargs '{"enable_thinking": false}'""": {
        "engine.tensor_parallel_size": 2,
        "server.chat_template_kwargs": '{"enable_thinking": false}',
    },
    "Qwen/Qwen3-8B --enable-reasoning --reasoning-parser deepseek_r1 --structured-outputs-config.backend xgrammar "
    "--trust-remote-code -cc.cudagraph_mode=PIECEWISE -O3 --max-model-len 32k": {"engine.max_model_len": 32_000},
    "Qwen/Qwen3-8B-AWQ --quantization awq_marlin --dtype half --max-model-len 32K --kv-cache-memory 2G": {
        "engine.quantization": "awq",
        "engine.dtype": "float16",
        "engine.max_model_len": 32_768,
        "engine.kv_cache_size": 2 << 30,
    },
    "--model google/gemma-4-31B-it --tensor-parallel-size 8 --max-model-len 16384 --disable_chunked_mm_input "
    "--gpu-memory-utilization 0.90 --port 8000": {"engine.model": "google/gemma-4-31B-it"},
    "google/gemma-4-E4B-it --limit-mm-per-prompt image=0 audio=0 --async-scheduling --max-model-len auto "
    """--mm-processor-kwargs '{"max_soft_tokens": 560}' --tool-call-parser gemma4""": {"engine.max_model_len": None},
    "openai/gpt-oss-120b --tensor_parallel_size 8 --max-model-len 131072 --max-num-batched-tokens 10240 "
    "--max-num-seqs 128 --gpu-memory-utilization 0.85 --no-enable-prefix-caching": {
        "engine.tensor_parallel_size": 8,
        "server.prefix_caching": False,
    },
    """openai/gpt-oss-120b --compilation-config '{"full_cuda_graph": true}' --block-size 64""": {},
    "mistralai/Ministral-3-14B-Instruct-2512 --tokenizer_mode mistral --config_format mistral --load_format mistral "
    "--enable-auto-tool-choice --tool-call-parser mistral": {"engine.load_format": "auto"},
    "mistralai/Devstral-Small-2-24B-Instruct-2512 --served-model-name devstral small --kv-cache-dtype fp8": {
        "server.served_model_names": ["devstral", "small"],
        "engine.cache_type_k": "q8",
    },
    "meta-llama/Llama-3.3-70B-Instruct --quantization=fp8 --tensor-parallel 4 --pipeline-parallel-size 1 "
    "--speculative-config.method ngram --no-enforce-eager --swap-space 16 --disable-log-requests": {
        "engine.quantization": "fp8",
        "engine.tensor_parallel_size": 4,
        "engine.speculative_method": "suffix",
        "engine.graphs": None,
    },
    "Qwen/Qwen3-8B --override-generation-config.temperature 0.6 --override-generation-config.top_k=20 "
    """--allowed-origins '["https://a.example", "http://b.example:80"]'""": {
        "server.sampling_overrides": {"temperature": 0.6, "top_k": 20},
        "server.allowed_origins": ["https://a.example", "http://b.example"],
    },
    """Qwen/Qwen3-8B --rope-scaling '{"rope_type":"yarn","factor":4.0}' --max-model-len 131072 --rope-theta 5""": {
        "engine.hf_overrides": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "rope_theta": 5}
    },
    "-m models/qwen.gguf -c 8192 -ngl 99 -fa on --jinja -np 4 -ctk q8_0 --alias qwen": {
        "engine.model": "models/qwen.gguf",
        "engine.max_model_len": 8192,
        "engine.max_num_seqs": 4,
        "server.served_model_names": ["qwen"],
    },
}
# Each line maps to the alternative that its error must name.
REJECTED_LINES = {
    """--speculative-config '{"model": "nvidia/gpt-oss-120b-Eagle3-v2", "method": "eagle3"}'""": "--speculative-method",
    "--enable-lora --lora-modules a=./a b=./b": "Merge the LoRA adapter",
    "--pipeline-parallel-size 2": "--tensor-parallel-size",
    "--runner pooling": "--embedding-model",
    "--tool-server demo": "function tools",
    """--kv-transfer-config '{"kv_connector": "LMCacheConnectorV1"}'""": "--cache-dir",
    "--quantization bitsandbytes": "int4",
    "--max-modle-len 5": "Did you mean --max-model-len?",
    "--api-key --port 8000": "--api-key requires a value",
    "--allowed-origins app.example.com/chat": "https://app.example.com",
    """--override-generation-config '{"temperature": -1}'""": "temperature",
}
SECRET = "s3cr3t"


@pytest.mark.parametrize("line", ACCEPTED_LINES, ids=lambda line: line[:40])
def test_accepted_lines_set_their_options(parse_options, line):
    arguments = shlex.split(line)
    expected = ({} if line.startswith("-") else {"engine.model": arguments[0]}) | ACCEPTED_LINES[line]
    options = parse_options(*arguments)
    assert {path: attrgetter(path)(options) for path in expected} == expected


@pytest.mark.parametrize("line", REJECTED_LINES)
def test_rejected_lines_name_an_alternative(parse_options, line):
    result = run_cli("serve", "some/model-1", *shlex.split(line))
    assert result.exit_code == 1 and REJECTED_LINES[line] in result.output


def test_an_ignored_flag_is_logged(parse_options, caplog):
    with caplog.at_level(logging.INFO):
        parse_options("--block-size", "64")
    assert "--block-size has no effect" in caplog.text


@pytest.mark.parametrize(
    ("line", "model", "keys"),
    [
        ("org/model-1 --api-key A B", "org/model-1", ["A", "B"]),
        ("--api-key A B --port 1 org/model-1", "org/model-1", ["A", "B"]),
        ("--api-key A x/y-z --model org/model-1", "org/model-1", ["A", "x/y-z"]),
        ("--api-key A org/model-1", "org/model-1", ["A"]),
        ("--api-key A org/model", "org/model", ["A"]),
        ("--api-key A .", ".", ["A"]),
        ("--api-key=A model", "model", ["A"]),
        ("--api-key -A B --api-key C", DEFAULT_MODEL, ["-A", "B", "C"]),
    ],
)
def test_keys_are_told_apart_from_the_model(parse_options, line, model, keys):
    options = parse_options(*line.split())
    assert options.engine.model == model
    assert options.server.tenants.key_records.keys() == {hash_api_key(key.encode()) for key in keys}


@pytest.mark.parametrize(
    "line",
    [
        f"--api-key A ab/{SECRET}",
        f"model --api-key A -{SECRET}",
        f"model --api-key A --{SECRET}",
        f"model --api-key=A {SECRET}",
        f"model --apikey={SECRET}",
        f"model --apikey {SECRET}",
    ],
)
def test_no_error_prints_a_key(parse_options, line):
    result = run_cli("serve", *line.split())
    assert result.exit_code == 1 and SECRET not in result.output


CONFIG = """\
# A recipe's file, with a key that YAML would read as an octal number.
model: org/model-1
kv-cache-dtype: fp8
async-scheduling: true
no-enable-prefix-caching: true
enforce_eager: no
max-num-batched-tokens: 8192
max-num-seqs: 5
port: 1
revision:
api-key: [0123, second]
speculative-config:
  method: mtp
default-chat-template-kwargs: {enable_thinking: false}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_yields_to_variables_and_flags(parse_options, tmp_path, monkeypatch, encoding):
    (path := tmp_path / "config.yaml").write_text(CONFIG, encoding, newline="\r\n")
    monkeypatch.setenv("TRUNKLINE_MAX_NUM_SEQS", "6")
    monkeypatch.setenv("TRUNKLINE_PORT", "2")
    options = parse_options("--port", 3, "--config", path)
    engine, server = options.engine, options.server
    assert (engine.model, engine.kv_cache_type, engine.speculative_method) == ("org/model-1", "q8", "mtp")
    assert (engine.max_num_batched_tokens, engine.max_num_seqs, server.address.port) == (8192, 6, 3)
    assert (engine.revision, engine.graphs, server.prefix_caching) == (None, None, False)
    assert json.loads(server.chat_template_kwargs) == {"enable_thinking": False}
    assert server.tenants.key_records.keys() == {hash_api_key(b"0123"), hash_api_key(b"second")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'port: 1\napi-key: "{SECRET}', "line 2"),
        (f"api-key:{SECRET}", "must consist of"),
        ("", "must consist of"),
        (f"api-key {SECRET}: 1", "line 1: No such option"),
        (f"api-key: *{SECRET}", "invalid YAML"),
        ("api-key:", "has no value"),
        ("port: 1\nport: 2", "line 2: --port is set twice"),
        ("enforce-eager: maybe", "true or false"),
        ("port: 1\nenable-lora: true", "line 2: --enable-lora"),
    ],
)
def test_a_config_error_gives_its_line_and_no_key(parse_options, tmp_path, text, message):
    (path := tmp_path / "config.yaml").write_text(text)
    result = run_cli("serve", "--config", path)
    assert result.exit_code == 1 and message in result.output and SECRET not in result.output


def test_hub_flags_set_the_variables_of_the_hub_library(parse_options, monkeypatch):
    for name in ("HF_TOKEN", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, "")
    parse_options("--hf-token", SECRET, "--download-dir", "models")
    assert (os.environ["HF_TOKEN"], os.environ["HF_HUB_CACHE"]) == (SECRET, "models")


def test_a_template_may_be_inline(parse_options):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}" + "{# a/b #}" * 500
    assert read_chat_template(parse_options("--chat-template", template).server.chat_template) == template


def test_ollama_variables_are_defaults(parse_options, monkeypatch):
    monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", "8192")
    monkeypatch.setenv("OLLAMA_KV_CACHE_TYPE", "q4_0")
    get_options = attrgetter("engine.default_max_model_len", "engine.kv_cache_type")
    assert get_options(parse_options()) == (8192, "q4")
    assert get_options(parse_options("--max-model-len", 99, "--kv-cache-type", "auto")) == (None, "auto")
    monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", "many")
    assert "OLLAMA_CONTEXT_LENGTH must be an integer" in run_cli("serve").output
