"""Decides whether a call that was broadcast to the replicas has succeeded."""

from collections.abc import Sequence
from dataclasses import dataclass

from trunkline.client.engine_client import ENGINE_STOPPED_MESSAGE
from trunkline.errors import EngineStoppedError, TrunklineError
from trunkline.protocol.rpc import RpcCall


@dataclass(frozen=True)
class ReplicaResult[ResultT]:
    """The result of a call on the replica with `rank`."""

    rank: int
    value: ResultT


def collect_results[ResultT](
    call: RpcCall[ResultT],
    responses: Sequence[ReplicaResult[ResultT] | TrunklineError],
    *,
    replica_count: int,
    has_disk_tier: bool,
) -> dict[int, ResultT]:
    """Return the results in `responses` in the order of their ranks, or raise the error that fails `call`.

    A stopped replica has nothing to report, so it is omitted. A deletion is stricter: a replica that failed to respond
    may still be running, and one that is restarting will read its blocks and leases from the disk tier again.
    """
    errors = [response for response in responses if isinstance(response, TrunklineError)]
    results = {response.rank: response.value for response in responses if isinstance(response, ReplicaResult)}
    for error in errors:
        if not isinstance(error, EngineStoppedError):
            raise error
    if not results:
        raise EngineStoppedError(ENGINE_STOPPED_MESSAGE)
    if call.deletes_data and (errors or (has_disk_tier and len(results) < replica_count)):
        raise EngineStoppedError(f"The deletion reached {len(results)} of {replica_count} replicas. Retry the request.")
    return {rank: results[rank] for rank in sorted(results)}
