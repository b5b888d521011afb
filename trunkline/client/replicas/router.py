"""Adapts `PrefixAffinityPolicy` to Ray Serve's public request router interface."""

import time
from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from trunkline.client.replicas.prefix_affinity import PrefixAffinityPolicy

# Ray does not report a request that is cancelled after its assignment but before it is sent.
_ASSIGNMENT_TIMEOUT_SECONDS = 5


class PrefixRouter(RequestRouter):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._policy = PrefixAffinityPolicy()
        self._pending_assignments: dict[str, tuple[Any, float]] = {}
        self._routed_requests: dict[str, ReplicaID] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if not candidate_replicas or pending_request is None or "block_hashes" not in pending_request.kwargs:
            return [candidate_replicas]
        now, replicas = time.monotonic(), {replica.replica_id: replica for replica in candidate_replicas}
        self._pending_assignments = {
            request_id: assignment
            for request_id, assignment in self._pending_assignments.items()
            if now < assignment[1]
        }
        active_request_counts = Counter(
            [*self._routed_requests.values(), *(replica for replica, _ in self._pending_assignments.values())]
        )
        selected_id: Any = self._policy.select_replica(
            pending_request.kwargs["block_hashes"],
            {replica_id: active_request_counts[replica_id] for replica_id in replicas},
        )
        self._pending_assignments[pending_request.metadata.internal_request_id] = (
            selected_id,
            now + _ASSIGNMENT_TIMEOUT_SECONDS,
        )
        return [[replicas.pop(selected_id)], [*replicas.values()]]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if self._pending_assignments.pop(request_id := pending_request.metadata.internal_request_id, None):
            self._routed_requests[request_id] = replica_id

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._routed_requests.pop(internal_request_id, None)
        self._pending_assignments.pop(internal_request_id, None)
