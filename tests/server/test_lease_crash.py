"""A lease that any API has reported survives SIGKILL of the server's processes."""

import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx

from tests.server.harness import make_random_text, wait_until
from tests.server.processes import get_child_processes, run_server_process

LEASE = {"prompt_cache": {"ttl": "1h"}}


def build_requests():
    """Return `(path, body)` pairs that each lease a different prompt."""

    def build_messages():
        return [{"role": "user", "content": make_random_text(100)}]

    def build_contents():
        return [{"role": "user", "parts": [{"text": make_random_text(100)}]}]

    requests = [
        ("/v1/cache/prewarm", {"messages": build_messages(), "ttl": "1h"}),
        ("/v1beta/cachedContents", {"model": "tiny", "contents": build_contents(), "ttl": "3600s"}),
    ]
    for stream in (False, True):
        common_fields = {"model": "tiny", "stream": stream, **LEASE}
        gemini_method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        gemini_body = {"contents": build_contents(), "generationConfig": {"maxOutputTokens": 1}, **LEASE}
        requests += [
            ("/v1/completions", {"prompt": make_random_text(100), "max_tokens": 1, "n": 2, **common_fields}),
            ("/v1/chat/completions", {"messages": build_messages(), "max_tokens": 1, "n": 2, **common_fields}),
            ("/v1/messages", {"messages": build_messages(), "max_tokens": 1, **common_fields}),
            ("/v1/responses", {"input": make_random_text(100), "max_output_tokens": 16, **common_fields}),
            (f"/v1beta/models/tiny:{gemini_method}", gemini_body),
        ]
    return requests


def read_cache_report(url, path, body):
    """Return `prompt_cache` as soon as it arrives, without waiting for the end of a stream."""
    with httpx.stream("POST", url.removesuffix("/v1") + path, json=body, timeout=60) as response:
        for line in response.iter_lines():
            if '"prompt_cache":{' in line:
                return json.JSONDecoder().raw_decode(line.partition('"prompt_cache":')[2])[0]
    raise AssertionError(f"{path} returned status {response.status_code} and no prompt_cache.")


def test_reported_leases_survive_sigkill(model_directory, tmp_path):
    requests, arguments = build_requests(), ("--cache-dir", tmp_path, "--served-model-name", "tiny", "--threads", 1)
    with (
        run_server_process(model_directory, *arguments) as (process, url),
        ThreadPoolExecutor(len(requests)) as clients,
    ):
        processes, has_response = [*get_child_processes(process), process], threading.Event()
        # Another connection's write lock stalls the disk tier's writes, so no leasing request may get a response.
        with closing(sqlite3.connect(tmp_path / "kv-v1" / "index.sqlite", isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            futures = [clients.submit(read_cache_report, url, *request) for request in requests]
            for future in futures:
                future.add_done_callback(lambda _: has_response.set())
            wait_until(lambda: len(httpx.get(f"{url}/cache/leases").json()["data"]) == len(requests))
            assert httpx.post(f"{url}/completions", json={"prompt": "Hello", "max_tokens": 8}).is_success
            assert not has_response.is_set()
        leases = [future.result()["leases"][0] for future in futures]
        for server_process in processes:
            server_process.kill()
    assert {lease["status"] for lease in leases} == {"granted"}
    with run_server_process(model_directory, *arguments) as (_, url):
        restored_leases = httpx.get(f"{url}/cache/leases").json()["data"]
        assert {lease["id"] for lease in restored_leases} == {lease["id"] for lease in leases}
        for request, lease in zip(requests, leases, strict=True):
            report = read_cache_report(url, *request)
            assert report["tier"] == "disk" and report["cached_tokens"] >= lease["tokens"] - 32, request[0]
