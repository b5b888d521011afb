"""Repeats rank 0's calls on the other ranks.

Only rank 0 schedules, because scheduling depends on the clock and on the offload threads. It sends each call of a
`mirrored` method to the followers, with the values that it wrote to its index buffers since the previous call.
"""

import pickle
import threading
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from multiprocessing.connection import Connection
from typing import Any, Concatenate

import numpy as np
import torch

from trunkline.worker.device_transfer import IndexBuffer

_BINDING_ATTRIBUTE = "_mirror_binding"
_MIN_DELTA_LENGTH = 4096
_MAX_CACHED_CALLS = 1024

_EncodedWrite = tuple[int, bytes, bytes | None]
"""A buffer's index, int32 values, and their int64 positions if they replace only part of the previous write."""


def mirrored[SelfT, **P, ResultT](
    method: Callable[Concatenate[SelfT, P], ResultT],
) -> Callable[Concatenate[SelfT, P], ResultT]:
    """Run `method` on every rank. Its arguments must be hashable, and its device inputs must be index buffers.

    The method must belong to the model runner, or to an object that is an attribute of the model runner.
    """

    @wraps(method)
    def call_method(self: SelfT, /, *arguments: P.args, **keywords: P.kwargs) -> ResultT:
        sender, target = vars(self).get(_BINDING_ATTRIBUTE, (None, None))
        # The followers make a nested call themselves.
        if sender is None or sender.is_in_call:
            return method(self, *arguments, **keywords)
        sender.send_call(target, method.__name__, *arguments, **keywords)
        sender.is_in_call = True
        try:
            return method(self, *arguments, **keywords)
        finally:
            sender.is_in_call = False

    vars(call_method)["is_mirrored"] = True
    return call_method


def list_targets(runner: object) -> dict[str, Any]:
    """Return the objects whose methods can be mirrored: `runner` under the empty name, and its attributes."""
    return {"": runner, **vars(runner)}


def _has_mirrored_method(target: object) -> bool:
    return any(getattr(member, "is_mirrored", False) for base in type(target).__mro__ for member in vars(base).values())


@lru_cache(_MAX_CACHED_CALLS)
def _serialize_call(target: str, method: str, /, *arguments: Any, **keywords: Any) -> bytes:
    # Pickling a batch shape takes longer than pickling all the writes of a step.
    return pickle.dumps((target, method, arguments, keywords))


class CallSender:
    """Rank 0's side. Only the engine's thread may send calls."""

    def __init__(self, connections: list[Connection]) -> None:
        self.connections = connections
        self.is_in_call = False
        self.sent_count = 0
        self._pending_writes: list[_EncodedWrite] = []
        self._large_values: dict[int, np.ndarray] = {}
        """The last values of each buffer whose last write was large."""

    def attach(self, runner: object, buffers: list[IndexBuffer]) -> None:
        """Start mirroring. Every rank must have created `buffers` in the same order, with the same contents."""
        for index, buffer in enumerate(buffers):
            buffer.write_hook = partial(self._record_write, index)
        for name, target in list_targets(runner).items():
            if _has_mirrored_method(target):
                setattr(target, _BINDING_ATTRIBUTE, (self, name))

    def send_call(self, target: str, method: str, /, *arguments: Any, **keywords: Any) -> None:
        message = pickle.dumps((_serialize_call(target, method, *arguments, **keywords), self._pending_writes))
        for connection in self.connections:
            connection.send_bytes(message)
        self._pending_writes = []
        self.sent_count += 1

    def _record_write(self, index: int, values: np.ndarray) -> None:
        if self.is_in_call:
            return
        values, previous = values.astype(np.int32, copy=False).ravel(), self._large_values.pop(index, None)
        # The block table is most of a decode step's input, and only a few of its entries change.
        if previous is not None and len(previous) == len(values):
            positions = (values != previous).nonzero()[0]
            if 4 * len(positions) < len(values):
                previous[positions] = changed_values = values[positions]
                self._large_values[index] = previous
                self._pending_writes.append((index, changed_values.tobytes(), positions.tobytes()))
                return
        if len(values) >= _MIN_DELTA_LENGTH:
            self._large_values[index] = values.copy()
        self._pending_writes.append((index, values.tobytes(), None))


class CallReceiver:
    """A follower's side."""

    def __init__(self, connection: Connection, device: torch.device) -> None:
        self._connection, self._device = connection, device
        self._condition = threading.Condition()
        self._completed_count = 0
        self._last_event: torch.cuda.Event | None = None

    def run_calls(self, targets: dict[str, Any], buffers: list[IndexBuffer]) -> None:
        """Run rank 0's calls until it sends `None`."""
        latest_values: dict[int, np.ndarray] = {}
        while message := self._connection.recv():
            call, writes = message
            for index, data, positions in writes:
                if positions is None:
                    latest_values[index] = np.frombuffer(data, np.int32).copy()
                else:
                    latest_values[index][np.frombuffer(positions, np.int64)] = np.frombuffer(data, np.int32)
                buffers[index].write_values(latest_values[index].reshape(-1, *buffers[index].tensor.shape[1:]))
            target, method, arguments, keywords = pickle.loads(call)
            getattr(targets[target], method)(*arguments, **keywords)
            event = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
            with self._condition:
                self._completed_count, self._last_event = self._completed_count + 1, event
                self._condition.notify_all()

    def wait_for_calls(self, call_count: int) -> torch.cuda.Event | None:
        """Block until the first `call_count` calls have been launched. Return an event that completes after them."""
        with self._condition:
            self._condition.wait_for(lambda: self._completed_count >= call_count)
            return self._last_event
