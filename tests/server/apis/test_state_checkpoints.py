"""Sliding-window and recurrent state is checkpointed where chats resume, and is leased and offloaded like KV blocks."""

import pytest

from testing.random_models import save_family
from tests.server.harness import make_random_text, run_server, wait_until
from trunkline.offload.manager import ThroughputEstimator


@pytest.fixture(scope="module", params=["mistral", "gpt_oss", "qwen3_5"])
def model_directory(request, tmp_path_factory, tokenizer):
    path = tmp_path_factory.mktemp(request.param)
    save_family(path, request.param, vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(autouse=True)
def disable_throughput_estimates(monkeypatch):
    monkeypatch.setattr(ThroughputEstimator, "record_sample", lambda *_: None)


def send_chat(server, system, question, **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return server.create_completion(messages, max_tokens=4, **fields)


def get_cached_tokens(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def fill_cache(server):
    for _ in range(12):
        server.create_completion(make_random_text(700))


def test_second_request_reuses_the_system_prompt_to_within_one_block(model_directory, tokenizer):
    system, question = make_random_text(400), make_random_text(300)
    with run_server(model_directory, max_model_len=2048) as server:
        send_chat(server, system, make_random_text(300))
        warm, cold = send_chat(server, system, question), send_chat(server, system, question, cache_salt="cold")
    assert get_cached_tokens(warm) > len(tokenizer.encode(system)) - 32 and warm["choices"] == cold["choices"]


def test_branch_without_checkpoint_reports_no_state_and_is_then_checkpointed(model_directory):
    prefix = make_random_text(900)
    with run_server(model_directory, max_model_len=2048, kv_cache_size="64MiB") as server:
        server.create_completion(prefix + " 1" * 30)
        hybrid_cache = server.core.scheduler.cache_manager.hybrid_manager
        for node in [
            node.hybrid_node for node in server.core.scheduler.cache_manager.tree.nodes.values() if node.hybrid_node
        ]:
            hybrid_cache.remove_node(node)
        second, third = (server.create_completion(prefix + f" {digit}" * 30) for digit in (2, 3))
    assert (get_cached_tokens(second), second["prompt_cache"]["reason"]) == (0, "no_state") and get_cached_tokens(
        third
    ) >= 896


@pytest.mark.parametrize("kv_cache_type", ["auto", "q4"])
def test_lease_survives_cache_pressure(model_directory, kv_cache_type):
    system = [{"type": "text", "text": make_random_text(400), "cache_control": {"type": "ephemeral"}}]
    options = {
        "max_model_len": 1024,
        "kv_cache_size": "1.5MiB",
        "kv_cache_type": kv_cache_type,
        "eviction_policy": "lru",
    }
    with run_server(model_directory, **options) as server:
        [lease] = send_chat(server, system, make_random_text(100))["prompt_cache"]["leases"]
        wait_until(server.is_idle)
        for _ in range(4):
            fill_cache(server)
        warm, cold = send_chat(server, system, "Why?"), send_chat(server, system, "Why?", cache_salt="cold")
    assert lease["status"] == "granted" and get_cached_tokens(warm) >= lease["tokens"] >= 384
    assert warm["prompt_cache"]["tier"] == "host" and warm["choices"] == cold["choices"]


def test_system_prompt_and_conversation_survive_restart(model_directory, tmp_path):
    system, question, other_question = make_random_text(400), make_random_text(300), make_random_text(300)
    with run_server(model_directory, max_model_len=2048, cache_dir=tmp_path) as server:
        first = send_chat(server, system, question)
        cold = send_chat(server, system, other_question, cache_salt="cold")
        server.core.offload_manager.drain_queues()
    with run_server(model_directory, max_model_len=2048, cache_dir=tmp_path) as server:
        branch, repeated = send_chat(server, system, other_question), send_chat(server, system, question)
        wait_until(server.is_idle)
    assert [response["prompt_cache"]["tier"] for response in (branch, repeated)] == ["disk", "disk"]
    assert get_cached_tokens(branch) >= 384 and get_cached_tokens(repeated) >= first["usage"]["prompt_tokens"] - 32
    assert (branch["choices"], repeated["choices"]) == (cold["choices"], first["choices"])
