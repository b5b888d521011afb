"""The event loop's end of a `multiprocessing` connection. Neither a slow peer nor a large message blocks the loop."""

import asyncio
import io
import os
import pickle
import struct
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

MAX_INLINE_MESSAGE_BYTES = 1 << 18
_READ_BYTES = 1 << 16
_FRAME_HEADER = struct.Struct("!i")


def encode_frame(payload: bytes) -> bytes:
    """Return `payload` in the framing that `Connection.recv_bytes` reads."""
    return _FRAME_HEADER.pack(len(payload)) + payload


class _InterruptibleReader:
    """The unpickler calls these methods for every 64 KiB. They are Python code, so other threads can take the GIL."""

    def __init__(self, payload: bytes) -> None:
        self._file = io.BytesIO(payload)

    def read(self, size: int) -> bytes:
        return self._file.read(size)

    def readline(self) -> bytes:
        return self._file.readline()


class MessagePipe:
    def __init__(
        self, connection: Connection, on_message: Callable[[Any], None], on_disconnect: Callable[[], None]
    ) -> None:
        """Messages are delivered in order, while the pipe is attached to a loop."""
        self._connection, self._descriptor = connection, connection.fileno()
        self._on_message, self._on_disconnect = on_message, on_disconnect
        self._loop: asyncio.AbstractEventLoop | None = None
        self._received = bytearray()
        self._unsent: deque[memoryview] = deque()
        self._large_message: asyncio.Future[Any] | None = None
        os.set_blocking(self._descriptor, False)

    def attach_to_loop(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self._read_bytes)
        if self._unsent:
            self._loop.add_writer(self._descriptor, self._write_unsent)

    def detach_from_loop(self) -> None:
        if self._loop:
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
        self._loop = None

    def send_message(self, message: object) -> None:
        """Write as much of `message` as the socket takes, and the rest when it has capacity."""
        self._unsent.append(memoryview(encode_frame(pickle.dumps(message))))
        if len(self._unsent) == 1 and self._write_frames() and self._loop:
            self._loop.add_writer(self._descriptor, self._write_unsent)

    def _write_unsent(self) -> None:
        if not self._write_frames() and self._loop:
            self._loop.remove_writer(self._descriptor)

    def _write_frames(self) -> bool:
        """Return whether unsent data remains."""
        try:
            while self._unsent:
                written_bytes = os.write(self._descriptor, self._unsent[0])
                if written_bytes < len(self._unsent[0]):
                    self._unsent[0] = self._unsent[0][written_bytes:]
                    break
                self._unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:
            # The reader sees the end of the stream too, and reports the disconnect.
            self._unsent.clear()
        return bool(self._unsent)

    def _read_bytes(self) -> None:
        try:
            data = os.read(self._descriptor, _READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.detach_from_loop()
            self._on_disconnect()
            return
        self._received += data
        self._deliver_messages()

    def _deliver_messages(self) -> None:
        received = self._received
        while self._loop and self._large_message is None and len(received) >= _FRAME_HEADER.size:
            end = _FRAME_HEADER.size + _FRAME_HEADER.unpack_from(received)[0]
            if len(received) < end:
                return
            payload = bytes(memoryview(received)[_FRAME_HEADER.size : end])
            del received[:end]
            if len(payload) <= MAX_INLINE_MESSAGE_BYTES:
                self._on_message(pickle.loads(payload))
            else:
                self._loop.remove_reader(self._descriptor)
                self._large_message = self._loop.run_in_executor(None, pickle.load, _InterruptibleReader(payload))
                self._large_message.add_done_callback(self._deliver_large_message)

    def _deliver_large_message(self, future: asyncio.Future[Any]) -> None:
        self._large_message = None
        if self._loop:
            self._loop.add_reader(self._descriptor, self._read_bytes)
            self._on_message(future.result())
            self._deliver_messages()
