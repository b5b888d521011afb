"""Applies changes of the keys file to the running server."""

import asyncio
import logging
import signal
import threading
from contextlib import suppress

from trunkline.client.engine_client import EngineClient
from trunkline.errors import StartupError
from trunkline.protocol.rpc import SetTenantQuotas
from trunkline.server.tenants import Tenants

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.5


class KeysReloader:
    def __init__(self, tenants: Tenants, engine: EngineClient) -> None:
        self._tenants, self._engine = tenants, engine
        self._applied_content = self._previous_content = tenants.file_content
        self._poll_interval = POLL_INTERVAL_SECONDS

    async def watch_file(self) -> None:
        """Reload the keys file when its content changes or SIGHUP arrives, until the task is cancelled."""
        if self._tenants.path is None:
            return
        hangup_event = asyncio.Event()
        # Only the main thread can set a signal handler.
        if threading.current_thread() is threading.main_thread():
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup_event.set)
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(hangup_event.wait(), self._poll_interval)
            is_forced = hangup_event.is_set()
            hangup_event.clear()
            await self.poll_file(is_forced=is_forced)

    async def poll_file(self, *, is_forced: bool = False) -> None:
        """Apply new content once two consecutive polls have read it.

        A partly written file can be valid TOML that lacks a tenant's `subtenant_header`.
        """
        content: bytes | str
        try:
            content = await asyncio.to_thread(self._tenants.read_file)
        except StartupError as error:
            content = str(error)
        is_stable, self._previous_content = content == self._previous_content, content
        if is_forced or (is_stable and content != self._applied_content):
            self._applied_content = content
            try:
                if isinstance(content, str):
                    raise StartupError(content)
                self._tenants.reload(await asyncio.to_thread(self._tenants.parse_file, content))
            except StartupError as error:
                logger.error("The keys file was not reloaded, so the previous keys still apply. %s", error)
                return
            self._engine.send_call(SetTenantQuotas(dict(self._tenants.quotas)))
            logger.info("Reloaded %s. API keys: %d.", self._tenants.path, len(self._tenants.key_records))
