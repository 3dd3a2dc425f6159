"""The transport to an engine in this process."""

import asyncio
import threading

from piecework.client.transport import Busy, Request
from piecework.engine.embedded import Embedded
from piecework.protocol.errors import Refused
from piecework.protocol.limits import MAX_WAIT_MS


class LocalTransport:
    longest_wait_ms = MAX_WAIT_MS
    is_remote = False

    def __init__(self, location: str) -> None:
        """This blocks while the market loads."""
        self._market = Embedded.acquire(location)

    async def exchange(self, request: Request, token: str | None, seen: int) -> bytes:
        try:
            return await self._market.exchange(request, token)
        except Refused as refusal:
            if refusal.code == "busy":
                raise Busy(refusal.message, retry_after_s=0.1) from None
            raise

    def reconnect(self, silent_s: float) -> None:
        """There is no connection that could have died."""

    async def close(self) -> None:
        # Once the main thread has ended, the engine's thread pools take no work. It then ends as after a kill.
        if threading.main_thread().is_alive():
            await asyncio.to_thread(self._market.release)
