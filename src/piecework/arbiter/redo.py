"""Redoing one job at a time in a handler's process, under a worker's time limit."""

import asyncio
import time
from collections.abc import Callable
from typing import Final

from msgspec.structs import replace

from piecework.protocol.limits import SECOND
from piecework.protocol.records import Job
from piecework.protocol.units import Token, show_duration
from piecework.worker.context import margin_ms
from piecework.worker.failures import Failure
from piecework.worker.processes.channel import Chunk
from piecework.worker.processes.handler_process import HandlerProcess, ProcessDied, let_end, set_up_process
from piecework.worker.processes.launcher import Launcher

_LOOK_S: Final = 0.1


class Redoer:
    """Owns one handler's process at a time, and starts another when that has died or was stopped."""

    def __init__(self, launcher: Launcher, token: Token, grace_s: float) -> None:
        self._launcher, self._token, self._grace_s = launcher, token, grace_s
        self._process: HandlerProcess | None = None

    def _new_process(self) -> HandlerProcess:
        # No deadline moves here, so a handler that asks about it needs no answer.
        self._process = HandlerProcess(self._launcher, lambda _: None)
        return self._process

    async def start(self) -> HandlerProcess:
        if self._process is not None and self._process.ending is None:
            return self._process
        return await set_up_process(self._launcher, self._token, self._new_process)

    async def stop(self) -> None:
        if (process := self._process) is not None:
            self._process, give_up_at = None, time.monotonic() + self._grace_s
            process.stop()
            await let_end([process], lambda: time.monotonic() < give_up_at)

    async def run(self, job: Job, payload: bytes | None, must_yield: Callable[[float], bool]) -> bytes | Failure | None:
        """The attachment of the handler's result, or why there is none.

        `must_yield` is told for how many seconds the handler has run. If it says so, that ends, and None is returned.
        """
        process, limit_ms = await self.start(), job.timeout_ms - margin_ms(job)
        # The handler sees the deadline of a job that was claimed just now.
        chunk = Chunk([(replace(job, due_ms=job.timeout_ms), payload)], 0, time.time() * SECOND)
        started_at, running = time.monotonic(), asyncio.create_task(process.run(chunk))
        try:
            while not (await asyncio.wait([running], timeout=_LOOK_S))[0]:
                ran_s = time.monotonic() - started_at
                if (is_late := ran_s * SECOND > limit_ms) or must_yield(ran_s):
                    running.cancel()
                    await self.stop()
                    too_slow = Failure(f"it was still running after {show_duration(limit_ms)}, as long as a worker has")
                    return too_slow if is_late else None
            return running.result() or process.results.memory[process.results.ends[0] : process.results.ends[1]]
        except ProcessDied as death:
            return Failure(f"its process {death}")
        finally:
            running.cancel()
