"""A process that gives back a worker's jobs when an async handler blocks its event loop or kills it.

It only reads two numbers in shared memory, and loads the client when it has something to do.
"""

import mmap
import pickle
import select
import signal
import sys
import time
from typing import Final

PULSE_BYTES: Final = 16
_LOOK_S: Final = 0.2
_STALLED_S: Final = 0.5


def pulse_views(memory: mmap.mmap) -> tuple["memoryview[int]", "memoryview[float]"]:
    """The job whose handler has the event loop, or 0; and when the loop last turned, on the monotonic clock."""
    view = memoryview(memory)
    return view[:8].cast("Q"), view[8:].cast("d")


class Pulse:
    def __init__(self, descriptor: int) -> None:
        self._running, self._beat = pulse_views(mmap.mmap(descriptor, PULSE_BYTES))

    @property
    def running(self) -> int:
        return self._running[0]

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._beat[0] > _STALLED_S

    def wait_for_death(self, timeout_s: float = _LOOK_S) -> bool:
        """The worker holds the other end of stdin, and writes nothing more to it."""
        return bool(select.select([sys.stdin], [], [], timeout_s)[0])


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pulse = Pulse(int(sys.argv[1]))
    url, seed, queue, names = pickle.load(sys.stdin.buffer)
    while True:
        is_dead = pulse.wait_for_death()
        # A worker that is killed from outside may be started again, and then goes on with what it held.
        if pulse.running if is_dead else pulse.is_stalled:
            from piecework.worker.rescue import rescue

            rescue(pulse, url, seed, queue, names)
        if is_dead:
            return
