"""The worker's end of its guardian: what it writes down for a process that outlives it."""

import mmap
import os
import pickle
import subprocess
import time
from collections.abc import Coroutine, Generator
from contextlib import suppress
from typing import Any, Final

from piecework.worker.context import Spot
from piecework.worker.desk import Desk
from piecework.worker.guardian import PULSE_BYTES, pulse_views
from piecework.worker.processes import shared_file, start_python

_NO_JOB: Final = 0


class Marked:
    """Awaits a lane's coroutine, and keeps its job's id in `running` for just as long as it has the event loop."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], spot: Spot, running: memoryview) -> None:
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
        self.running, self._beat = pulse_views(mmap.mmap(self._memory, PULSE_BYTES))
        self._guardian: subprocess.Popen[bytes] | None = None

    def beat(self) -> None:
        self._beat[0] = time.monotonic()

    def post(self, desk: Desk) -> None:
        """Start the guardian, unless the market is in this process and so shares its fate."""
        if desk.connection.heads is None:
            return
        self.beat()
        self._guardian = start_python("piecework.worker.guardian", [self._memory], subprocess.PIPE)
        assert self._guardian.stdin is not None
        pickle.dump(
            (desk.plan.url, desk.connection.key.seed, desk.plan.queue, desk.holders.names), self._guardian.stdin
        )
        self._guardian.stdin.flush()

    def close(self) -> None:
        os.close(self._memory)
        if self._guardian is not None:
            self._guardian.kill()
            with suppress(BrokenPipeError):
                self._guardian.communicate()
