"""Compiles grammars in disposable processes, because a compilation on a thread cannot be interrupted.

A fork server loads the tokenizer once. It forks a child for each socket that it receives. The child compiles each
grammar that arrives on its socket and then sends one byte. It exits as soon as the socket closes, even mid-compilation.
"""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from multiprocessing.connection import Connection
from typing import NoReturn

from trunkline.client.message_pipe import encode_frame
from trunkline.protocol.cache_control import Namespace
from trunkline.worker.sampling.grammar import GrammarCompiler


class GrammarSandbox:
    def __init__(self, get_tokenizer_json: Callable[[], str | None]) -> None:
        self._get_tokenizer_json = get_tokenizer_json
        self._start_lock = asyncio.Lock()
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start_fork_server(self, tokenizer_json: str | None = None) -> None:
        """Start the fork server. It exits when this object or this process does."""
        control_socket, server_socket = socket.socketpair()
        with server_socket, tempfile.TemporaryFile() as tokenizer_file:
            tokenizer_file.write((tokenizer_json or self._get_tokenizer_json() or "").encode())
            tokenizer_file.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(server_socket.fileno())],
                stdin=tokenizer_file,
                stdout=subprocess.PIPE,
                pass_fds=[server_socket.fileno()],
                # NumPy's BLAS would start threads, which makes forking unsafe.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._fork_server = process, control_socket

    @asynccontextmanager
    async def open_session(self) -> AsyncIterator[Callable[[str], Awaitable[bool]]]:
        """Yield a function that compiles a grammar and returns whether the compiler survived.

        Entering the session waits until the fork server is ready. The first call forks a process, which ends with the
        session.
        """
        await self._wait_for_fork_server()
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

        async def try_grammar(grammar: str) -> bool:
            nonlocal streams
            reader, writer = streams = streams or await self._fork_child()
            writer.write(encode_frame(pickle.dumps(grammar)))
            try:
                has_survived = bool(await reader.read(1))
            except ConnectionError:
                has_survived = False
            if not has_survived:
                writer.transport.abort()
                streams = None
            return has_survived

        try:
            yield try_grammar
        finally:
            if streams:
                streams[1].transport.abort()

    async def _wait_for_fork_server(self) -> None:
        async with self._start_lock:
            if self._fork_server is None or self._fork_server[0].poll() is not None:
                await asyncio.to_thread(self.start_fork_server)
            assert self._fork_server is not None
            if (stdout := self._fork_server[0].stdout) and not stdout.closed:
                await asyncio.to_thread(stdout.read)
                stdout.close()

    async def _fork_child(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        await self._wait_for_fork_server()
        assert self._fork_server is not None
        session_socket, child_socket = socket.socketpair()
        with child_socket:
            socket.send_fds(self._fork_server[1], [b"\0"], [child_socket.fileno()])
        return await asyncio.open_unix_connection(sock=session_socket)


def _run_session(compiler: GrammarCompiler | None, descriptor: int) -> NoReturn:
    connection = Connection(descriptor)
    try:
        while True:
            grammar = connection.recv()
            if compiler is None:
                os.write(descriptor, b"\0")
            else:
                compiler.compile_async(grammar, Namespace()).add_done_callback(lambda _: os.write(descriptor, b"\0"))
    finally:
        os._exit(0)


def _run_fork_server(control_socket: socket.socket) -> None:
    # The server handles signals sent to the process group. Ignoring SIGCHLD reaps the children.
    for ignored_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(ignored_signal, signal.SIG_IGN)
    try:
        # The end token does not affect how long a compilation takes.
        compiler = GrammarCompiler(sys.stdin.buffer.read().decode(), frozenset({0}))
    except ValueError:
        # The engine cannot use this tokenizer either, and reports that to the client.
        compiler = None
    # The end of the standard output tells the server that this process is ready.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    while descriptors := socket.recv_fds(control_socket, 1, 1)[1]:
        if os.fork() == 0:
            control_socket.close()
            _run_session(compiler, descriptors[0])
        os.close(descriptors[0])


if __name__ == "__main__":
    _run_fork_server(socket.socket(fileno=int(sys.argv[1])))
