"""Runs the engine in its own process, so that HTTP work never delays a step. `protocol.rpc` defines its messages."""

import gc
import logging
import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from trunkline.config.engine_options import EngineOptions
from trunkline.errors import StartupError
from trunkline.protocol.rpc import ClientMessage
from trunkline.system.allocator import trim_freed_memory
from trunkline.system.child_process import bind_to_parent
from trunkline.system.logging_config import configure_logging

if TYPE_CHECKING:
    from trunkline.engine.core import EngineCore


_IDLE_POLL_SECONDS = 0.5
DRAIN_TIMEOUT_SECONDS = 10


def start_receiver_thread(
    connection: Connection, on_disconnect: Callable[[], None]
) -> "SimpleQueue[ClientMessage | None]":
    """Receive messages on a thread, so that the sender never waits for a step. `None` is queued on disconnect."""
    message_queue: SimpleQueue[ClientMessage | None] = SimpleQueue()

    def receive_messages() -> None:
        try:
            while True:
                message_queue.put(connection.recv())
        except (EOFError, OSError):
            message_queue.put(None)
            on_disconnect()

    threading.Thread(target=receive_messages, name="trunkline-inbox", daemon=True).start()
    return message_queue


def run_loop(
    core: "EngineCore",
    connection: Connection,
    message_queue: "SimpleQueue[ClientMessage | None]",
    heartbeat_counter: Any,
) -> None:
    """Handle messages and run steps until `message_queue` yields `None`, incrementing `heartbeat_counter`.

    An exception in a step propagates, because it leaves the scheduler and the KV cache in an unknown state.
    """
    # The HTTP process imports this module, and must not import PyTorch.
    from trunkline.engine.rpc_handler import EngineRpcHandler

    handler = EngineRpcHandler(core, connection.send)
    connection.send(core.info)
    while True:
        heartbeat_counter.value += 1
        while not core.has_work or not message_queue.empty():
            heartbeat_counter.value += 1
            try:
                message = message_queue.get(timeout=_IDLE_POLL_SECONDS)
            except Empty:
                message = []
            core.expire_cache_entries()
            if message is None:
                return
            handler.handle_message(message)
        if outputs := core.step():
            connection.send(outputs)


def _exit_with_error(message: str) -> None:
    logging.getLogger(__name__).error(message)
    os._exit(1)


def main(options: EngineOptions, connection: Connection, heartbeat_counter: Any) -> None:
    # The server handles signals sent to the process group, and this process exits when its connection closes.
    # If it hangs and the server is killed, the parent-death signal terminates it on Linux.
    bind_to_parent()
    core: EngineCore | None = None

    def drain_and_exit() -> None:
        if core is not None:
            core.offload_manager.drain_queues(DRAIN_TIMEOUT_SECONDS)
        os._exit(0)

    message_queue = start_receiver_thread(connection, on_disconnect=drain_and_exit)
    configure_logging()

    import torch
    from tqdm import tqdm

    from trunkline.engine.factory import start_engine
    from trunkline.engine.tensor_parallel import TensorParallelCore

    # The default lock of tqdm is a semaphore, which an abrupt exit would leak.
    tqdm.set_lock(threading.RLock())
    try:
        # The server has the tokenizer and the chat template, and sends their end tokens.
        core = start_engine(options, load_tokenizer=False)
    except StartupError as error:
        connection.send(StartupError(str(error)))
        return
    if isinstance(core, TensorParallelCore):
        core.followers.add_failure_callback(_exit_with_error)
    # PyTorch's idle threads spin, which would take cores from the kernels' thread pool.
    torch.set_num_threads(1)
    # A full garbage collection would otherwise traverse every library's objects during a step.
    gc.freeze()
    # The temporary tensors of weight loading would otherwise stay resident.
    trim_freed_memory()
    try:
        run_loop(core, connection, message_queue, heartbeat_counter)
    except BrokenPipeError:
        pass
    except Exception:
        logging.getLogger(__name__).exception("The engine failed.")
        # The KV cache is in an unknown state, so the pending saves are not drained.
        os._exit(1)
    drain_and_exit()
