"""The worker's end of its guardian: what it writes down for a process that outlives it."""

import os
import pickle
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, Final

from piecework.worker.context import Spot
from piecework.worker.desk import Desk
from piecework.worker.guardian import INTERRUPT, PULSE_BYTES, Pulse
from piecework.worker.processes import shared_file, start_python

_NO_JOB: Final = 0
_SETUP: Final = 2**64 - 1


class BlockedTooLong(BaseException):
    """Raised inside the async handler or the setup that blocks the loop. `except Exception` does not swallow it."""


class Marked:
    """Awaits a lane's coroutine, and keeps its job's id in `running` for just as long as it has the event loop."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], spot: Spot, running: "memoryview[int]") -> None:
        self._coroutine, self._spot, self._running = coroutine, spot, running

    def __await__(self) -> Generator[Any, Any, None]:
        error: BaseException | None = None
        while True:
            self._running[0] = job.id if (job := self._spot.job) else _NO_JOB
            try:
                awaited = self._coroutine.send(None) if error is None else self._coroutine.throw(error)
            except StopIteration:
                return
            finally:
                self._running[0], error = _NO_JOB, None
            try:
                yield awaited
            except BaseException as thrown:
                error = thrown


class Guard:
    def __init__(self) -> None:
        self._memory = shared_file(PULSE_BYTES)
        self.pulse = Pulse(self._memory)
        self._guardian: subprocess.Popen[bytes] | None = None

    def beat(self) -> None:
        self.pulse.beat_at[0] = time.monotonic()

    def post(self, desk: Desk) -> None:
        """Start the guardian, unless the market is in this process and so shares its fate."""
        connection = desk.connection
        if connection.heads is None:
            return
        self.beat()
        if threading.current_thread() is threading.main_thread() and signal.getsignal(INTERRUPT) == signal.SIG_DFL:
            signal.signal(INTERRUPT, self._interrupt)
        self._guardian = start_python("piecework.worker.guardian", [self._memory], subprocess.PIPE)
        assert self._guardian.stdin is not None
        pickle.dump((desk.plan.url, connection.key.seed, desk.plan.queue, desk.holders.names), self._guardian.stdin)
        self._guardian.stdin.flush()

    def set_up(self, setup: Callable[[], Any]) -> Any:
        """Call `setup`, so that it can be broken off when the worker is told to leave."""
        self.pulse.running[0] = _SETUP
        try:
            return setup()
        finally:
            self.pulse.running[0] = _NO_JOB

    def _interrupt(self, *_: object) -> None:
        if self.pulse.running[0] and self.pulse.is_stalled:
            # It counts as a turn of the loop, so that a second signal cannot hit the worker's own code.
            self.beat()
            raise BlockedTooLong("the handler blocked the event loop until its time was up. Make it a plain function.")

    def close(self) -> None:
        os.close(self._memory)
        if signal.getsignal(INTERRUPT) == self._interrupt:
            signal.signal(INTERRUPT, signal.SIG_DFL)
        if self._guardian is not None:
            self._guardian.kill()
            with suppress(BrokenPipeError):
                self._guardian.communicate()
