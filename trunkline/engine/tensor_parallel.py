"""Runs an engine on several ranks. Rank 0 is the engine's own process, and the other ranks are its followers."""

import copy
import logging
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from tqdm import tqdm

from trunkline.config.engine_options import EngineOptions
from trunkline.engine.core import EngineCore
from trunkline.errors import EngineStoppedError, StartupError, TrunklineError
from trunkline.models.config_parser import parse_config
from trunkline.models.loader.checkpoint import Checkpoint
from trunkline.models.sharding import check_tensor_parallel_size
from trunkline.offload.block_copier import BlockCopier
from trunkline.protocol.outputs import EngineOutput
from trunkline.system.resource_limits import count_usable_cores
from trunkline.worker.backend_selection import select_device
from trunkline.worker.parallel.block_transfers import TRANSFER_TARGET, TransferServer
from trunkline.worker.parallel.mirroring import CallReceiver, list_targets
from trunkline.worker.parallel.processes import FollowerProcesses
from trunkline.worker.parallel.rank_group import RankGroup

# A collective fails as soon as a peer's socket closes, which is slightly before that peer's exit status is known.
_EXIT_STATUS_TIMEOUT_SECONDS = 1

BuildWorker = Callable[[EngineOptions, Checkpoint, RankGroup], Any]


def list_rank_options(options: EngineOptions, checkpoint: Checkpoint) -> list[EngineOptions]:
    """Validate the tensor-parallel size, and assign each rank its device or its share of the threads."""
    size, config = options.tensor_parallel_size, parse_config(checkpoint.config)
    if sys.platform != "linux":
        raise StartupError(f"--tensor-parallel-size {size} requires Linux.")
    device = select_device("cpu" if (options.device, options.kernels) == ("auto", "cpu") else options.device)
    if device.type == "cpu":
        check_tensor_parallel_size(config, size)
        return [
            replace(options, device="cpu", threads=max(1, (options.threads or count_usable_cores()) // size))
        ] * size
    check_tensor_parallel_size(config, size, torch.cuda.device_count() - device.index)
    indices = range(device.index, device.index + size)
    # Rank 0 builds every rank's attention metadata, whose tile sizes depend on the architecture.
    if len({torch.cuda.get_device_capability(index) for index in indices}) > 1:
        names = ", ".join(torch.cuda.get_device_name(index) for index in indices)
        raise StartupError(f"--tensor-parallel-size {size} needs GPUs of one architecture, but they are {names}.")
    return [replace(options, device=f"cuda:{index}") for index in indices]


def _drop_cached_properties[ValueT](value: ValueT) -> ValueT:
    """Return a shallow copy of `value` without its cached properties, which may not be picklable."""
    result = copy.copy(value)
    for name, member in vars(type(value)).items():
        if isinstance(member, cached_property):
            vars(result).pop(name, None)
    return result


def _run_follower(
    build_worker: BuildWorker, options: EngineOptions, checkpoint: Checkpoint, rank: int, connection: Connection
) -> None:
    # Rank 0 logs the same progress and warnings.
    logging.basicConfig(level=logging.ERROR)
    # The default lock of tqdm is a semaphore, which a killed process would leak.
    tqdm.set_lock(threading.RLock())
    group = RankGroup(rank, options.tensor_parallel_size, [connection])
    try:
        worker = build_worker(options, checkpoint, group)
    except StartupError as error:
        # Rank 0 reports the error and then stops every follower.
        connection.send(StartupError(str(error)))
        return
    # PyTorch's idle threads spin, which would take cores from the kernels' thread pools.
    torch.set_num_threads(1)
    cache = worker.runner.cache
    receiver = CallReceiver(connection, cache.device)
    transfer_server = TransferServer(rank, connection, receiver, partial(BlockCopier, cache))
    receiver.run_calls(list_targets(worker.runner) | {TRANSFER_TARGET: transfer_server}, worker.index_buffers)


class Followers:
    """Rank 0's handle on the other ranks."""

    def __init__(self, rank_options: list[EngineOptions], checkpoint: Checkpoint, build_worker: BuildWorker) -> None:
        self._processes = processes = FollowerProcesses(len(rank_options) - 1)
        self.group = group = RankGroup(0, len(rank_options), processes.connections)
        self._stop_reason: str | None = None
        # A GPU waits forever in a collective whose peer has exited.
        processes.failure.add_done_callback(lambda _: group.abort())
        self._finalizer = weakref.finalize(self, processes.stop)
        weakref.finalize(self, group.abort).atexit = False
        checkpoint = replace(checkpoint, gguf=checkpoint.gguf and _drop_cached_properties(checkpoint.gguf))
        with self.stop_on_error(StartupError):
            for rank, connection in enumerate(processes.connections, 1):
                connection.send(partial(_run_follower, build_worker, rank_options[rank], checkpoint, rank))

    def add_failure_callback(self, callback: Callable[[str], None]) -> None:
        """Call `callback` with the cause, on another thread, if a follower exits unexpectedly."""
        self._processes.failure.add_done_callback(lambda failure: callback(failure.result()))

    def stop(self, reason: str = "The engine has been closed.") -> None:
        self._stop_reason = self._stop_reason or reason
        self._finalizer()
        self.group.abort()

    @contextmanager
    def stop_on_error(self, error_type: type[TrunklineError]) -> Iterator[None]:
        """Enclose work in which the ranks must stay in lockstep. Raise `error_type` if a follower has exited."""
        self._check_running(error_type)
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError | EOFError | ConnectionError):
                wait([self._processes.failure], _EXIT_STATUS_TIMEOUT_SECONDS)
            self.stop(f"The tensor-parallel ranks were stopped by {type(error).__name__}. Create a new engine.")
            if self._processes.failure.done():
                raise error_type(self._processes.failure.result()) from error
            raise
        # An aborted collective leaves its output undefined instead of raising an error.
        self._check_running(error_type)

    def _check_running(self, error_type: type[TrunklineError]) -> None:
        failure = self._processes.failure
        if reason := failure.result() if failure.done() else self._stop_reason:
            raise error_type(reason)


class TensorParallelCore(EngineCore):
    def __init__(self, followers: Followers, *arguments: Any, **keywords: Any) -> None:
        self.followers = followers
        super().__init__(*arguments, **keywords)

    def step(self) -> list[EngineOutput]:
        with self.followers.stop_on_error(EngineStoppedError):
            return super().step()
