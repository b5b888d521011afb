"""The client of a single engine that runs in a child process."""

import asyncio
import logging
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from trunkline.client.engine_client import ENGINE_STOPPED_MESSAGE, EngineClient, RequestOutputQueue
from trunkline.client.message_pipe import MessagePipe
from trunkline.errors import EngineStoppedError, StartupError, TrunklineError
from trunkline.protocol import rpc
from trunkline.protocol.request import EngineInfo, Request

logger = logging.getLogger(__name__)

_MAX_BACKOFF_SECONDS = 30


def _receive_handshake(connection: Connection) -> EngineInfo:
    try:
        handshake = connection.recv()
    except (EOFError, OSError):
        raise StartupError("The engine process exited during startup.") from None
    if isinstance(handshake, StartupError):
        raise handshake
    return handshake


class LocalEngineClient(EngineClient):
    def __init__(
        self,
        connection: Connection,
        restart_process: Callable[[int], Connection],
        end_tokens: frozenset[int] = frozenset(),
    ) -> None:
        """Block until the engine is ready.

        `restart_process` receives the `max_model_len` advertised to clients, which the new engine must support.
        `end_tokens` are sent with the tokenizer, to this engine and to each restarted one.
        """
        super().__init__(_receive_handshake(connection))
        self._pipe = MessagePipe(connection, self._handle_message, self._handle_disconnect)
        self._restart_process = restart_process
        self._pending_calls: dict[int, asyncio.Future[rpc.RpcResponse[Any]]] = {}
        self._is_alive = True
        self._restart_task: asyncio.Task[None] | None = None
        self._tokenizer_json: str | None = None
        self._end_tokens = end_tokens

    def attach_to_loop(self) -> None:
        if self._is_alive:
            self._pipe.attach_to_loop()
        else:
            self._restart_task = asyncio.create_task(self._restart_engine())

    def detach_from_loop(self) -> None:
        self._pipe.detach_from_loop()
        if self._restart_task:
            self._restart_task.cancel()

    def check_alive(self) -> None:
        if not self._is_alive:
            raise EngineStoppedError(ENGINE_STOPPED_MESSAGE)

    def send_call(self, call: rpc.RpcCall[Any]) -> None:
        self._send_message(rpc.RpcRequest(call))

    async def run_call[ResultT](self, call: rpc.RpcCall[ResultT]) -> ResultT:
        self.check_alive()
        call_id = self.reserve_ids(1)
        future: asyncio.Future[rpc.RpcResponse[ResultT]] = asyncio.get_running_loop().create_future()
        self._pending_calls[call_id] = future
        self._send_message(rpc.RpcRequest(call, call_id))
        result = (await future).result
        if isinstance(result, TrunklineError):
            raise result
        return result

    async def load_tokenizer(self, tokenizer_json: str) -> None:
        self._tokenizer_json = tokenizer_json
        await self.run_call(rpc.LoadTokenizer(tokenizer_json, self._end_tokens))

    def _send_requests(self, requests: list[Request], output_queue: RequestOutputQueue) -> None:
        self._send_message(requests)

    def _send_message(self, message: rpc.ClientMessage) -> None:
        if self._is_alive:
            self._pipe.send_message(message)

    def _handle_message(self, message: rpc.EngineMessage) -> None:
        if isinstance(message, rpc.RpcResponse):
            self._complete_call(message)
        elif isinstance(message, rpc.RequestFailure):
            if output_queue := self._output_queues.get(message.request_id):
                self._fail_request(output_queue, message.error)
        else:
            self._dispatch_outputs(message, may_delay=True)

    def _complete_call(self, response: rpc.RpcResponse[Any]) -> None:
        if not (future := self._pending_calls.pop(response.call_id)).cancelled():
            future.set_result(response)

    def _handle_disconnect(self) -> None:
        logger.error("The engine has stopped, and its active requests have failed. Restarting it.")
        self.detach_from_loop()
        self._is_alive = False
        for output_queue in {*self._output_queues.values()}:
            self._fail_request(output_queue, EngineStoppedError(ENGINE_STOPPED_MESSAGE))
        for call_id in [*self._pending_calls]:
            self._complete_call(rpc.RpcResponse(call_id, EngineStoppedError(ENGINE_STOPPED_MESSAGE)))
        self.attach_to_loop()

    async def _restart_engine(self) -> None:
        backoff_seconds = 1
        while not self._is_alive:
            connection = await asyncio.to_thread(self._restart_process, self.engine_info.max_model_len)
            while not connection.poll():
                await asyncio.sleep(0.05)
            try:
                _receive_handshake(connection)
                self._pipe = MessagePipe(connection, self._handle_message, self._handle_disconnect)
                self._is_alive = True
            except StartupError as error:
                logger.error("The engine failed to start. Retrying in %d s. %s", backoff_seconds, error)
                await asyncio.sleep(backoff_seconds)
                backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
        self.attach_to_loop()
        logger.info("The engine has restarted.")
        try:
            if self._tokenizer_json:
                await self.load_tokenizer(self._tokenizer_json)
            if self.on_restart:
                await self.on_restart()
        except TrunklineError as error:
            logger.warning("Initialization after the engine restart failed: %s", error)
