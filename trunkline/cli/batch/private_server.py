"""Runs `trunkline serve` on a free loopback port, for one command."""

import ctypes
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tqdm import tqdm

from trunkline.cli.bench.client import TargetServer
from trunkline.errors import TrunklineError
from trunkline.server.tenants import hash_api_key

# The name is fixed, so that a later command with the same --cache-dir finds this one's batch and blocks.
_TENANT = "batch-command"
_SERVER_VARIABLE_PATTERN = re.compile(r"TRUNKLINE_(API_KEY|ADMIN_KEY|SSL_\w+|PREWARM)")
_PR_SET_PDEATHSIG = 1


def _exit_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _forward_log(log: IO[str]) -> None:
    for line in log:
        if "The dashboard is at" not in line:
            tqdm.write(line, sys.stderr, end="")


@contextmanager
def run_private_server(serve_arguments: list[str]) -> Iterator[TargetServer]:
    """The server has a random key, so other users of this machine cannot read the batch."""
    key = secrets.token_urlsafe(32)
    environment = {name: value for name, value in os.environ.items() if not _SERVER_VARIABLE_PATTERN.fullmatch(name)}
    with tempfile.TemporaryDirectory() as directory:
        keys_path = Path(directory, "keys.toml")
        keys_path.write_text(f'[tenants.{_TENANT}]\nkeys = ["{hash_api_key(key.encode())}"]\n')
        own_arguments = ["--host", "127.0.0.1", "--port", "0", "--keys-file", str(keys_path)]
        # In its own session, the server outlives a Ctrl-C for long enough to return the finished results.
        with subprocess.Popen(
            [sys.executable, "-m", "trunkline", "serve", *serve_arguments, *own_arguments],
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            env=environment,
            start_new_session=True,
            preexec_fn=_exit_with_parent,
        ) as process:
            assert process.stderr is not None
            log_thread = threading.Thread(target=_forward_log, args=(process.stderr,), daemon=True)
            try:
                for line in process.stderr:
                    if ready := re.search(r"Ready: .* at (\S+)$", line):
                        break
                    sys.stderr.write(line)
                else:
                    raise TrunklineError("The server for this batch did not start.")
                log_thread.start()
                yield TargetServer(ready[1], key)
            finally:
                process.terminate()
                process.wait()
                if log_thread.is_alive():
                    log_thread.join(timeout=5)
