"""What a worker and its watchdog share."""

import mmap
import select
import signal
import sys
import time
from array import array
from typing import Final

_MOST_STARTED: Final = 10_000
_HEAD_BYTES: Final = 40
PULSE_BYTES: Final = _HEAD_BYTES + 8 * _MOST_STARTED
# Tells the worker to break off the handler that blocks it. A process that has not asked for it ignores it.
INTERRUPT: Final = signal.SIGURG
_STALLED_S: Final = 0.5


class Pulse:
    """A few numbers in shared memory. Times are on the monotonic clock."""

    def __init__(self, descriptor: int) -> None:
        view = memoryview(mmap.mmap(descriptor, PULSE_BYTES))
        # The job whose handler has the event loop, or 0.
        self.running = view[:8].cast("Q")
        self.beat_at, self.leave_at = view[8:16].cast("d"), view[16:24].cast("d")
        # Set by the watchdog when it releases jobs that the worker still has in its line.
        self.has_released = view[24:32].cast("Q")
        self._started_count, self._started = view[32:_HEAD_BYTES].cast("Q"), view[_HEAD_BYTES:].cast("Q")

    def set_started(self, ids: list[int]) -> None:
        count = min(len(ids), _MOST_STARTED)
        self._started[:count] = array("Q", ids[:count])
        self._started_count[0] = count

    def started(self) -> set[int]:
        """The jobs that were running or undelivered at the worker's last look, and the one that has its loop."""
        return {*self._started[: self._started_count[0]], self.running[0]}

    @property
    def stalled_s(self) -> float:
        return time.monotonic() - self.beat_at[0]

    @property
    def is_stalled(self) -> bool:
        return self.stalled_s > _STALLED_S

    @property
    def must_leave(self) -> bool:
        return 0 < self.leave_at[0] < time.monotonic()


def wait_for_death(timeout_s: float) -> bool:
    """The worker holds the other end of stdin, and writes nothing more to it."""
    return bool(select.select([sys.stdin], [], [], timeout_s)[0])
