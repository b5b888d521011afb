"""Transfers the followers' parts of blocks, which rank 0 stores in its tiers after its own part.

The data passes through shared memory, so all ranks copy to and from their devices in parallel. Each of rank 0's copiers
has its own channel, which each follower serves on its own thread.
"""

from __future__ import annotations

import ctypes
import logging
import mmap
import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trunkline.worker.parallel.mirroring import CallReceiver, CallSender

if TYPE_CHECKING:
    from trunkline.offload.block_copier import BlockCopier, BlockLocation

TRANSFER_TARGET = "<transfers>"
"""The name under which a follower's `TransferServer` receives calls."""
_MFD_CLOEXEC = 1


class _Copy(NamedTuple):
    location: BlockLocation
    is_to_device: bool
    start: int
    """The offset of rank 1's part in the shared buffer. The other followers' parts follow it."""
    part_bytes: int


def _create_shared_file(size_bytes: int) -> int:
    """Create an anonymous file in memory. Unlike /dev/shm, a container does not limit its size."""
    # Portable builds of Python have no `os.memfd_create`.
    if (fd := ctypes.CDLL(None, use_errno=True).memfd_create(b"trunkline-transfers", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    os.ftruncate(fd, size_bytes)
    return fd


def _map_buffer(fd: int) -> np.ndarray:
    """Map the whole of `fd`, and close it."""
    try:
        return np.frombuffer(mmap.mmap(fd, 0), np.uint8)
    finally:
        os.close(fd)


class TransferChannel:
    """Rank 0's side. Create it on the engine's thread. Afterwards, one other thread may use it."""

    def __init__(self, sender: CallSender, buffer_bytes: int) -> None:
        self._sender = sender
        self._connections: list[Connection] = []
        self._copies: list[_Copy] = []
        self._host_targets: list[tuple[np.ndarray, np.ndarray]] = []
        self._used_bytes = 0
        fd = _create_shared_file(buffer_bytes)
        sender.send_call(TRANSFER_TARGET, TransferServer.open_channel.__name__)
        for control_connection in sender.connections:
            connection, follower_connection = Pipe()
            with follower_connection:
                for handle in (follower_connection.fileno(), fd):
                    send_handle(control_connection, handle, 0)
            self._connections.append(connection)
        self._buffer = _map_buffer(fd)

    def add_copy(self, location: BlockLocation, parts: np.ndarray, *, is_to_device: bool) -> None:
        """Queue a copy between `location` and `parts`, the followers' bytes of a record, until `flush_copies`."""
        if self._used_bytes + len(parts) > len(self._buffer):
            self.flush_copies()
        shared = self._buffer[self._used_bytes : self._used_bytes + len(parts)]
        if is_to_device:
            shared[:] = parts
        else:
            self._host_targets.append((parts, shared))
        self._copies.append(_Copy(location, is_to_device, self._used_bytes, len(parts) // len(self._connections)))
        self._used_bytes += len(parts)

    def flush_copies(self) -> None:
        """Run the queued copies after all calls that have been mirrored so far, and wait for their completion."""
        copies, host_targets = self._copies, self._host_targets
        self._copies, self._host_targets, self._used_bytes = [], [], 0
        if not copies:
            return
        for connection in self._connections:
            connection.send((self._sender.sent_count, copies))
        try:
            for connection in self._connections:
                connection.recv()
        except EOFError as error:
            raise ConnectionError("a tensor-parallel rank exited during a block transfer") from error
        for parts, shared in host_targets:
            parts[:] = shared


class TransferServer:
    """A follower's side."""

    def __init__(
        self, rank: int, connection: Connection, receiver: CallReceiver, create_copier: Callable[[], BlockCopier]
    ) -> None:
        self._rank, self._control_connection, self._receiver = rank, connection, receiver
        self._create_copier = create_copier

    def open_channel(self) -> None:
        connection = Connection(recv_handle(self._control_connection))
        arguments = (connection, _map_buffer(recv_handle(self._control_connection)), self._create_copier())
        threading.Thread(target=self._serve_channel, args=arguments, name="trunkline-transfers", daemon=True).start()

    def _serve_channel(self, connection: Connection, buffer: np.ndarray, copier: BlockCopier) -> None:
        try:
            while True:
                call_count, copies = connection.recv()
                # An earlier step or block copy may still be reading or writing these blocks on this rank.
                with copier.use_copy_stream(self._receiver.wait_for_calls(call_count)):
                    for location, is_to_device, start, part_bytes in copies:
                        part = buffer[start + (self._rank - 1) * part_bytes :][:part_bytes]
                        (copier.copy_to_device if is_to_device else copier.copy_to_host)(location, part)
                connection.send(None)
        except (EOFError, ConnectionError):
            connection.close()
        except Exception:
            logging.getLogger(__name__).exception("A block transfer failed on rank %d.", self._rank)
            os._exit(1)
