"""Starts tensor-parallel engines on follower processes that all tests share, since each takes seconds to import."""

from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from torch import Tensor

from tests.engine_helpers import make_tiny_engine
from tests.parallel.follower_tasks import run_next_task_with_patch
from trunkline.worker.parallel.processes import FollowerProcesses

MAX_SIZE = 4


def count_tensor_bytes(root):
    """Return the size of the distinct tensors that are reachable from `root`."""
    visited, pending, byte_count = {}, [root], 0
    while pending:
        if id(value := pending.pop()) not in visited:
            visited[id(value)] = value
            if isinstance(value, Tensor):
                byte_count += value.nbytes
            elif isinstance(value, list | tuple):
                pending += value
            elif type(value).__module__.startswith("trunkline."):
                pending += getattr(value, "__dict__", {}).values()
    return byte_count


class FollowerPool:
    def __init__(self):
        self._processes = None

    def stop(self):
        if self._processes:
            self._processes.stop()
            self._processes = None

    @contextmanager
    def start_engine(self, model_directory, size, create_patch=None, **options):
        """Yield an engine with `size` ranks. The followers run it under `create_patch()`."""
        self._processes = self._processes or FollowerProcesses(MAX_SIZE - 1)
        connections = self._processes.connections[: size - 1]
        borrowed = SimpleNamespace(connections=connections, failure=Future(), stop=lambda: None)
        for connection in connections if create_patch else ():
            connection.send(partial(run_next_task_with_patch, create_patch))
        # The warm-up runs a step of the maximum size.
        defaults = {"tensor_parallel_size": size, "max_num_batched_tokens": 64}
        try:
            with patch("trunkline.engine.tensor_parallel.FollowerProcesses", lambda _: borrowed):
                engine = make_tiny_engine(model_directory, **defaults | options)
            yield engine
            engine.core.offload_manager.drain_queues()
            for connection in connections:
                connection.send(None)
        except BaseException:
            # The followers may be waiting in a collective.
            self.stop()
            raise
