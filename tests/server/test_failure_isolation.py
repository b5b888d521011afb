"""A failure in one call, request or write is reported, and affects neither other requests nor stored data."""

import asyncio
import errno
from concurrent.futures import Future
from logging.handlers import WatchedFileHandler

import pytest

from tests.server.harness import KEYS, MODEL, make_random_text, wait_until
from trunkline.errors import TrunklineError
from trunkline.server.observability.usage_log import UsageLog
from trunkline.server.storage.resource_store import ResourceStore


def raise_internal_error(*args, **kwargs):
    raise KeyError("private detail")


def return_failed_future(*args):
    future = Future()
    future.set_exception(KeyError("private detail"))
    return future


async def raise_storage_error(*args, **kwargs):
    raise TrunklineError("The database is locked.")


def list_lease_ids(server):
    return {lease["id"] for lease in server.send_request("GET", "/v1/cache/leases").json()["data"]}


def create_cached_content(server):
    body = {"model": MODEL, "systemInstruction": {"parts": [{"text": make_random_text(100)}]}}
    return server.send_request("POST", "/v1beta/cachedContents", **body)


@pytest.mark.parametrize("flush", [raise_internal_error, return_failed_future])
def test_an_exception_in_a_handler_fails_only_that_call(server, monkeypatch, caplog, flush):
    server.create_completion(prompt := make_random_text(100), KEYS[1])
    monkeypatch.setattr(server.core, "flush_cache", flush)
    response = server.send_request("DELETE", "/v1/cache")
    assert response.status_code == 500 and "FlushCache" in response.text
    assert "private detail" not in response.text and "private detail" in caplog.text
    assert server.create_completion(prompt, KEYS[1])["prompt_cache"]["cached_tokens"] >= 96


def test_an_exception_in_a_call_without_a_response_is_logged(server, monkeypatch, caplog):
    monkeypatch.setattr(server.core, "retain_for_tool_call", raise_internal_error)
    server.state.engine.retain_for_tool_call(0)
    assert server.create_completion("hi")["usage"] and "RetainForToolCall" in caplog.text


def test_an_exception_while_adding_a_request_fails_only_that_request(server, monkeypatch, caplog):
    add_sequence = server.core.scheduler.add_sequence

    def add_first_choice_only(sequence):
        (add_sequence if sequence.is_first_choice else raise_internal_error)(sequence)

    monkeypatch.setattr(server.core.scheduler, "add_sequence", add_first_choice_only)
    server.create_completion(prompt := make_random_text(100), KEYS[1])
    response = server.send_request("POST", "/v1/completions", prompt="hi", n=2, max_tokens=2000, ignore_eos=True)
    assert response.status_code == 500 and "add the request" in response.text and "private detail" in caplog.text
    assert server.create_completion(prompt, KEYS[1])["prompt_cache"]["cached_tokens"] >= 96
    wait_until(lambda: not server.core.has_work)


def test_a_failed_write_releases_the_lease_of_a_new_cached_content_but_not_of_a_stored_one(server, monkeypatch):
    name, lease_ids = create_cached_content(server).json()["name"], list_lease_ids(server)
    monkeypatch.setattr(server.state.cached_contents, "put", raise_storage_error)
    assert server.send_request("PATCH", f"/v1beta/{name}", ttl="7200s").status_code == 500
    assert create_cached_content(server).status_code == 500
    assert lease_ids and list_lease_ids(server) == lease_ids


def test_deleting_a_cached_content_can_be_retried_after_its_release_fails(server, monkeypatch):
    lease_ids = list_lease_ids(server)
    path = f"/v1beta/{create_cached_content(server).json()['name']}"
    with monkeypatch.context() as patch:
        patch.setattr(server.core, "release_leases", raise_internal_error)
        assert server.send_request("DELETE", path).status_code == 500 and list_lease_ids(server) > lease_ids
    assert server.send_request("DELETE", path).status_code == 200 and list_lease_ids(server) == lease_ids


def test_an_unreadable_resource_database_is_logged_once_and_left_unchanged(tmp_path, caplog):
    path, content = tmp_path / "resources-v1.sqlite", b"not a database" * 100
    path.write_bytes(content)
    resources = ResourceStore(tmp_path)
    for _ in range(2):
        asyncio.run(resources.delete_expired())
    assert caplog.text.count("could not be deleted") == 1 and path.read_bytes() == content


def test_a_full_disk_under_the_usage_log_is_logged_once_without_tracebacks(tmp_path, monkeypatch, caplog, capsys):
    def raise_disk_full(self):
        raise OSError(errno.ENOSPC, "No space left on device")

    usage_log = UsageLog(tmp_path / "usage.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(WatchedFileHandler, "flush", raise_disk_full)
        for index in range(2):
            usage_log.write({"id": index})
    usage_log.write({"id": 2})
    assert caplog.text.count("usage log cannot be written") == 1 and "Traceback" not in capsys.readouterr().err
    assert (tmp_path / "usage.jsonl").read_text().endswith('{"id":2}\n')
