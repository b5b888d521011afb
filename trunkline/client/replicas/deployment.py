"""One replica: an engine process behind a Ray Serve deployment. It receives token ids, never API keys or text."""

import asyncio
import os
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import NoReturn

from ray import serve
from ray.serve._private import replica as serve_internals
from ray.util import get_node_ip_address

from trunkline.client.local_client import LocalEngineClient
from trunkline.client.replicas.aggregation import ReplicaResult
from trunkline.client.supervisor import EngineSupervisor
from trunkline.config.engine_options import EngineOptions
from trunkline.protocol.outputs import EngineOutput
from trunkline.protocol.request import EngineInfo, Request
from trunkline.protocol.rpc import RpcCall


def _exit_replica(max_model_len: int) -> NoReturn:
    """Exit instead of restarting the engine, so that Ray stops routing to this replica and replaces it."""
    os._exit(1)


def _bind_grpc_to_node_address() -> None:
    """Bind the replica's gRPC port to the node's address.

    The port accepts pickles. Ray Serve binds it to every interface and has no setting to change that.
    """
    add_port, address = serve_internals.add_port_to_grpc_server, get_node_ip_address()
    bind_address = f"[{address}]:0" if ":" in address else f"{address}:0"
    serve_internals.add_port_to_grpc_server = lambda server, _: add_port(server, bind_address)


class Replica:
    async def __init__(  # type: ignore[misc]
        self, options: EngineOptions, stall_timeout: float, tokenizer_json: str | None, end_tokens: frozenset[int]
    ) -> None:
        _bind_grpc_to_node_address()
        # Ray would forward each update of a progress bar as a separate log line.
        os.environ["TQDM_DISABLE"] = "1"
        self._rank = serve.get_replica_context().rank.rank
        self._supervisor = EngineSupervisor(replace(options, replica=self._rank), stall_timeout)
        self._engine = await asyncio.to_thread(
            LocalEngineClient, self._supervisor.start_engine(), _exit_replica, end_tokens
        )
        self._engine.attach_to_loop()
        if tokenizer_json:
            await self._engine.load_tokenizer(tokenizer_json)

    async def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.detach_from_loop()
        self._supervisor.stop_engine()

    async def get_engine_info(self) -> EngineInfo:
        return self._engine.engine_info

    async def run_call[ResultT](self, call: RpcCall[ResultT]) -> ReplicaResult[ResultT]:
        return ReplicaResult(self._rank, await self._engine.run_call(call))

    async def generate(
        self, requests: list[Request], leased_bytes_by_rank: dict[int, int], block_hashes: list[bytes]
    ) -> AsyncIterator[list[EngineOutput]]:
        """Run `requests` and yield their outputs.

        `leased_bytes_by_rank` is the tenant's lease usage on each replica. Only `PrefixRouter` reads `block_hashes`,
        which must be passed by keyword.
        """
        engine, first_request = self._engine, requests[0]
        if first_request.grammar:
            await engine.compile_grammar(first_request.grammar, first_request.namespace)
        remote_leased_bytes = sum(
            leased_bytes for rank, leased_bytes in leased_bytes_by_rank.items() if rank != self._rank
        )
        # The server validated against the smallest `max_model_len` at startup. A newer replica's may be smaller.
        validated_requests = [
            replace(
                request,
                params=engine.engine_info.resolve_params(request.prompt, request.params, "prompt"),
                cache=replace(request.cache, other_replicas_leased_bytes=remote_leased_bytes),
            )
            for request in requests
        ]
        output_queue = engine.submit_requests(validated_requests)
        try:
            while output_queue.active_sequence_ids or output_queue.ready_event.is_set():
                yield await output_queue.get_outputs()
        finally:
            for sequence_id in [*output_queue.active_sequence_ids]:
                engine.cancel_sequence(sequence_id)
