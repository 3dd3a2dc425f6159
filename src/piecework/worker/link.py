"""How far away the market is, and how much the worker's link to it carries."""

import asyncio
import math
import statistics
import time
from collections import deque
from collections.abc import Awaitable
from typing import Final, Literal, TypeVar

from piecework.client.connection import Connection
from piecework.worker.logs import log

T = TypeVar("T")

# The time for less than this is mostly the round trip, and says little about the rate.
SMALL_BYTES: Final = 32 * 1024
_ASSUMED_BYTES_PER_S: Final = 1_000_000
_MEMORY_S: Final = 2.0
_HURRY_S: Final = 0.3
_WINDOW_S: Final = 6.0
_REPEAT_S: Final = 600.0


class Rate:
    """One direction of the link."""

    def __init__(self, longest_gap_s: float) -> None:
        self.bytes_per_s: float = _ASSUMED_BYTES_PER_S
        self.busy_s = self._bytes = self._seconds = 0.0
        self._longest_gap_s = longest_gap_s
        # Transfers overlap, so the time up to here has been counted already.
        self.counted_until = float("-inf")

    def took(self, size: int, seconds: float) -> None:
        """A transfer has just ended."""
        now = time.monotonic()
        seconds, self.counted_until = min(seconds, now - self.counted_until), now
        kept = math.exp(-seconds / _MEMORY_S)
        self._bytes, self._seconds = self._bytes * kept + size, self._seconds * kept + seconds
        self.bytes_per_s = max(1.0, self._bytes / max(self._seconds, 1e-3))
        self.busy_s += seconds

    def moved(self, size: int) -> None:
        """A transfer has made progress. After a long gap it must be a new one, whose start is not known."""
        if (gap_s := time.monotonic() - self.counted_until) < self._longest_gap_s:
            self.took(size, gap_s)
        else:
            self.counted_until = time.monotonic()

    def carries(self, seconds: float) -> float:
        """How many bytes fit that time. It is always enough to measure again by, in case the rate has risen."""
        return max(4 * SMALL_BYTES, self.bytes_per_s * seconds)


class Link:
    """Measures the link from the worker's own traffic, and tells the user when it is what the worker waits for."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.up, self.down = Rate(longest_gap_s=60), Rate(longest_gap_s=1)
        # The shortest and the usual time of a small request lately. They differ while queues on the way are full.
        self.round_trip_s = self.delay_s = 0.0
        self._delays: deque[float] = deque(maxlen=9)
        # What the uploads of results' files have yet to send.
        self.file_bytes_left = 0
        self._window_from, self._said_at = time.monotonic(), float("-inf")
        self._looks = self._waits = self._slow_windows = 0

    def moved(self, size: int, direction: Literal["up", "down"]) -> None:
        """A file's transfer has made progress."""
        if direction == "down":
            self.down.moved(size)
        elif self.file_bytes_left >= SMALL_BYTES:
            self.up.moved(size)
            self.file_bytes_left = max(0, self.file_bytes_left - size)

    def answered_in(self, seconds: float) -> None:
        if self._connection.is_remote:
            self._delays.append(seconds)
            self.round_trip_s, self.delay_s = min(self._delays), statistics.median_low(self._delays)

    async def hurry(self, request: Awaitable[T], after_s: float = _HURRY_S) -> T:
        """Await a small request that cannot wait for a dead connection to time out. If it is late, try a new one."""
        after_s += 2 * self.delay_s
        timer = asyncio.get_running_loop().call_later(after_s, self._connection.reconnect, after_s / 2)
        try:
            return await request
        finally:
            timer.cancel()

    def resend_silent(self) -> None:
        self._connection.reconnect(_HURRY_S + 2 * self.delay_s)

    def look(self, *, is_a_slot_waiting: bool) -> None:
        self._looks += 1
        self._waits += is_a_slot_waiting
        now = time.monotonic()
        if (window_s := now - self._window_from) < _WINDOW_S:
            return
        rate, what = max((self.up, "Sending results"), (self.down, "Fetching payloads"), key=lambda one: one[0].busy_s)
        is_held_back = rate.busy_s > window_s / 2 and self._waits > self._looks / 2
        # The first measurement is low, since it leaves out the transfers that were still under way.
        self._slow_windows += is_held_back and self._connection.is_remote
        if is_held_back and self._slow_windows > 1 and now > self._said_at + _REPEAT_S:
            self._said_at = now
            log.warning(
                "The link to the market is what holds this worker back. %s goes at %s kB/s, so it takes fewer jobs.",
                what,
                f"{rate.bytes_per_s / 1000:,.0f}",
            )
        self._window_from, self._looks, self._waits = now, 0, 0
        self.up.busy_s = self.down.busy_s = 0.0
