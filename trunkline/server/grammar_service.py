"""Compiles the grammars of requests, with fair shares among tenants, a timeout and cancellation."""

import asyncio
from collections import OrderedDict

from trunkline.client.engine_client import EngineClient
from trunkline.errors import InvalidRequestError
from trunkline.frontend.grammar_builder import GrammarSpec, compile_grammar_spec
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper
from trunkline.protocol.cache_control import Namespace
from trunkline.server.fair_semaphore import FairSemaphore
from trunkline.server.grammar_sandbox import GrammarSandbox
from trunkline.worker.sampling.grammar import MAX_CONCURRENT_COMPILATIONS, compute_grammar_key

COMPILE_TIMEOUT_SECONDS = 10
_SHARED_SLOTS = 2
_MAX_VETTED_GRAMMARS = 4096


class GrammarService:
    """The engine cannot interrupt a compilation, so it gets only grammars that first compiled in the sandbox."""

    def __init__(self, engine: EngineClient, tokenizer: TokenizerWrapper) -> None:
        self.sandbox = GrammarSandbox(tokenizer.serialize_for_grammars)
        self._engine = engine
        self._semaphore = FairSemaphore(_SHARED_SLOTS, MAX_CONCURRENT_COMPILATIONS - _SHARED_SLOTS)
        self._vetted_keys: OrderedDict[bytes, None] = OrderedDict()

    async def compile_spec(self, spec: GrammarSpec, namespace: Namespace) -> str:
        """Return the grammar of `spec`, which the engine has then cached. The wait for a slot has no timeout."""
        engine_call: asyncio.Task[str] | None = None

        async def compile_text(grammar: str) -> str:
            nonlocal engine_call
            # The key includes the namespace, so that latency cannot reveal another tenant's grammars.
            key = compute_grammar_key(grammar, namespace)
            if key not in self._vetted_keys and not await try_grammar(grammar):
                return "the grammar compiler ran out of memory or stack space."
            self._vetted_keys[key] = None
            self._vetted_keys.move_to_end(key)
            if len(self._vetted_keys) > _MAX_VETTED_GRAMMARS:
                self._vetted_keys.popitem(last=False)
            engine_call = asyncio.create_task(self._engine.compile_grammar(grammar, namespace))
            return await asyncio.shield(engine_call)

        await self._semaphore.acquire_slot(namespace)
        try:
            async with self.sandbox.open_session() as try_grammar, asyncio.timeout(COMPILE_TIMEOUT_SECONDS):
                return await compile_grammar_spec(spec, compile_text)
        except TimeoutError:
            message = f"cannot be enforced: compilation timed out after {COMPILE_TIMEOUT_SECONDS} s"
            raise InvalidRequestError(spec.field_path, message) from None
        finally:
            if engine_call is None or engine_call.done():
                self._semaphore.release_slot(namespace)
            else:
                engine_call.add_done_callback(lambda _: self._semaphore.release_slot(namespace))
