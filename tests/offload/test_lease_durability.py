"""A lease is reported only after it is written, and nothing else waits for that write."""

import errno
import itertools
import sqlite3
import threading
from contextlib import contextmanager

import pytest

from testing.random_models import make_greedy_params, make_random_prompt, save_family
from tests.engine_helpers import assert_engine_idle, make_tiny_engine
from tests.offload.test_tiers import PROMPT, disable_throughput_estimates, generate_and_drain, list_block_files  # noqa: F401 (a fixture)
from trunkline.engine.cache_views import build_lease_listing
from trunkline.errors import TrunklineError
from trunkline.offload.block_index import BlockIndex
from trunkline.offload.disk_backend import DiskBackend
from trunkline.offload.storage_backend import HostMemoryBackend
from trunkline.offload.write_queue import WriteQueue
from trunkline.protocol.cache_control import CacheControl, LeaseRequest, Scope
from trunkline.protocol.request import Request

_sequence_ids = itertools.count(-1, -1)


def add_request(core, prompt=PROMPT, seconds=3600, holder="", max_tokens=4, **control):
    leases = (LeaseRequest(len(prompt), seconds, holder),) if seconds else ()
    params, sequence_id = (
        core.info.resolve_params(prompt, make_greedy_params(max_tokens), "prompt"),
        next(_sequence_ids),
    )
    core.add_request(Request(sequence_id, prompt, params, cache=CacheControl(leases, **control)))
    return sequence_id


def run_requests(core):
    outputs = []
    while core.has_work:
        outputs += core.step()
    return outputs


def finish_generation(core):
    """Step until no sequence is left to compute, whether or not outputs are still withheld."""
    outputs = []
    while core.scheduler.running or core.scheduler.waiting:
        outputs += core.step()
    return outputs + core.step() + core.step()


def release_leases(core, **filters):
    future = core.release_leases(Scope(), **filters)
    run_requests(core)
    return future


def list_leases(core):
    return build_lease_listing(core.lease_manager.lease_table, Scope())


def request_lease(core, *arguments, **options):
    add_request(core, *arguments, **options)
    [outcome] = run_requests(core)[0].cache_report.leases
    return outcome


@contextmanager
def block_writer(tier):
    unblocked = threading.Event()
    tier.submit_job(unblocked.wait, priority="barrier")
    try:
        yield
    finally:
        unblocked.set()


def fail_block_write(*_):
    raise OSError(errno.ENOSPC, "injected")


def fail_row_write(self, leases):
    if leases:
        raise sqlite3.OperationalError("injected")


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_only_the_leasing_request_waits_for_the_write(tiny_model, tmp_path, tier, overlap):
    engine = make_tiny_engine(tiny_model[0], overlap=overlap, cache_dir=tmp_path if tier == "disk" else None)
    core = engine.core
    with block_writer(getattr(core.offload_manager, f"{tier}_tier")):
        add_request(core)
        other_id = add_request(core, make_random_prompt(50, seed=1), seconds=None)
        assert [output.sequence_id for output in finish_generation(core)] == [other_id] * 4
    outputs = run_requests(core)
    assert [outcome.status for outcome in outputs[0].cache_report.leases] == ["granted"]
    assert [output.token for output in outputs] == generate_and_drain(engine).token_ids[:4]
    assert_engine_idle(engine)


@pytest.mark.parametrize("family", [None, "gemma3", "qwen3_5"])
def test_a_lease_is_on_disk_when_it_is_reported(tiny_model, tmp_path, family):
    model_directory = tmp_path / "model" if family else tiny_model[0]
    if family:
        save_family(model_directory, family)
    core = make_tiny_engine(model_directory, cache_dir=tmp_path / "cache").core
    add_request(core, max_tokens=50)
    while not (outputs := core.step()):
        pass
    with block_writer(core.offload_manager.disk_tier):
        restarted = make_tiny_engine(model_directory, cache_dir=tmp_path / "cache")
        assert [lease.lease_id for lease in list_leases(restarted.core)] == [outputs[0].cache_report.leases[0].id]
        assert generate_and_drain(restarted).cached_tokens == 320


@pytest.mark.parametrize(
    ("owner", "method", "failure"),
    [
        (DiskBackend, "write_block", fail_block_write),
        (BlockIndex, "save_leases", fail_row_write),
        (HostMemoryBackend, "write_block", fail_block_write),
    ],
)
def test_a_lease_whose_write_fails_is_rejected(tiny_model, tmp_path, monkeypatch, owner, method, failure):
    engine = make_tiny_engine(
        tiny_model[0], host_cache_size="16MiB", cache_dir=None if owner is HostMemoryBackend else tmp_path
    )
    monkeypatch.setattr(owner, method, failure)
    outcome = request_lease(engine.core)
    assert (outcome.status, outcome.id, list_leases(engine.core)) == ("no_capacity", None, [])
    assert engine.cache_stats()["leases"]["outcomes"] == {"broken": 1}
    assert_engine_idle(engine)


def test_host_memory_backs_only_the_leases_that_must_stay_off_the_disk(tiny_model, tmp_path):
    core = make_tiny_engine(tiny_model[0], host_cache_size="16MiB", cache_dir=tmp_path, disk_cache_size="256KiB").core
    assert request_lease(core, to_disk=False).status == "granted" and not list_block_files(tmp_path)
    assert request_lease(core).status == "no_capacity"
    assert request_lease(core, make_random_prompt(330, seed=1)).status == "no_capacity"
    assert len(list_leases(core)) == 1


@pytest.mark.parametrize("holder", ["", "resource"])
def test_a_failed_extension_keeps_the_earlier_lease(tiny_model, tmp_path, monkeypatch, holder):
    core = make_tiny_engine(tiny_model[0], cache_dir=tmp_path).core
    now = core.clock()
    core.clock = lambda: now
    assert request_lease(core, seconds=600, holder=holder).status == "granted"
    expected = list_leases(core)
    with monkeypatch.context() as patch:
        patch.setattr(BlockIndex, "save_leases", fail_row_write)
        assert request_lease(core, seconds=7200, holder=holder).status == "no_capacity"
    core.offload_manager.drain_queues()
    assert list_leases(core) == expected == list_leases(make_tiny_engine(tiny_model[0], cache_dir=tmp_path).core)


@pytest.mark.parametrize("failing_write", [0, 1])
def test_of_two_requests_for_one_lease_the_successful_one_keeps_it(tiny_model, tmp_path, monkeypatch, failing_write):
    core, write_indices = make_tiny_engine(tiny_model[0], cache_dir=tmp_path).core, itertools.count()

    def save_or_fail(save_request, save_prefix=core.offload_manager.disk_tier.save_prefix):
        if save_request.granted_leases and next(write_indices) == failing_write:
            fail_block_write()
        return save_prefix(save_request)

    monkeypatch.setattr(core.offload_manager.disk_tier, "save_prefix", save_or_fail)
    with block_writer(core.offload_manager.disk_tier):
        for _ in range(2):
            add_request(core)
            assert not finish_generation(core)
    statuses = [output.cache_report.leases[0].status for output in run_requests(core) if output.cache_report]
    assert statuses[failing_write] == "no_capacity" and statuses[1 - failing_write] == "granted"
    core.offload_manager.drain_queues()
    assert len(list_leases(core)) == len(list_leases(make_tiny_engine(tiny_model[0], cache_dir=tmp_path).core)) == 1


def test_a_renewal_delays_only_the_last_output(tiny_model, tmp_path):
    core = make_tiny_engine(tiny_model[0], cache_dir=tmp_path).core
    request_lease(core)
    later = core.clock() + 1000
    core.clock = lambda: later
    with block_writer(core.offload_manager.disk_tier):
        add_request(core, seconds=None)
        assert [output.finish_reason for output in finish_generation(core)] == [None] * 3
    assert [output.finish_reason for output in run_requests(core)] == ["length"]
    [lease] = list_leases(make_tiny_engine(tiny_model[0], cache_dir=tmp_path).core)
    assert lease.expires_at == later + 3600


def test_request_cancelled_during_its_lease_write_gets_no_outputs_and_leaks_nothing(tiny_model, tmp_path):
    engine = make_tiny_engine(tiny_model[0], cache_dir=tmp_path)
    with block_writer(engine.core.offload_manager.disk_tier):
        sequence_id = add_request(engine.core)
        assert not finish_generation(engine.core)
        engine.core.cancel_sequence(sequence_id)
    assert not run_requests(engine.core) and len(list_leases(engine.core)) == 1
    assert_engine_idle(engine)


@pytest.mark.parametrize("operation", ["release_leases", "flush_cache"])
def test_a_lease_that_ends_before_its_write_is_not_reported_as_granted(tiny_model, tmp_path, operation):
    core = make_tiny_engine(tiny_model[0], cache_dir=tmp_path).core
    with block_writer(core.offload_manager.disk_tier):
        add_request(core)
        finish_generation(core)
        getattr(core, operation)(Scope())
    assert run_requests(core)[0].cache_report.leases[0].status in ("not_stored", "no_capacity")
    core.offload_manager.drain_queues()
    assert not list_leases(make_tiny_engine(tiny_model[0], cache_dir=tmp_path).core)


def test_a_release_on_one_replica_keeps_the_lease_of_another(tiny_model, tmp_path):
    first, second = (make_tiny_engine(tiny_model[0], cache_dir=tmp_path, replica=index).core for index in range(2))
    assert request_lease(first).status == request_lease(second, PROMPT[:200]).status == "granted"
    first.release_leases(Scope())
    first.offload_manager.drain_queues()
    restarted = make_tiny_engine(tiny_model[0], cache_dir=tmp_path, replica=1).core
    assert list_leases(restarted) == list_leases(second)
    assert (
        restarted.offload_manager.disk_tier.leased_bytes * 10
        == sum(restarted.offload_manager.disk_tier.bytes_by_owner.values()) * 6
    )


def test_release_completes_after_its_disk_write(tiny_model, tmp_path):
    core = make_tiny_engine(tiny_model[0], cache_dir=tmp_path).core
    assert request_lease(core).status == "granted"
    with block_writer(core.offload_manager.disk_tier):
        releases = [core.release_leases(Scope()) for _ in range(2)]
        finish_generation(core)
        assert not any(release.done() for release in releases)
    run_requests(core)
    assert [release.result(timeout=0) for release in releases] == [1, 1]
    assert not list_leases(make_tiny_engine(tiny_model[0], cache_dir=tmp_path).core)
    assert release_leases(core).result(timeout=0) == 0


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("holder", ["released", "other"])
def test_failed_release_is_reported_and_its_retry_preserves_newer_leases(tmp_path, monkeypatch, family, holder):
    save_family(tmp_path / "model", family)
    core = make_tiny_engine(tmp_path / "model", cache_dir=tmp_path / "cache").core
    assert request_lease(core, holder="released", group="old").status == "granted"
    probe = make_tiny_engine(tmp_path / "model", cache_dir=tmp_path / "cache").core
    expected_leased_bytes = probe.offload_manager.disk_tier.leased_bytes
    with monkeypatch.context() as patch:
        patch.setattr(BlockIndex, "remove_leases", fail_row_write)
        assert isinstance(release_leases(core, group="old").exception(timeout=0), TrunklineError)
    # A successful block write ends the tier's failing state, in which it accepts no lease.
    add_request(core, make_random_prompt(100, seed=1), seconds=None)
    run_requests(core)
    core.offload_manager.drain_queues()
    newer = request_lease(core, holder=holder, group="new")
    assert newer.status == "granted"

    # With the same holder, the newer lease has replaced the row of the released one.
    assert release_leases(core, group="old").result(timeout=0) == (holder == "other")
    restarted = make_tiny_engine(tmp_path / "model", cache_dir=tmp_path / "cache").core
    assert [lease.lease_id for lease in list_leases(restarted)] == [newer.id]
    assert restarted.offload_manager.disk_tier.leased_bytes == expected_leased_bytes > 0


def test_urgent_jobs_overtake_background_jobs_but_not_barriers():
    queue, unblocked, order = WriteQueue("test"), threading.Event(), []
    queue.submit_job(unblocked.wait, "barrier")
    for index, priority in enumerate(["background", "urgent", "barrier", "background", "urgent", "urgent"]):
        queue.submit_job(lambda index=index: order.append(index), priority)
    unblocked.set()
    queue.submit_job(int, "background").result()
    assert order == [1, 0, 2, 4, 5, 3]
