"""A tenant's prewarmed prompts are shared by its subtenants, and nothing else is."""

import random
import time
from types import SimpleNamespace

import pytest

from testing.random_models import save_family
from tests.server.harness import run_server
from trunkline.protocol.cache_control import Scope
from trunkline.server import shared_prefixes

SHARED_TOKENS = 96


def make_tokens(count):
    return random.choices(range(3, 200), k=count)


def get_headers(subtenant):
    return {"X-Trunkline-Subtenant": subtenant} if subtenant else {}


def send_prompt(server, subtenant, prompt, **fields):
    """Return the `prompt_cache` object, with the response's tokens."""
    response = server.create_completion(
        prompt, headers=get_headers(subtenant), max_tokens=3, return_token_ids=True, **fields
    )
    return response["prompt_cache"] | {"tokens": response["choices"][0]["token_ids"]}


def count_hits(server, subtenant, prompt, **fields):
    return send_prompt(server, subtenant, prompt, **fields)["cached_tokens"]


def prewarm(server, prompt, subtenant="", **fields):
    server.send_request(
        "POST", "/v1/cache/prewarm", headers=get_headers(subtenant), prompt=prompt, **fields
    ).raise_for_status()


def list_leases(server, subtenant):
    return server.send_request("GET", "/v1/cache/leases", headers=get_headers(subtenant)).json()["data"]


def evict_pool(server):
    for _ in range(2):
        count_hits(server, "other", make_tokens(server.get_stats()["capacity_tokens"] - 40))


@pytest.fixture(scope="module")
def start_server(tiny_model):
    options = {"keys": (), "kv_cache_size": "512KiB", "max_model_len": None, "eviction_policy": "lru"}
    return lambda **overrides: run_server(tiny_model[0], **options | overrides)


@pytest.fixture(scope="module")
def shared_server(start_server):
    with start_server(host_cache_size="16MiB") as server:
        yield server


def test_only_the_tenants_prewarm_is_shared(server):
    shared, question = make_tokens(SHARED_TOKENS + 5), make_tokens(70)
    prewarm(server, shared)
    cold = send_prompt(server, "a", shared + question, cache_salt="cold")
    results = [send_prompt(server, name, shared + question) for name in ("", "a", "b")]
    assert cold["cached_tokens"] == 0 and results[0]["cached_tokens"] == len(shared)
    assert results[1] == results[2] == cold | {"reason": "hit", "tier": "device", "cached_tokens": SHARED_TOKENS}
    assert count_hits(server, "a", shared + question) == len(shared + question) - 1
    assert count_hits(server, "c", shared[:70] + question) == 64
    private, unstored, ordinary = (make_tokens(SHARED_TOKENS) for _ in range(3))
    prewarm(server, private, "a")
    prewarm(server, unstored, prompt_cache={"store": False})
    for prompt in (unstored, ordinary):
        count_hits(server, "", prompt)
    assert [count_hits(server, "b", prompt) for prompt in (private, unstored, ordinary)] == [0, 0, 0]


def test_a_flush_removes_a_subtenants_blocks_or_ends_the_sharing(server):
    prewarm(server, shared := make_tokens(SHARED_TOKENS))
    prompt = shared + make_tokens(65)
    assert [count_hits(server, name, prompt) for name in "ab"] == [SHARED_TOKENS] * 2
    server.send_request("DELETE", "/v1/cache", headers=get_headers("a"))
    assert [count_hits(server, name, prompt) for name in "ab"] == [SHARED_TOKENS, len(prompt) - 1]
    server.send_request("DELETE", "/v1/cache")
    assert [count_hits(server, name, prompt) for name in "ab"] == [0, 0]


def test_leases_on_shared_blocks_are_separate(server):
    prewarm(server, shared := make_tokens(SHARED_TOKENS))
    lease_ids = [
        send_prompt(server, name, [*shared, 3], prompt_cache={"ttl": "1h"})["leases"][0]["id"] for name in "ab"
    ]
    leases = list_leases(server, "a")
    count_hits(server, "b", [*shared, 4])
    server.send_request("DELETE", "/v1/cache/leases", headers=get_headers("b"))
    assert lease_ids[0] != lease_ids[1] and list_leases(server, "a") == leases and len(leases) == 1


def test_a_lease_from_before_the_prewarm_still_hits(server):
    prompt = make_tokens(SHARED_TOKENS + 65)
    send_prompt(server, "early", prompt, prompt_cache={"ttl": "1h"})
    prewarm(server, prompt[:SHARED_TOKENS])
    assert count_hits(server, "early", prompt) == len(prompt) - 1


def test_unused_prompts_stop_being_shared(server, monkeypatch):
    prewarm(server, shared := make_tokens(SHARED_TOKENS), prompt_cache_retention="24h")
    now = time.time()
    for hours, expected in ((20, SHARED_TOKENS), (40, SHARED_TOKENS), (70, 0)):
        monkeypatch.setattr(shared_prefixes, "time", SimpleNamespace(time=lambda hours=hours: now + hours * 3600))
        prewarm(server, [3])
        assert count_hits(server, f"after {hours}", [*shared, 3]) == expected


def test_lower_tiers_store_shared_blocks_once_and_a_restart_keeps_them(start_server, tmp_path):
    shared = make_tokens(SHARED_TOKENS)
    prompt = shared + make_tokens(33)
    with start_server(cache_dir=tmp_path, host_cache_size="16MiB") as server:
        prewarm(server, shared, ttl="1h")
        for name in "ab":
            send_prompt(server, name, prompt)
        lease_id = send_prompt(server, "a", [*shared, 3], prompt_cache={"ttl": "1h"})["leases"][0]["id"]
        server.core.offload_manager.drain_queues()
        assert len([*tmp_path.glob("kv-v1/*/*.kv")]) == SHARED_TOKENS // 32 + 2
        evict_pool(server)
        result = send_prompt(server, "c", prompt)
        assert (result["tier"], result["cached_tokens"]) == ("host", SHARED_TOKENS)
    with start_server(cache_dir=tmp_path) as server:
        restored = send_prompt(server, "d", prompt)
        assert restored == result | {"tier": "disk"}
        assert count_hits(server, "b", prompt) == len(prompt) - 1
        assert [lease["id"] for lease in list_leases(server, "a")] == [lease_id]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_subtenants_resume_from_a_shared_window_or_recurrent_state(tmp_path, family):
    save_family(tmp_path / "model", family)
    shared, question = make_tokens(SHARED_TOKENS + 5), make_tokens(40)
    with run_server(tmp_path / "model", keys=(), max_model_len=256, kv_cache_size="4MiB") as server:
        prewarm(server, shared, ttl="1h")
        expected = send_prompt(server, "a", shared + question, cache_salt="cold")["tokens"]
        for name, tier in (("a", "device"), ("b", "device"), ("c", "host")):
            if tier == "host":
                server.core.scheduler.cache_manager.flush_cache(Scope())
            result = send_prompt(server, name, shared + question)
            assert (result["tier"], result["cached_tokens"], result["tokens"]) == (tier, SHARED_TOKENS, expected)
