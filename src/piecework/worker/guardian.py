"""A process that gives back a worker's jobs when an async handler blocks its event loop or kills it.

It only reads a few numbers in shared memory, and loads the client when it has something to do.
"""

import mmap
import pickle
import select
import signal
import sys
import time
from typing import Final

PULSE_BYTES: Final = 24
# Tells the worker to break off the handler that blocks it. A process that has not asked for it ignores it.
INTERRUPT: Final = signal.SIGURG
_LOOK_S: Final = 0.2
_STALLED_S: Final = 0.5


class Pulse:
    """The numbers that a worker shares with its guardian. Times are on the monotonic clock."""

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


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pulse = Pulse(int(sys.argv[1]))
    url, seed, queue, names = pickle.load(sys.stdin.buffer)
    while True:
        is_dead = wait_for_death(_LOOK_S)
        # A worker that is killed from outside may be started again, and then goes on with what it held.
        if pulse.running[0] if is_dead else pulse.is_stalled:
            from piecework.worker.rescue import rescue

            rescue(pulse, url, seed, queue, names)
        if is_dead:
            return
