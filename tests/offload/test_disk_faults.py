"""No fault deletes stored data, and only corruption quarantines it."""

import errno
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from testing.random_models import make_random_prompt
from tests.engine_helpers import assert_matches_oracle, make_poisoned_engine, make_tiny_engine
from tests.offload.test_lease_durability import list_leases, request_lease, run_requests
from tests.offload.test_tiers import (  # noqa: F401 (a fixture)
    BLOCK_BYTES,
    PROMPT,
    disable_throughput_estimates,
    flip_bit,
    generate_and_drain,
    list_block_files,
)
from trunkline.errors import TrunklineError
from trunkline.offload.block_index import BlockIndex
from trunkline.offload.disk_backend import DiskBackend
from trunkline.protocol.cache_control import Scope


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def execute_sql(directory, script):
    with closing(sqlite3.connect(directory / "kv-v1" / "index.sqlite")) as connection:
        connection.executescript(script)


def make_sqlite_error(code):
    error = sqlite3.OperationalError("injected")
    error.sqlite_errorcode = code
    return error


def raise_on_call(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


@pytest.fixture
def engine(tiny_model, tmp_path):
    """Return an engine whose disk tier holds the 10 blocks of `PROMPT` under a lease."""
    engine = make_tiny_engine(tiny_model[0], cache_dir=tmp_path)
    assert request_lease(engine.core).status == "granted"
    engine.core.offload_manager.drain_queues()
    return engine


def assert_fully_restored(tiny, directory):
    engine = make_poisoned_engine(tiny[0], cache_dir=directory)
    assert len(list_leases(engine.core)) == 1
    result = generate_and_drain(engine)
    assert (result.cache.tier, result.cached_tokens) == ("disk", 320)
    assert_matches_oracle(tiny[1], result)


CORRUPTIONS = {
    "header": lambda path: path.write_bytes(b"x" * 100 + path.read_bytes()[100:]),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:10_000]),
    "emptied": lambda path: path.write_bytes(b""),
    "schema that is not UTF-8": lambda path: path.write_bytes(path.read_bytes().replace(b"TABLE secret", b"\xff" * 12)),
    "index that disagrees with its table": lambda path: execute_sql(
        path.parents[1],
        "PRAGMA writable_schema = ON;"
        "UPDATE sqlite_master SET sql = replace(sql, '(keep_until)', '(size)') WHERE name = 'by_deadline'",
    ),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupted_index_is_quarantined_with_its_blocks_each_time(tiny_model, tmp_path, engine, corruption, caplog):
    expected = []
    for _ in range(2):
        CORRUPTIONS[corruption](tmp_path / "kv-v1" / "index.sqlite")
        (tmp_path / "kv-v1" / "index.sqlite-shm").write_bytes(b"shared memory")
        expected.append(read_files(tmp_path / "kv-v1"))
        assert generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path)).cached_tokens == 0
        assert generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path)).cached_tokens == 320
    quarantined = list(tmp_path.glob("kv-v1.corrupted-*"))
    assert len(quarantined) == 2 and all(read_files(path) in expected for path in quarantined)
    assert all(str(path) in caplog.text for path in quarantined)


def test_an_index_corrupted_under_two_engines_is_quarantined_once(tiny_model, tmp_path, engine):
    other = make_tiny_engine(tiny_model[0], cache_dir=tmp_path)
    CORRUPTIONS["header"](tmp_path / "kv-v1" / "index.sqlite")
    expected = read_files(tmp_path / "kv-v1")
    for current_engine in (other, engine):
        assert_matches_oracle(tiny_model[1], generate_and_drain(current_engine))
    assert [read_files(path) for path in tmp_path.glob("kv-v1.*")] == [expected]
    assert generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path)).cached_tokens == 320


ERRORS = {
    **{name: make_sqlite_error(getattr(sqlite3, f"SQLITE_{name}")) for name in ("BUSY", "IOERR_READ", "FULL", "ERROR")},
    "EACCES": OSError(errno.EACCES, "injected"),
    "TypeError": TypeError("injected"),
    "ValueError": ValueError("injected"),
}


@pytest.mark.parametrize("error", ERRORS)
def test_any_other_error_changes_no_file_and_reports_no_success(tiny_model, tmp_path, engine, monkeypatch, error):
    expected = read_files(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("trunkline.offload.disk_backend.BlockIndex", raise_on_call(ERRORS[error]))
        restarted = make_tiny_engine(tiny_model[0], cache_dir=tmp_path)
        assert request_lease(restarted.core).status == "no_capacity"
        flush = restarted.core.flush_cache(Scope())
        run_requests(restarted.core)
        assert isinstance(flush.exception(), TrunklineError)
        restarted.core.offload_manager.drain_queues()
    assert read_files(tmp_path) == expected
    assert_fully_restored(tiny_model, tmp_path)


def test_an_index_of_a_newer_schema_is_left_unchanged(tiny_model, tmp_path, engine, caplog):
    execute_sql(tmp_path, "PRAGMA user_version = 2")
    expected = read_files(tmp_path)
    assert_matches_oracle(tiny_model[1], generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path)))
    assert read_files(tmp_path) == expected and "schema version 2" in caplog.text


def test_an_unreadable_lease_row_does_not_affect_the_others(tiny_model, tmp_path, engine):
    execute_sql(
        tmp_path, "INSERT INTO leases SELECT 'other', lessor, '', '', 'text', 1, 1, until, '', '' FROM leases LIMIT 1"
    )
    assert_fully_restored(tiny_model, tmp_path)


def test_leases_load_although_the_cleanup_at_startup_fails(tiny_model, tmp_path, engine, monkeypatch):
    monkeypatch.setattr(BlockIndex, "limit_age", raise_on_call(ERRORS["FULL"]))
    assert_fully_restored(tiny_model, tmp_path)


def test_an_engine_that_could_not_load_the_secret_grants_no_lease(tiny_model, tmp_path, engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(BlockIndex, "get_secret", raise_on_call(ERRORS["BUSY"]))
        restarted = make_tiny_engine(tiny_model[0], cache_dir=tmp_path)
    generate_and_drain(restarted)
    assert request_lease(restarted.core, make_random_prompt(100, seed=1)).status == "no_capacity"
    assert len(list_block_files(tmp_path)) == 10


@pytest.mark.parametrize("code", [errno.EIO, errno.EMFILE, errno.EACCES])
def test_a_block_that_cannot_be_read_is_a_miss_and_is_kept(tiny_model, tmp_path, engine, monkeypatch, code):
    restarted, unreadable, expected = (
        make_poisoned_engine(tiny_model[0], cache_dir=tmp_path),
        list_block_files(tmp_path)[3],
        list_block_files(tmp_path),
    )

    def open_file(path, *arguments, open_path=Path.open):
        if path == unreadable:
            raise OSError(code, "injected")
        return open_path(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_file)
        assert_matches_oracle(tiny_model[1], generate_and_drain(restarted))
    stats = restarted.cache_stats()["tiers"]["disk"]
    assert (stats["errors"], stats["damaged"], stats["saved_blocks"], list_block_files(tmp_path)) == (1, 0, 0, expected)
    assert_fully_restored(tiny_model, tmp_path)


def test_only_the_corrupted_blocks_of_a_prefix_are_replaced(tiny_model, tmp_path, engine):
    for path in list_block_files(tmp_path)[:3]:
        flip_bit(path)
    restarted = make_poisoned_engine(tiny_model[0], cache_dir=tmp_path)
    assert generate_and_drain(restarted).cache.loss == "damaged"
    assert restarted.cache_stats()["tiers"]["disk"]["saved_blocks"] == 3
    assert_fully_restored(tiny_model, tmp_path)


def test_a_failed_write_evicts_nothing(tiny_model, tmp_path, monkeypatch):
    engine = make_tiny_engine(tiny_model[0], cache_dir=tmp_path, disk_cache_size=15 * BLOCK_BYTES)
    generate_and_drain(engine)
    expected = list_block_files(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(DiskBackend, "write_block", raise_on_call(OSError(errno.EIO, "injected")))
        generate_and_drain(engine, make_random_prompt(330, seed=1))
    assert list_block_files(tmp_path) == expected and len(expected) == 10
    generate_and_drain(engine, make_random_prompt(330, seed=1))
    assert not set(expected) <= set(list_block_files(tmp_path))


def test_an_error_after_a_commit_deletes_none_of_its_blocks(tiny_model, tmp_path, monkeypatch):
    def get_capacity(self, used_bytes):
        if used_bytes:
            raise OSError(errno.EIO, "injected")
        return self.capacity_bytes

    with monkeypatch.context() as patch:
        patch.setattr(DiskBackend, "get_usable_bytes", get_capacity)
        generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path))
    assert generate_and_drain(make_tiny_engine(tiny_model[0], cache_dir=tmp_path)).cached_tokens == 320


def test_a_flush_that_cannot_delete_a_file_fails_and_can_be_retried(tmp_path, engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(DiskBackend, "delete_block", raise_on_call(OSError(errno.EIO, "injected")))
        failed = engine.core.flush_cache(Scope())
        run_requests(engine.core)
    retried = engine.core.flush_cache(Scope())
    run_requests(engine.core)
    assert isinstance(failed.exception(), TrunklineError)
    assert retried.result()["disk_blocks"] == 10 and not list_block_files(tmp_path)
