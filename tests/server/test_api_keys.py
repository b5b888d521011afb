"""Reloading the keys file, rate limits, and the log of rejected requests."""

import asyncio
import os
import signal
from itertools import repeat
from types import SimpleNamespace

import pytest

from tests.server.harness import HELLO_MESSAGES, KEYS, MODEL, make_random_text, run_server, wait_until
from trunkline.errors import OverloadedError
from trunkline.server import keys_reloader
from trunkline.server.keys_reloader import KeysReloader
from trunkline.server.observability.rejection_log import RejectionLog
from trunkline.server.rate_limits import RateLimiter
from trunkline.server.tenants import Tenants, hash_api_key


def format_tenant(name, settings=""):
    """Return the entry of a tenant whose key is its name."""
    return f'[tenants.{name}]\nkeys = ["{hash_api_key(name.encode())}"]\n{settings}\n'


@pytest.fixture(scope="module")
def keys_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.toml"
    path.write_text(format_tenant("initial"))
    return path


@pytest.fixture(scope="module")
def shared_server(model_directory, keys_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keys_reloader, "POLL_INTERVAL_SECONDS", 0.02)
        with run_server(model_directory, tenants=Tenants.load([], KEYS[:1], keys_path)) as server:
            yield server


def get_status(server, key):
    return server.send_request("GET", "/v1/models", key).status_code


def install_tenant(server, keys_path, name, settings=""):
    keys_path.write_text(format_tenant(name, settings))
    wait_until(lambda: get_status(server, name) == 200)


def test_a_changed_keys_file_revokes_keys_and_sets_quotas(server, keys_path):
    install_tenant(server, keys_path, "removed")
    install_tenant(server, keys_path, "added", 'lease_quota = "1KiB"')
    assert (get_status(server, "removed"), get_status(server, KEYS[0])) == (401, 200)
    response = server.create_completion(make_random_text(100), "added", prompt_cache={"ttl": "1h"})
    assert response["prompt_cache"]["leases"][0]["status"] == "over_quota"


@pytest.fixture
def reloader(tmp_path, monkeypatch):
    monkeypatch.setattr(keys_reloader, "POLL_INTERVAL_SECONDS", 3600)
    path = tmp_path / "keys.toml"
    path.write_text(format_tenant("first", 'reserved_share = "10%"'))
    tenants = Tenants.load(path=path)
    reloader = KeysReloader(tenants, SimpleNamespace(send_call=lambda _: None))

    def poll_file(count):
        for _ in range(count):
            asyncio.run(reloader.poll_file())

    return SimpleNamespace(path=path, tenants=tenants, poll_file=poll_file, watch_file=reloader.watch_file)


@pytest.mark.parametrize("content", [None, b"", b"\xff", b"[tenants.a", b'[tenants.a]\nkeys = ["plaintext-secret"]'])
def test_an_invalid_keys_file_keeps_the_previous_keys_and_is_logged_once(reloader, caplog, content):
    reloader.path.unlink() if content is None else reloader.path.write_bytes(content)
    reloader.poll_file(4)
    assert reloader.tenants.has_access("first")
    assert caplog.text.count("not reloaded") == 1 and "keys.toml" in caplog.text and "secret" not in caplog.text


def test_a_partly_written_keys_file_is_not_applied(reloader):
    for settings in ("", 'subtenant_header = "X-User"'):
        reloader.path.write_text(format_tenant("second", settings))
        reloader.poll_file(1)
        assert not reloader.tenants.has_access("second")
    reloader.poll_file(1)
    assert reloader.tenants.key_records[hash_api_key(b"second")].subtenant_header == "X-User"


def test_removing_the_last_key_does_not_open_the_server(reloader, caplog):
    reloader.path.write_text('[tenants.first]\nkeys = []\nreserved_share = "90%"')
    reloader.poll_file(2)
    assert reloader.tenants.requires_key and not reloader.tenants.key_records
    assert reloader.tenants.quotas["first"].reserved_share == 0.1 and "reserved_share" in caplog.text


def test_sighup_reloads_without_waiting_for_a_poll(reloader):
    async def send_hangup():
        task = asyncio.create_task(reloader.watch_file())
        await asyncio.sleep(0)
        reloader.path.write_text(format_tenant("second"))
        os.kill(os.getpid(), signal.SIGHUP)
        await asyncio.to_thread(wait_until, lambda: reloader.tenants.has_access("second"))
        task.cancel()

    asyncio.run(send_hangup())
    assert not reloader.tenants.has_access("first")


def freeze_limiter(server, tenant):
    """Stop the refill of the tenant's buckets."""
    for bucket in server.state.options.tenants.get_rate_limiter(tenant)._buckets.values():
        bucket._clock = repeat(bucket._clock()).__next__


def test_the_request_limit_returns_429_with_each_apis_headers(server, keys_path):
    install_tenant(server, keys_path, "counted", "requests_per_minute = 2")
    freeze_limiter(server, "counted")
    body = {"model": MODEL, "messages": HELLO_MESSAGES, "max_tokens": 1}
    first, second, third = (
        server.send_request("POST", path, "counted", **body)
        for path in ("/v1/chat/completions", "/v1/messages", "/v1/chat/completions")
    )
    assert [first.headers[f"x-ratelimit-{name}-requests"] for name in ("limit", "remaining")] == ["2", "1"]
    assert second.is_success and second.headers["anthropic-ratelimit-requests-remaining"] == "0"
    assert (third.status_code, third.headers["retry-after"]) == (429, "30")
    assert third.json()["error"]["code"] == "rate_limit_exceeded" and "2 requests per minute" in third.text
    assert server.send_request("DELETE", "/v1/cache", "counted").is_success
    server.create_completion("Another tenant is unaffected.")


def test_the_token_limit_counts_uncached_and_generated_tokens(server, keys_path):
    install_tenant(server, keys_path, "metered", "tokens_per_minute = 200")
    freeze_limiter(server, "metered")
    for _ in range(2):
        usage = server.create_completion([*range(100, 200)], "metered", max_tokens=5, ignore_eos=True)["usage"]
        wait_until(server.is_idle)
    assert usage["prompt_tokens_details"]["cached_tokens"] == 99
    assert server.send_request("GET", "/v1/models", "metered").headers["x-ratelimit-remaining-tokens"] == "89"
    server.create_completion([*range(300, 600)], "metered")
    response = server.send_request("POST", "/v1/completions", "metered", prompt="Hello")
    assert response.status_code == 429 and int(response.headers["retry-after"]) > 60


def test_a_limit_refills_continuously_and_a_reload_keeps_its_balance():
    clock = SimpleNamespace(now=0)
    limiter = RateLimiter(lambda: clock.now)
    limiter.set_limits(None, 600)
    limiter.charge_prompt(699)
    limiter.set_limits(None, 600)
    assert (limiter.get_retry_seconds(), limiter.get_background_delay()) == (10, pytest.approx(39.9))
    clock.now = 9
    with pytest.raises(OverloadedError, match="600 tokens per minute"):
        limiter.charge_prompt(1)
    clock.now = 10
    limiter.charge_prompt(1)
    clock.now = 1000
    assert limiter.build_headers(is_anthropic=False)["x-ratelimit-remaining-tokens"] == "600"


def test_rejected_requests_are_logged_with_status_and_tenant_but_no_text(server, keys_path, caplog):
    install_tenant(server, keys_path, "logged")
    server.send_request("POST", "/v1/completions", "logged", prompt="private", temperature="private")
    server.send_request("GET", "/v1/responses/private?key=private", "logged", {"x-forwarded-for": "private"})
    lines = "\n".join(record.getMessage() for record in caplog.records if record.name.endswith("rejection_log"))
    assert "status=400 tenant=logged route=/v1/completions client=127.0.0.1" in lines
    assert "status=404 tenant=logged route=/v1/responses/{response_id}" in lines and "private" not in lines


def test_a_flood_of_rejections_logs_one_line_per_second(caplog):
    clock = SimpleNamespace(now=0)
    log = RejectionLog(lambda: clock.now)
    for clock.now in [0] * 100 + [1]:
        log.record_rejection({}, 401, None)
    assert len(caplog.records) == 2 and caplog.messages[1].endswith("status=401 tenant=- route=- client=- omitted=99")
