"""Starts and watches the followers, which are the processes of all ranks except rank 0.

A follower runs this module. `multiprocessing` would import the main module of a program that uses the Python API.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe

from trunkline.system.child_process import bind_to_parent


def _describe_exit(return_code: int) -> str:
    if return_code < 0:
        return f"was terminated by signal {-return_code} ({signal.strsignal(-return_code)})"
    return f"exited with status {return_code}"


class FollowerProcesses:
    """If one follower exits, the others are killed, because they could wait for it forever."""

    def __init__(self, follower_count: int) -> None:
        self.connections: list[Connection] = []
        self.failure: Future[str] = Future()
        """Yields a description of the first unexpected exit, once every follower has been reaped."""
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stop_lock = threading.Lock()
        self._is_stopped = False
        try:
            for rank in range(1, follower_count + 1):
                self._start_follower(rank)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> bool:
        """Kill and reap every follower. Return whether they had not been stopped before."""
        with self._stop_lock:
            was_running, self._is_stopped = not self._is_stopped, True
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.wait()
        return was_running

    def _start_follower(self, rank: int) -> None:
        connection, follower_connection = Pipe()
        started: Future[None] = Future()

        # Linux sends the parent-death signal when the spawning thread exits, so that thread outlives its process.
        def spawn_and_wait() -> None:
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(follower_connection.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[follower_connection.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TQDM_DISABLE": "1"},
                )
            except OSError as error:
                started.set_exception(error)
                return
            self._processes.append(process)
            started.set_result(None)
            return_code = process.wait()
            if self.stop():
                self.failure.set_result(f"Tensor-parallel rank {rank} {_describe_exit(return_code)}.")

        with follower_connection:
            threading.Thread(target=spawn_and_wait, name=f"trunkline-rank-{rank}", daemon=True).start()
            started.result()
        self.connections.append(connection)


def _run_tasks(connection: Connection) -> None:
    """Call each function that rank 0 sends, until it disconnects."""
    bind_to_parent()
    try:
        while True:
            task: Callable[[Connection], None] = connection.recv()
            task(connection)
    except (EOFError, ConnectionError):
        os._exit(0)


if __name__ == "__main__":
    _run_tasks(Connection(int(sys.argv[1])))
