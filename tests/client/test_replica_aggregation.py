"""Tests the merging of replica results, without Ray."""

from dataclasses import replace

import pytest

from tests.server.harness import make_random_text, run_server, wait_until
from trunkline.client.replicas.aggregation import ReplicaResult, collect_results
from trunkline.engine.rpc_handler import EngineRpcHandler
from trunkline.errors import EngineStoppedError, TrunklineError
from trunkline.protocol.cache_control import Scope
from trunkline.protocol.rpc import FlushCache, GetPrefixTree, GetStats, ListLeases, ReleaseLeases

DISK_SIZE_PATHS = {
    *(f"tiers.disk.{name}_bytes" for name in ("capacity", "used", "leased")),
    *(f"occupancy.disk.{state}" for state in ("free", "cached", "leased")),
    "own.stored_bytes.disk",
}


@pytest.fixture(scope="module")
def handler(model_directory, tmp_path_factory):
    """Return the handler of a stopped engine whose cache holds a leased prefix with two branches."""
    with run_server(model_directory, keys=(), cache_dir=tmp_path_factory.mktemp("kv")) as server:
        prefix = make_random_text(100)
        for _ in range(2):
            server.create_completion(f"{prefix} {make_random_text(100)}", prompt_cache={"ttl": "1h"})
        wait_until(lambda: server.get_stats()["tiers"]["disk"]["leased_bytes"])
    return EngineRpcHandler(server.core, None)


def flatten_json(value, path=""):
    if path.endswith("by_position"):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path.lstrip("."): value}
    return {name: leaf for key, child in value.items() for name, leaf in flatten_json(child, f"{path}.{key}").items()}


@pytest.mark.parametrize("is_disk_shared", [False, True])
def test_amounts_are_summed_and_properties_are_not(handler, is_disk_shared):
    call = GetStats(Scope(""))
    stats = call.dispatch(handler)
    single = flatten_json(stats.to_json())
    merged = flatten_json(call.merge_results([stats, stats], is_disk_shared=is_disk_shared).to_json())
    assert merged.pop("replicas") == len(merged.pop("by_replica")) == 2 and merged.keys() == single.keys()
    assert all(single[path] for path in ("tiers.disk.leased_bytes", "own.stored_bytes.disk", "computed_tokens"))
    for path, value in single.items():
        is_property = path.startswith("kv_format") or path.endswith(
            ("block_size", "parallel_size", "per_token", "bytes_each")
        )
        is_amount = type(value) is int and not is_property and not (is_disk_shared and path in DISK_SIZE_PATHS)
        assert merged[path] == (2 * value if is_amount else value), path


def test_merged_statistics_of_a_subtenant_reveal_no_totals(handler):
    call = GetStats(Scope("", "subtenant"), include_server_stats=False)
    merged = call.merge_results([call.dispatch(handler)] * 2, is_disk_shared=True).to_json()
    assert not {"blocks", "by_replica"} & merged.keys() and "leased_bytes" not in merged["own"]


def test_merged_trees_keep_their_parents(handler):
    call = GetPrefixTree(Scope())
    tree = call.dispatch(handler)
    merged = call.merge_results([tree, tree], is_disk_shared=True).to_json()
    parents = [segment.parent_index for segment in tree.segments]
    shifted_parents = [None if index is None else index + len(parents) for index in parents]
    assert 0 in parents and [run["parent"] for run in merged["runs"]] == parents + shifted_parents
    assert merged["blocks"] == merged["blocks_drawn"] == 2 * tree.total_blocks


def test_a_lease_on_two_replicas_is_listed_once_with_its_latest_expiry(handler):
    call = ListLeases(Scope())
    listing = call.dispatch(handler)
    wait_until(lambda: handler._core.expire_cache_entries() or listing.done())
    first, second = listing.result()
    renewed = replace(first, expires_at=second.expires_at + 1)
    merged = call.merge_results([[renewed], [first, second]], is_disk_shared=True)
    assert len(merged) == 2 and set(merged) == {second, renewed}


def test_a_query_omits_a_stopped_replica_but_fails_on_any_other_error():
    responses = [ReplicaResult(2, "c"), EngineStoppedError(), ReplicaResult(0, "a")]
    cluster = {"replica_count": 4, "has_disk_tier": True}
    assert list(collect_results(GetStats(), responses, **cluster).items()) == [(0, "a"), (2, "c")]
    with pytest.raises(TrunklineError, match="handler failed"):
        collect_results(GetStats(), [*responses, TrunklineError("The handler failed.")], **cluster)
    with pytest.raises(EngineStoppedError):
        collect_results(GetStats(), [EngineStoppedError()], **cluster)


@pytest.mark.parametrize("call", [FlushCache(Scope()), ReleaseLeases(Scope())])
def test_a_deletion_fails_if_a_replica_that_it_missed_may_keep_the_data(call):
    response = ReplicaResult(0, 1)
    assert collect_results(call, [response], replica_count=2, has_disk_tier=False) == {0: 1}
    with pytest.raises(EngineStoppedError, match="1 of 2 replicas"):
        collect_results(call, [response], replica_count=2, has_disk_tier=True)
    with pytest.raises(EngineStoppedError, match="1 of 2 replicas"):
        collect_results(call, [response, EngineStoppedError()], replica_count=2, has_disk_tier=False)
