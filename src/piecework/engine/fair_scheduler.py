"""Sharing one event loop, and one reading thread, between keys."""

import asyncio
import time
from typing import Final
from weakref import WeakValueDictionary

_TURN_S: Final = 0.005


class FairScheduler:
    """Keeps one party's many requests from delaying the others by more than 5 ms and one request at a time."""

    def __init__(self) -> None:
        # When each party first ran in this pass of the loop.
        self._running_since: dict[str, float] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def wait_for_turn(self, party: str) -> None:
        """Await this before work that does not yield. A party that has had its 5 ms waits for the loop's next pass."""
        while True:
            if not self._running_since:
                asyncio.get_running_loop().call_soon(self._running_since.clear)
            now = time.monotonic()
            if now - self._running_since.setdefault(party, now) < _TURN_S:
                return
            await asyncio.sleep(0)

    def lock(self, party: str) -> asyncio.Lock:
        """Hold this while using the reading thread, so that a party has only one read in its queue."""
        return self._locks.setdefault(party, asyncio.Lock())
