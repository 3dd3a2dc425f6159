"""What a worker and its watchdog share."""

import mmap
import select
import signal
import sys
import time
from typing import Final

PULSE_BYTES: Final = 24
# Tells the worker to break off the handler that blocks it. A process that has not asked for it ignores it.
INTERRUPT: Final = signal.SIGURG
_STALLED_S: Final = 0.5


class Pulse:
    """A few numbers in shared memory. Times are on the monotonic clock."""

    def __init__(self, descriptor: int) -> None:
        view = memoryview(mmap.mmap(descriptor, PULSE_BYTES))
        # The job whose handler has the event loop, or 0.
        self.running = view[:8].cast("Q")
        self.beat_at, self.leave_at = view[8:16].cast("d"), view[16:].cast("d")

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self.beat_at[0] > _STALLED_S

    @property
    def must_leave(self) -> bool:
        return 0 < self.leave_at[0] < time.monotonic()


def wait_for_death(timeout_s: float) -> bool:
    """The worker holds the other end of stdin, and writes nothing more to it."""
    return bool(select.select([sys.stdin], [], [], timeout_s)[0])
