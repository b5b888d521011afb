"""Independent servers on one cache directory share their leases and flushes. A full disk blocks no deletion."""

import pytest

from testing.random_models import make_random_prompt
from tests.engine_helpers import make_tiny_engine
from tests.offload.test_lease_durability import (
    add_request,
    block_writer,
    finish_generation,
    list_leases,
    release_leases,
    request_lease,
    run_requests,
)
from tests.offload.test_tiers import (  # noqa: F401 (a fixture)
    PROMPT,
    disable_throughput_estimates,
    generate_and_drain,
    list_block_files,
)
from trunkline.protocol.cache_control import Scope


@pytest.fixture
def start_engine(tiny_model, tmp_path):
    return lambda **options: make_tiny_engine(tiny_model[0], cache_dir=tmp_path, **options)


def list_synced_ids(core):
    listing = core.offload_coordinator.resolve_after_sync(lambda: list_leases(core))
    run_requests(core)
    return {lease.lease_id for lease in listing.result(timeout=0)}


def flush_cache(core, scope=Scope()):  # noqa: B008
    flush = core.flush_cache(scope)
    run_requests(core)
    return flush.result(timeout=0)


def test_a_flush_removes_the_copies_in_another_servers_pool_and_host_tier(start_engine, tmp_path):
    first, second = start_engine(host_cache_size="16MiB"), start_engine()
    request_lease(first.core)
    assert generate_and_drain(first).cached_tokens >= 320
    flush_cache(second.core, Scope("other tenant"))
    assert generate_and_drain(first).cached_tokens >= 320
    assert flush_cache(second.core)["disk_blocks"] == 10
    first.core.expire_cache_entries()
    first.core.offload_manager.drain_queues()
    assert not list_leases(first.core) and not first.core.offload_manager.host_tier.bytes_by_owner
    assert generate_and_drain(first, PROMPT[:100]).cached_tokens == 0 and len(list_block_files(tmp_path)) == 3
    assert generate_and_drain(second, PROMPT[:100]).cached_tokens == 96


def test_a_save_that_was_queued_before_another_servers_flush_writes_nothing(start_engine, tmp_path):
    first, second = start_engine().core, start_engine().core
    with block_writer(first.offload_manager.disk_tier):
        add_request(first, seconds=None)
        finish_generation(first)
        flush_cache(second)
    first.offload_manager.drain_queues()
    assert not list_block_files(tmp_path)


def test_a_request_that_was_waiting_during_a_flush_stores_nothing(start_engine, tmp_path):
    engine = start_engine()
    add_request(engine.core, seconds=None)
    flush_cache(engine.core)
    engine.core.offload_manager.drain_queues()
    assert not list_block_files(tmp_path) and generate_and_drain(engine).cached_tokens == 0


def test_leases_are_listed_and_released_through_either_server(start_engine):
    first, second = start_engine().core, start_engine().core
    shared_id = request_lease(first, group="shared").id
    memory_id = request_lease(first, make_random_prompt(100, seed=1), to_disk=False).id
    assert release_leases(second, group="shared").result(timeout=0) == 1
    # The first server may not know of the release yet, and its renewal must not undo it.
    add_request(first, seconds=None)
    run_requests(first)
    assert list_synced_ids(first) == {memory_id} and list_synced_ids(second) == set()
    assert request_lease(first).id == shared_id and list_synced_ids(second) == {shared_id}
    assert second.lease_manager.lease_table.leased_bytes.total() > 0
    flush_cache(second)
    assert list_synced_ids(first) == list_synced_ids(second) == set()


def test_a_renewal_on_one_server_outlives_the_expiry_on_another(start_engine):
    first, second = start_engine().core, start_engine().core
    lease_id, now = request_lease(first, seconds=100).id, first.clock()
    assert list_synced_ids(second) == {lease_id}
    second.clock = lambda: now + 90
    add_request(second, seconds=None)
    run_requests(second)
    first.clock = lambda: now + 110
    first.expire_cache_entries()
    first.offload_manager.drain_queues()
    assert list_synced_ids(first) == {lease_id} and first.offload_manager.disk_tier.leased_bytes > 0


def test_a_release_keeps_the_blocks_that_another_server_has_just_leased(start_engine):
    first, second = start_engine().core, start_engine().core
    request_lease(first, group="released")
    retained_id = request_lease(second, PROMPT[:200]).id
    assert release_leases(first, group="released").result(timeout=0) == 1
    assert [lease.lease_id for lease in list_leases(start_engine().core)] == [retained_id]


def test_releasing_and_flushing_need_no_space_for_a_journal(start_engine, tmp_path):
    core = start_engine().core
    request_lease(core)
    core.offload_manager.drain_queues()
    # SQLite cannot create the journal through this link, just as it cannot on a full disk.
    (tmp_path / "kv-v1" / "index.sqlite-journal").symlink_to(tmp_path / "missing" / "journal")
    assert request_lease(core, make_random_prompt(100, seed=1)).status == "no_capacity"
    assert release_leases(core).result(timeout=0) == 1
    assert flush_cache(core)["disk_blocks"] == 10 and not list_block_files(tmp_path)
    (tmp_path / "kv-v1" / "index.sqlite-journal").unlink(missing_ok=True)
    assert request_lease(core).status == "granted"
