"""Tests `trunkline serve` end to end, with separate processes, real weights and the official client."""

import json
import socket
import subprocess

import httpx
import openai
import pytest
from typer.testing import CliRunner

from tests.engine_helpers import SMOL
from tests.server.harness import make_random_text, wait_until
from tests.server.processes import SERVE_COMMAND, get_engine_processes, has_exited, run_server_process
from trunkline.cli.main import app


def test_a_real_model_serves_the_official_client_and_logs_no_prompt_or_key():
    with run_server_process(SMOL, TRUNKLINE_API_KEY="secret-key") as (process, url):
        client, engine = openai.OpenAI(base_url=url, api_key="secret-key"), get_engine_processes(process)[0]
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        cold, warm = (client.chat.completions.create(model=SMOL, messages=messages, temperature=0) for _ in range(2))
        assert "Paris" in cold.choices[0].message.content and cold.choices[0].finish_reason == "stop"
        assert warm.usage.prompt_tokens_details.cached_tokens == warm.usage.prompt_tokens - 1
        process.terminate()
        log = process.stderr.read()
        assert not any(word in log for word in ("secret-key", "France", "Traceback"))
        wait_until(lambda: has_exited(engine))


def test_a_setting_that_cannot_fit_exits_with_a_message_and_no_traceback(model_directory):
    result = subprocess.run(
        [*SERVE_COMMAND, str(model_directory), "--max-model-len", "99999"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "--max-model-len 99999 is more than this model's 16384" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--host", ""], "needs --api-key"),
        (["--api-key", ""], "must not be empty"),
        (["--kv-cache-type", "q5"], "Choose from"),
        (["--kv-cache-size", "big"], "not a size"),
        (["-ctk", "q5"], "--cache-type-k q5"),
        (["--kv-cache-max-kl", "1"], "at most 0.05"),
        (["--cache-max-age", "forever"], "not a duration"),
        (["--eviction-policy", "fifo"], "Choose from"),
        (["--keys-file", "no-such.toml"], "cannot be read"),
    ],
)
def test_unsafe_or_unknown_options_are_rejected_immediately(arguments, message):
    result = CliRunner().invoke(app, ["serve", *arguments])
    assert result.exit_code == 1 and message in result.output


def test_a_port_in_use_is_reported_immediately():
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        result = CliRunner().invoke(app, ["serve", "--port", str(occupied_socket.getsockname()[1])])
    assert result.exit_code == 1 and "already in use" in result.output


def test_a_prewarmed_prefix_hits_on_the_first_request_and_survives_sigkill(model_directory, tmp_path):
    system = {"role": "system", "content": make_random_text(2000)}
    (tmp_path / "warm.jsonl").write_text("\ufeff\r\n" + json.dumps({"messages": [system], "ttl": "1h"}) + "\r\n")
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.role }}{{ colon }} {{ m.content }}\n{% endfor %}")
    options = ["--cache-dir", tmp_path / "kv", "--chat-template", tmp_path / "chat.jinja"]
    options += ["--chat-template-kwargs", '{"colon": ":"}']

    def send_chat_request(url):
        body = {"messages": [system, {"role": "user", "content": "Why?"}], "max_tokens": 5, "temperature": 0}
        return httpx.post(f"{url}/chat/completions", json=body).json()

    with run_server_process(model_directory, *options, "--prewarm", tmp_path / "warm.jsonl") as (process, url):
        first, engine = send_chat_request(url), get_engine_processes(process)[0]
        wait_until(lambda: httpx.get(f"{url}/cache").json()["tiers"]["disk"]["saved_blocks"] > 60)
        # The engine and the server are killed while another prompt is being saved.
        httpx.post(f"{url}/completions", json={"prompt": [7] * 16_000, "max_tokens": 1}, timeout=60)
        engine.kill()
    with run_server_process(model_directory, *options) as (_, url):
        second = send_chat_request(url)
        assert len(httpx.get(f"{url}/cache/leases").json()["data"]) == 1
    assert [response["prompt_cache"]["tier"] for response in (first, second)] == ["device", "disk"]
    assert first["choices"] == second["choices"] and second["prompt_cache"]["cached_tokens"] > 1950


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--prewarm", '{"prompt": "a"}\n{"promt": "b"}', "line 2: promt is not a field"),
        ("--chat-template", "{% for %}", "Jinja error"),
    ],
)
def test_an_invalid_file_aborts_startup_with_its_cause(model_directory, tmp_path, flag, content, message):
    (tmp_path / "file").write_text(content)
    result = subprocess.run(
        [*SERVE_COMMAND, model_directory, flag, tmp_path / "file"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
