"""The collectives that combine the partial results of tensor-parallel ranks."""

from typing import Any

import torch
from torch import Tensor, distributed

from trunkline.kernels.ops import Ops

# Gloo's all-reduce passes several rounds of messages around a ring. For a small tensor, sending it to every rank in one
# round takes a third of the time.
_MAX_ONE_ROUND_BYTES = 128 << 10


def _wait_for(work: Any) -> None:
    # NCCL enqueues a synchronous collective on the current stream, where a graph can capture it, and returns no work.
    if work is not None:
        work.wait()


class Collectives:
    """Each method works in place on a contiguous tensor, and does nothing without a torch.distributed `backend`."""

    def __init__(self, ops: Ops, backend: Any = None) -> None:
        self._ops, self._backend = ops, backend
        self.is_enabled = backend is not None
        if self.is_enabled:
            self._reduce_options, self._broadcast_options = (
                distributed.AllreduceOptions(),
                distributed.BroadcastOptions(),
            )
            self._reduce_options.asyncOp = self._broadcast_options.asyncOp = False

    def all_reduce(self, x: Tensor) -> None:
        if self.is_enabled:
            self._ops.run_collective(lambda: self._sum_over_ranks(x))

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with its value on rank 0."""
        if self.is_enabled:
            self._ops.run_collective(lambda: _wait_for(self._backend.broadcast([x], self._broadcast_options)))

    def gather_columns(self, x: Tensor, local_columns: range) -> None:
        """Fill the other columns of `x` from the ranks that hold them.

        Adding zeros is exact. Unlike an all-gather, it needs no workspace, transposition or equal shard sizes.
        """

        def sum_columns() -> None:
            x[:, : local_columns.start].zero_()
            x[:, local_columns.stop :].zero_()
            self._sum_over_ranks(x)

        if self.is_enabled:
            self._ops.run_collective(sum_columns)

    def _sum_over_ranks(self, x: Tensor) -> None:
        if x.is_cpu and x.nbytes <= _MAX_ONE_ROUND_BYTES:
            outgoing = x.expand(self._backend.size(), *x.shape).contiguous()
            incoming = torch.empty_like(outgoing)
            self._backend.alltoall_base(incoming, outgoing, [], []).wait()
            torch.sum(incoming, 0, out=x)
        else:
            _wait_for(self._backend.allreduce([x], self._reduce_options))
