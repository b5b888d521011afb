"""Deleted resources stay deleted, storage limits are fair, and a full or read-only disk blocks no read or deletion."""

import asyncio
import errno
import random
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.server.harness import KEYS, MODEL, make_random_text, run_server, wait_until
from trunkline.errors import InvalidRequestError, TrunklineError
from trunkline.protocol.cache_control import Scope
from trunkline.server.storage import resource_store
from trunkline.server.storage.resource_store import ResourceStore
from trunkline.server.tenants import Principal

SECRET = "a confidential sentence"


@pytest.fixture(scope="module")
def shared_server(model_directory, tmp_path_factory):
    with run_server(model_directory, cache_dir=tmp_path_factory.mktemp("cache")) as server:
        yield server


def create_cached_content(server, key=KEYS[0], text=""):
    contents = [{"role": "user", "parts": [{"text": text + make_random_text(100)}]}]
    return server.send_request("POST", "/v1beta/cachedContents", key, model=MODEL, contents=contents)


def list_leases(server, key=KEYS[0]):
    return server.send_request("GET", "/v1/cache/leases", key).json()["data"]


def send_while_paused(server, method, path):
    with ThreadPoolExecutor(1) as executor:
        response = executor.submit(server.send_request, method, path)
        # Any message makes the paused engine complete its pending calls.
        wait_until(lambda: server.get_stats() and response.done())
        return response.result()


def run_during_request(server, send_request, method, path):
    """Send `method path` while `send_request` waits in the engine's queue, and return the latter's response."""
    server.engine_enabled.clear()
    with ThreadPoolExecutor(1) as executor:
        response = executor.submit(send_request)
        wait_until(lambda: server.core.scheduler.waiting)
        assert send_while_paused(server, method, path).status_code == 200
        server.engine_enabled.set()
        return response.result()


@pytest.mark.parametrize("operation", ["update", "generate"])
def test_a_cached_content_deleted_during_its_use_stays_deleted(server, operation):
    server.send_request("DELETE", "/v1/data")
    name = create_cached_content(server).json()["name"]
    body = {
        "cachedContent": name,
        "contents": [{"parts": [{"text": "Hi"}]}],
        "generationConfig": {"maxOutputTokens": 1},
    }
    requests = {
        "update": lambda: server.send_request("PATCH", f"/v1beta/{name}", ttl="7200s"),
        "generate": lambda: server.send_request("POST", f"/v1beta/models/{MODEL}:generateContent", **body),
    }
    response = run_during_request(server, requests[operation], "DELETE", f"/v1beta/{name}")
    assert response.status_code == {"update": 403, "generate": 200}[operation]
    assert server.send_request("GET", f"/v1beta/{name}").status_code == 403 and not list_leases(server)


def test_erasure_removes_everything_of_one_tenant_only(server):
    def create_response(key):
        return server.send_request("POST", "/v1/responses", key, input=SECRET, max_output_tokens=1)

    server.send_request("DELETE", "/v1/data?tenant=*")
    paths = {
        key: [
            f"/v1/responses/{create_response(key).json()['id']}",
            f"/v1beta/{create_cached_content(server, key, SECRET * (key == KEYS[0])).json()['name']}",
        ]
        for key in KEYS
    }
    database_path = server.state.options.cache_dir / "resources-v1.sqlite"
    assert SECRET.encode() in database_path.read_bytes()
    assert server.send_request("DELETE", "/v1/data?tenant=*", KEYS[1]).status_code == 403
    removed = server.send_request("DELETE", "/v1/data").json()["removed"]
    assert (removed["responses"], removed["cached_contents"], removed["leases"]) == (1, 1, 1)
    statuses = [server.send_request("GET", path, key).status_code for key in KEYS for path in paths[key]]
    assert statuses == [404, 403, 200, 200] and SECRET.encode() not in database_path.read_bytes()
    assert not list_leases(server) and len(list_leases(server, KEYS[1])) == 1

    response = run_during_request(server, lambda: create_response(KEYS[0]), "DELETE", "/v1/data")
    assert server.send_request("GET", f"/v1/responses/{response.json()['id']}").status_code == 404
    assert run_during_request(server, lambda: create_cached_content(server), "DELETE", "/v1/data").status_code == 403
    assert not list_leases(server) and create_cached_content(server).status_code == 200


def put_resource(store, subtenant, name, size=0, *, evict=True):
    body = {"text": "x" * size}
    return asyncio.run(store.put(Principal("team", False, subtenant), name, body, time.time() + 60, evict=evict))


def has_resource(store, subtenant, name):
    return asyncio.run(store.get(Principal("team", False, subtenant), name)) is not None


def test_a_full_disk_does_not_prevent_deleting_a_resource(tmp_path):
    store, path = ResourceStore(tmp_path), tmp_path / "resources-v1.sqlite"
    put_resource(store, "", "large", 1 << 20)
    put_resource(store, "", "small")
    # SQLite cannot create the journal through this link, just as it cannot on a full disk.
    Path(f"{path}-journal").symlink_to(tmp_path / "missing" / "journal")
    with pytest.raises(TrunklineError, match="unavailable"):
        put_resource(store, "", "rejected")
    assert asyncio.run(store.delete(Principal("team", False), "large")) and path.stat().st_size < 1 << 17
    assert has_resource(store, "", "small") and asyncio.run(store.erase_scope(Scope("team"))) == 1


def test_a_read_only_directory_can_be_read_and_errors_omit_its_path(tmp_path, monkeypatch):
    def raise_read_only(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    put_resource(store := ResourceStore(tmp_path), "", "stored")
    empty_store, connect = ResourceStore(tmp_path / "missing"), sqlite3.connect
    # File permissions do not apply to root, so the failures are injected.
    monkeypatch.setattr(sqlite3, "connect", lambda path: connect(f"file:{path}?mode=ro", uri=True))
    for method in ("touch", "mkdir"):
        monkeypatch.setattr(Path, method, raise_read_only)
    assert has_resource(store, "", "stored") and not has_resource(empty_store, "", "stored")
    for current_store in (store, empty_store):
        with pytest.raises(TrunklineError, match=r"(?i)read-?only") as error:
            put_resource(current_store, "", "rejected")
        assert str(tmp_path) not in str(error.value)


@pytest.mark.parametrize("evict", [True, False])
def test_one_subtenant_neither_evicts_nor_locks_out_another(monkeypatch, evict):
    monkeypatch.setattr(resource_store, "MAX_BYTES_PER_TENANT", 1_000_000)
    put_resource(store := ResourceStore(None), "quiet", "first", evict=evict)
    for index, size in enumerate([70_000] * 20 + [0] * 20):
        with suppress(InvalidRequestError):
            put_resource(store, "busy", f"busy-{index}", size, evict=evict)
    put_resource(store, "quiet", "second", evict=evict)
    assert has_resource(store, "quiet", "first") and has_resource(store, "quiet", "second")
    assert [has_resource(store, "busy", name) for name in ("busy-0", "busy-39")] == [not evict, evict]


def test_the_work_of_a_write_does_not_grow_with_the_number_of_resources(monkeypatch):
    instruction_counts = []
    for row_count in (10, 9000):
        store, instructions = ResourceStore(None), []
        connection = store._database._memory_connection
        with connection:
            rows = [(f"old-{index}", str(index % 5), index) for index in range(row_count)]
            connection.executemany("INSERT INTO resources VALUES (?, 'team', ?, ?, 1e12, 5000, '{}')", rows)
        monkeypatch.setattr(resource_store, "MAX_BYTES_PER_TENANT", row_count * 5000)
        connection.set_progress_handler(lambda instructions=instructions: instructions.append(1), 1)
        put_resource(store, "0", "new")
        instruction_counts.append(len(instructions))
        assert not has_resource(store, "0", "old-0")
    assert instruction_counts[1] < 1.2 * instruction_counts[0]


def test_a_released_database_gains_totals_that_match_its_rows(tmp_path, monkeypatch):
    path = shutil.copy(Path(__file__).parents[1] / "data/ac80af3/cache/resources-v1.sqlite", tmp_path)
    store, rng = ResourceStore(tmp_path), random.Random(0)
    monkeypatch.setattr(resource_store, "MAX_BYTES_PER_TENANT", 40_000)
    with closing(sqlite3.connect(path)) as connection:
        stored_rows = connection.execute("SELECT * FROM resources").fetchall()
        for _ in range(40):
            subtenant, name = rng.choice("abc"), str(rng.randrange(8))
            if rng.random() < 0.7:
                put_resource(store, subtenant, name, rng.randrange(9000))
            else:
                asyncio.run(store.delete(Principal("team", False, subtenant), name))
        for table, columns in (("owner_totals", "tenant, subtenant"), ("tenant_totals", "tenant")):
            expected = set(connection.execute(f"SELECT {columns}, sum(size) FROM resources GROUP BY {columns}"))
            assert set(connection.execute(f"SELECT * FROM {table}")) == expected
        assert stored_rows and set(stored_rows) <= set(connection.execute("SELECT * FROM resources"))
