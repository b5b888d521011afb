"""One rank's view of the ranks that run a model together.

Tensors travel through torch.distributed. Python objects travel through the pipes between rank 0 and each follower,
which have no timeout, so that a rank may wait for another's download or kernel tuning.
"""

import os
import pickle
import socket
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import distributed

from trunkline.errors import StartupError

_LOOPBACK_ADDRESS = "127.0.0.1"
# The server's --stall-timeout detects a hung rank first. This bounds the wait of a program that uses the Python API.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# NCCL reads these when it creates a communicator. Its bootstrap sockets would listen on the first external interface,
# and its diagnostics service on a fixed port. Without graph registration, a capture never waits for another rank.
_NCCL_ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_GRAPH_REGISTER": "0",
}


class RankGroup:
    """The default is a single rank. Every rank must call the same methods in the same order."""

    def __init__(self, rank: int = 0, size: int = 1, connections: Sequence[Connection] = ()) -> None:
        """`connections` lead from rank 0 to each follower, or from a follower to rank 0."""
        self.rank, self.size, self.connections = rank, size, [*connections]
        self.backend: Any = None
        """The torch.distributed backend, once `connect` has been called."""
        self._abort_event = threading.Event()

    def gather_objects[ValueT](self, value: ValueT) -> list[ValueT]:
        """Return every rank's `value`. On rank 0, raise the `StartupError` that a follower sent instead."""
        # `Connection.send` would pass a tensor as a handle to shared memory.
        if self.rank:
            self.connections[0].send_bytes(pickle.dumps(value))
            return self.connections[0].recv()
        values = [value]
        for rank, connection in enumerate(self.connections, 1):
            values.append(received := connection.recv())
            if isinstance(received, StartupError):
                raise StartupError(f"Tensor-parallel rank {rank}: {received}")
        for connection in self.connections:
            connection.send_bytes(pickle.dumps(values))
        return values

    def wait_for_all_ranks(self) -> None:
        self.gather_objects(None)

    def run_on_first_rank[ResultT](self, function: Callable[[], ResultT]) -> ResultT:
        """Call `function` on rank 0 only, and return its result on every rank."""
        results: list[Any] = self.gather_objects(None if self.rank else function())
        return results[0]

    def run_in_rank_order(self, function: Callable[[], object]) -> None:
        """Call `function` on one rank at a time."""
        for rank in range(self.size):
            if rank == self.rank:
                function()
            self.wait_for_all_ranks()

    def connect(self, device: torch.device) -> None:
        """Create the backend, which is NCCL on GPUs and gloo on CPUs. All of its sockets are on loopback."""
        store = self._open_store()
        if device.type == "cuda":
            os.environ.update(_NCCL_ENVIRONMENT)
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = _COLLECTIVE_TIMEOUT
            self.backend = distributed.ProcessGroupNCCL(store, self.rank, self.size, options)
            threading.Thread(target=self._abort_on_request, name="trunkline-nccl-abort", daemon=True).start()
        else:
            gloo: Any = distributed.ProcessGroupGloo
            options = gloo._Options()
            options._timeout, options._devices = _COLLECTIVE_TIMEOUT, [gloo.create_device(_LOOPBACK_ADDRESS)]
            self.backend = gloo(store, self.rank, self.size, options)
        # NCCL allocates its buffers in the first collective, which must precede the memory plan and any capture.
        self.backend.allreduce([torch.zeros(1, device=device)]).wait()

    def abort(self) -> None:
        """Make NCCL's pending collectives return, and release it. Those of gloo fail when a peer exits."""
        self._abort_event.set()

    def _abort_on_request(self) -> None:
        # Both an abort and the backend's destructor block until every graph with a collective has been destroyed. This
        # thread keeps the backend alive, and is the only one that waits for that.
        self._abort_event.wait()
        self.backend.abort()

    def _open_store(self) -> distributed.TCPStore:
        port = listener_fd = None
        if not self.rank:
            # Without a socket of ours, the store would listen on every interface.
            listener = socket.create_server((_LOOPBACK_ADDRESS, 0))
            port, listener_fd = listener.getsockname()[1], listener.detach()
        return distributed.TCPStore(
            _LOOPBACK_ADDRESS,
            self.gather_objects(port)[0] or 0,
            self.size,
            is_master=not self.rank,
            timeout=_COLLECTIVE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener_fd,
        )
