"""The limit that `rate=` puts on how many jobs of one kind start."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class RateLimit:
    """At most `most` jobs start in any window. That is about a second long, or the time for one job if that is longer.

    A worker claims only what could start at once, so no job waits here while another worker could be doing it.
    """

    def __init__(self, jobs_a_second: float, on_free: Callable[[], None]) -> None:
        self.most = max(1, int(jobs_a_second))
        self._window_s, self._on_free = self.most / jobs_a_second, on_free
        self._starts: deque[float] = deque()
        # Starts that are set aside: for claims under way, for bids, and for jobs whose files are being downloaded.
        self.promised = 0

    def free(self) -> int:
        """How many jobs could start now."""
        oldest = time.monotonic() - self._window_s
        while self._starts and self._starts[0] <= oldest:
            self._starts.popleft()
        return self.most - len(self._starts)

    @contextmanager
    def promising(self, count: int) -> Iterator[None]:
        self.promised += count
        try:
            yield
        finally:
            self.promised -= count

    async def start(self, count: int) -> None:
        """It waits only for jobs that came without a claim's room, such as those of a batch that is run again."""
        while self.free() < count:
            await asyncio.sleep(self._starts[0] + self._window_s - time.monotonic())
        self._starts += [time.monotonic()] * count
        # The loop's clock counts whole milliseconds, and may be early by one.
        asyncio.get_running_loop().call_later(self._window_s + 0.002, self._on_free)
