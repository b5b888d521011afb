"""Kills the processes in its arguments when its standard input closes.

Without it, Ray's agents keep running for a minute after the server is killed.
"""

import signal
import subprocess
import sys
from contextlib import suppress

import psutil


def start_reaper() -> "subprocess.Popen[bytes]":
    pids = [str(child.pid) for child in psutil.Process().children(recursive=True)]
    return subprocess.Popen([sys.executable, "-m", __name__, *pids], stdin=subprocess.PIPE)


def _main() -> None:
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)
    # psutil records each process's start time, so it does not kill a later process that reuses the PID.
    processes = [process for process in psutil.process_iter() if str(process.pid) in sys.argv[1:]]
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    _main()
