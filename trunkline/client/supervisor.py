"""Starts the engine process, and kills it if its loop stalls."""

import logging
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from trunkline.config.engine_options import EngineOptions
from trunkline.engine import process

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.25
_FOLLOWER_EXIT_TIMEOUT_SECONDS = 30


def _is_zombie(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        # A process whose main thread has exited keeps its memory until its last thread has.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    return True


class EngineSupervisor:
    def __init__(self, options: EngineOptions, stall_timeout: float) -> None:
        self._options, self._stall_timeout = options, stall_timeout
        self._running_engine: tuple[BaseProcess, Connection, threading.Event] | None = None
        self._followers: list[psutil.Process] = []
        # Linux sends the parent-death signal when the spawning thread exits, so that thread must be long-lived.
        self._spawn_executor = ThreadPoolExecutor(1, "trunkline-supervisor")

    def start_engine(self, max_model_len: int | None = None) -> Connection:
        self.stop_engine(timeout=0)
        options = replace(self._options, max_model_len=max_model_len or self._options.max_model_len)
        spawn_context = multiprocessing.get_context("spawn")
        (connection, engine_connection), heartbeat_counter = spawn_context.Pipe(), spawn_context.RawValue("Q", 0)
        engine_process = spawn_context.Process(
            target=process.main, args=(options, engine_connection, heartbeat_counter), name="trunkline-engine"
        )
        self._spawn_executor.submit(engine_process.start).result()
        engine_connection.close()
        self._running_engine = engine_process, connection, (stop_event := threading.Event())
        threading.Thread(
            target=self._run_watchdog,
            args=(engine_process, heartbeat_counter, stop_event),
            name="trunkline-watchdog",
            daemon=True,
        ).start()
        return connection

    def stop_engine(self, timeout: float = process.DRAIN_TIMEOUT_SECONDS + 2) -> None:
        """Close the connection so that the engine drains its pending saves, and kill it after `timeout` seconds."""
        if self._running_engine:
            (engine_process, connection, stop_event), self._running_engine = self._running_engine, None
            stop_event.set()
            connection.close()
            engine_process.join(timeout)
            engine_process.kill()
            engine_process.join()
            self._wait_for_followers()

    def _wait_for_followers(self) -> None:
        """Wait for the other tensor-parallel ranks, which die with the engine, to release their devices' memory."""
        followers, self._followers = self._followers, []
        deadline = time.monotonic() + _FOLLOWER_EXIT_TIMEOUT_SECONDS
        # Waiting also reaps them if this process has inherited them, as the first process of a container does.
        while (followers := psutil.wait_procs(followers, _POLL_INTERVAL_SECONDS)[1]) and time.monotonic() < deadline:
            followers = [follower for follower in followers if not _is_zombie(follower)]

    def _run_watchdog(self, engine_process: BaseProcess, heartbeat_counter: Any, stop_event: threading.Event) -> None:
        """Kill `engine_process` if `heartbeat_counter` does not change for the stall timeout.

        This runs on a thread, because the server's event loop may be blocked on a write to the engine. It counts polls
        instead of elapsed time, so that a system suspend is not mistaken for a hang. Startup has no timeout.
        """
        last_heartbeat = stalled_poll_count = 0
        while not stop_event.wait(_POLL_INTERVAL_SECONDS):
            heartbeat = heartbeat_counter.value
            if not last_heartbeat and self._options.tensor_parallel_size > 1:
                with suppress(psutil.NoSuchProcess):
                    self._followers = psutil.Process(engine_process.pid).children() or self._followers
            stalled_poll_count = stalled_poll_count + 1 if last_heartbeat and heartbeat == last_heartbeat else 0
            last_heartbeat = heartbeat
            if stalled_poll_count * _POLL_INTERVAL_SECONDS >= self._stall_timeout:
                logger.error("The engine has not finished a step in %g s (--stall-timeout).", self._stall_timeout)
                engine_process.kill()
                return
