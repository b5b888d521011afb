"""Helpers that run `trunkline serve` as a subprocess and inspect its child processes."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

SERVE_COMMAND = [
    sys.executable,
    "-m",
    "trunkline",
    "serve",
    "--port",
    "0",
    "--device",
    "cpu",
    "--kv-cache-size",
    "64MiB",
]


@contextmanager
def run_server_process(model, *arguments, **environment):
    command = [*SERVE_COMMAND, str(model), *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            log = ""
            while not (ready := re.search(r"Ready: .* at (\S+)", log)):
                log += (line := process.stderr.readline())
                assert line, log
            yield process, ready[1]
        finally:
            process.kill()


def get_child_processes(process):
    return psutil.Process(process.pid).children(recursive=True)


def get_engine_processes(process):
    engines = []
    for child in get_child_processes(process):
        with suppress(psutil.Error):
            engines += [child] * ("spawn_main" in " ".join(child.cmdline()))
    return engines


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
