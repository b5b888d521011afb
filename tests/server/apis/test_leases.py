"""Tests of leases, prewarming, lease release and cache flushing through the HTTP API."""

import random

import pytest

from tests.server.harness import KEYS, make_random_text, run_server, wait_until
from trunkline.offload.disk_backend import DiskBackend

POOL_TOKENS = 2048
POOL_OPTIONS = {"kv_cache_size": POOL_TOKENS * 1024}


@pytest.fixture
def small_pool_server(model_directory):
    """A server whose pool one request can fill. Each of its two tenants may lease half the pool's size."""
    with run_server(model_directory, **POOL_OPTIONS) as server:
        yield server
        wait_until(server.is_idle)


def make_random_tokens(count):
    return random.choices(range(100, 40_000), k=count)


def fill_cache(server):
    for key in KEYS:
        server.create_completion(make_random_tokens(POOL_TOKENS - 1), key)
        server.core.offload_manager.drain_queues()


def advance_clock(server, seconds):
    server.core.clock = lambda clock=server.core.clock: clock() + seconds


def list_leases(server, key=KEYS[0]):
    return server.send_request("GET", "/v1/cache/leases", key).json()["data"]


def make_messages(system, question="Well?"):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def make_marked_content(text, **marker):
    return [{"type": "text", "text": text, **marker}]


LEASE_METHODS = {
    "prompt_cache_options": (lambda text: text, {"prompt_cache_options": {"ttl": "12h"}}, 43_200),
    "prompt_cache_options with the default ttl": (lambda text: text, {"prompt_cache_options": {}}, 1800),
    "a breakpoint": (lambda text: make_marked_content(text, prompt_cache_breakpoint={"mode": "explicit"}), {}, 1800),
    "cache_control on a part": (
        lambda text: make_marked_content(text, cache_control={"type": "ephemeral", "ttl": "1h"}),
        {},
        3600,
    ),
    "cache_control on the request": (lambda text: text, {"cache_control": {"type": "ephemeral"}}, 300),
    "prompt_cache": (lambda text: text, {"prompt_cache": {"ttl": "90s"}}, 90),
}


@pytest.mark.parametrize("method", LEASE_METHODS)
def test_leased_prefix_survives_requests_that_fill_the_pool(small_pool_server, method):
    content, fields, seconds = LEASE_METHODS[method]
    system = make_random_text(600)
    [lease] = small_pool_server.create_completion(make_messages(content(system)), **fields)["prompt_cache"]["leases"]
    assert (lease["status"], lease["ttl_seconds"]) == ("granted", seconds) and lease["tokens"] > 560
    fill_cache(small_pool_server)
    diagnostics = small_pool_server.create_completion(make_messages(system, "And now?"))["prompt_cache"]
    assert (diagnostics["reason"], diagnostics["tier"]) == ("hit", "host") and diagnostics["cached_tokens"] >= lease[
        "tokens"
    ] - 32


def test_cache_key_and_retention_create_no_lease(small_pool_server):
    prompt = make_random_tokens(500)
    assert (
        "leases"
        not in small_pool_server.create_completion(prompt, prompt_cache_key="a", prompt_cache_retention="24h")[
            "prompt_cache"
        ]
    )
    assert small_pool_server.create_completion(prompt, prompt_cache_key="b")["prompt_cache"]["reason"] == "hit"
    fill_cache(small_pool_server)
    assert small_pool_server.create_completion(prompt)["prompt_cache"]["reason"] == "evicted"


def test_lease_is_renewed_by_hits_and_expires_after_its_ttl(small_pool_server):
    prompt = make_random_tokens(500)
    small_pool_server.create_completion(prompt, prompt_cache={"ttl": "5m"})
    for seconds, reason in ((200, "hit"), (200, "hit"), (301, "expired")):
        advance_clock(small_pool_server, seconds)
        fill_cache(small_pool_server)
        assert small_pool_server.create_completion(prompt + make_random_tokens(5))["prompt_cache"]["reason"] == reason
    assert not list_leases(small_pool_server) and small_pool_server.get_stats()["tiers"]["host"]["used_bytes"] == 0


def test_lease_over_quota_is_rejected_but_prompt_is_still_cached(small_pool_server):
    def get_lease_status(prompt, key=KEYS[0]):
        return small_pool_server.create_completion(prompt, key, prompt_cache={"ttl": "1h"})["prompt_cache"]["leases"][
            0
        ]["status"]

    first, second = make_random_tokens(800), make_random_tokens(800)
    assert [
        get_lease_status(first),
        get_lease_status(first + make_random_tokens(200)),
        get_lease_status(second),
        get_lease_status(make_random_tokens(20)),
    ] == [*("granted", "granted", "over_quota", "too_short")]
    assert small_pool_server.create_completion(second)["prompt_cache"]["reason"] == "hit"
    assert get_lease_status(make_random_tokens(1000), KEYS[1]) == "granted"
    assert get_lease_status(make_random_tokens(1500)) == "no_capacity"
    assert small_pool_server.send_request("DELETE", "/v1/cache/leases").json() == {"released": 2}
    assert get_lease_status(second) == "granted"


def test_leases_are_released_by_id_or_by_group_and_only_by_their_owner(small_pool_server):
    ids = [
        small_pool_server.create_completion(
            make_random_tokens(100), prompt_cache={"ttl": "1h"}, prompt_cache_key=group
        )["prompt_cache"]["leases"][0]["id"]
        for group in "abb"
    ]
    assert [lease["id"] for lease in list_leases(small_pool_server)] == ids and not list_leases(
        small_pool_server, KEYS[1]
    )
    assert [
        small_pool_server.send_request("DELETE", f"/v1/cache/leases/{ids[0]}", key).status_code for key in KEYS[::-1]
    ] == [404, 200]
    assert small_pool_server.send_request("DELETE", "/v1/cache/leases?prompt_cache_key=b").json() == {"released": 2}
    wait_until(lambda: small_pool_server.get_stats()["tiers"]["host"]["used_bytes"] == 0)


def test_lease_ttl_is_clamped_to_max_age_and_reported_as_shortened(model_directory):
    with run_server(model_directory, cache_max_age="10m") as server:
        [lease] = server.create_completion(make_random_tokens(100), prompt_cache={"ttl": "1h"})["prompt_cache"][
            "leases"
        ]
        assert (lease["status"], lease["ttl_seconds"]) == ("shortened", 600)


def test_lease_on_disk_survives_restart_and_disk_eviction(model_directory, tmp_path):
    options, prompt = (
        POOL_OPTIONS | {"cache_dir": tmp_path, "disk_cache_size": "6MiB", "host_cache_size": 0},
        make_random_tokens(600),
    )
    with run_server(model_directory, **options) as server:
        [lease] = server.create_completion(prompt, prompt_cache={"ttl": "1h"})["prompt_cache"]["leases"]
    with run_server(model_directory, **options) as server:
        assert [stored_lease["id"] for stored_lease in list_leases(server)] == [lease["id"]]
        for _ in range(3):
            fill_cache(server)
        assert server.get_stats()["tiers"]["disk"]["evictions"]["evicted"] > 100
        assert server.create_completion(prompt)["prompt_cache"] | {"missed_tokens": 0} == {
            "reason": "hit", "tier": "disk", "cached_tokens": 576, "missed_tokens": 0
        }  # fmt: skip


def test_failing_disk_tier_provides_no_lease_capacity(model_directory, tmp_path, monkeypatch):
    def raise_os_error(*_):
        raise OSError("no space")

    monkeypatch.setattr(DiskBackend, "write_block", raise_os_error)
    with run_server(model_directory, cache_dir=tmp_path, host_cache_size=0) as server:
        server.create_completion(make_random_tokens(100))
        wait_until(lambda: server.get_stats()["tiers"]["disk"]["failing"])
        response = server.create_completion(make_random_tokens(100), prompt_cache={"ttl": "1h"})
        assert response["prompt_cache"]["leases"][0]["status"] == "no_capacity"


@pytest.mark.parametrize("body", [{"prompt_cache": {"store": False}}, {"prompt_cache_options": {"mode": "explicit"}}])
def test_request_can_read_the_cache_without_writing_to_it(model_directory, tmp_path, body):
    with run_server(model_directory, cache_dir=tmp_path, host_cache_size="32MiB") as server:
        system, secret = make_random_text(300), make_random_text(300)
        server.create_completion(make_messages(system))
        server.core.offload_manager.drain_queues()
        before = server.get_stats()["own"], len(server.state.token_cache._entries)
        for _ in range(2):
            details = server.create_completion(make_messages(system, secret), max_tokens=40, **body)["usage"][
                "prompt_tokens_details"
            ]
            assert 280 < details["cached_tokens"] < 400 and details["cache_write_tokens"] == 0
        server.core.offload_manager.drain_queues()
        assert (server.get_stats()["own"], len(server.state.token_cache._entries)) == before


def test_in_memory_retention_keeps_a_prompt_off_the_disk(model_directory, tmp_path):
    with run_server(model_directory, cache_dir=tmp_path) as server:
        prompt = make_random_tokens(200)
        responses = [server.create_completion(prompt, prompt_cache_retention="in_memory") for _ in range(2)]
    assert responses[1]["prompt_cache"]["reason"] == "hit" and not list(tmp_path.rglob("*.kv"))


def test_prewarm_prefills_a_prefix_without_generating(small_pool_server):
    system = make_random_text(400)
    prewarm_result = small_pool_server.send_request(
        "POST", "/v1/cache/prewarm", messages=make_messages(system)[:1], ttl="1h"
    ).json()
    assert (
        prewarm_result["cache_write_tokens"]
        == prewarm_result["prompt_tokens"]
        == small_pool_server.get_stats()["computed_tokens"]
    )
    assert prewarm_result["prompt_cache"]["leases"][0]["status"] == "granted"
    first = small_pool_server.create_completion(make_messages(system))["prompt_cache"]
    assert (first["reason"], first["cached_tokens"]) == ("hit", prewarm_result["prompt_tokens"])


def test_flush_during_a_request_clears_every_tier_for_one_tenant_only(model_directory, tmp_path):
    with run_server(model_directory, cache_dir=tmp_path, host_cache_size="32MiB") as server:
        prompt = make_random_tokens(300)
        for key in KEYS:
            server.create_completion(prompt, key, prompt_cache={"ttl": "1h"})
        server.core.offload_manager.drain_queues()
        body = {"prompt": prompt, "max_tokens": 1500, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response_stream:
            next(lines := response_stream.iter_lines())
            removed = server.send_request("DELETE", "/v1/cache").json()["removed"]
            assert sum(map(bool, lines)) == 1500
        assert removed["leases"] == 1 and min(removed.values()) > 0
        wait_until(lambda: server.get_stats()["own"]["stored_bytes"] == {"device": 0, "host": 0, "disk": 0})
        assert len(list(tmp_path.rglob("*.kv"))) == 9
        assert [server.create_completion(prompt, key)["prompt_cache"]["reason"] for key in KEYS] == ["flushed", "hit"]
        assert server.send_request("DELETE", "/v1/cache?tenant=*", KEYS[1]).status_code == 403
        assert server.send_request("DELETE", "/v1/cache?tenant=*").json()["removed"]["disk_blocks"] == 18
