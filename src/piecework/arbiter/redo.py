"""Redoing one job at a time in a handler's process, under a worker's time limit."""

import asyncio
import time

from msgspec.structs import replace

from piecework.protocol.limits import SECOND
from piecework.protocol.records import Job
from piecework.protocol.units import Token, show_duration
from piecework.worker.context import margin_ms
from piecework.worker.failures import Failure
from piecework.worker.processes.channel import Chunk
from piecework.worker.processes.handler_process import HandlerProcess, ProcessDied, let_end, set_up_process
from piecework.worker.processes.launcher import Launcher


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

    async def run(self, job: Job, payload: bytes | None) -> bytes | Failure:
        """The attachment of the handler's result, or why there is none."""
        process, limit_ms = await self.start(), job.timeout_ms - margin_ms(job)
        # The handler sees the deadline of a job that was claimed just now.
        chunk = Chunk([(replace(job, due_ms=job.timeout_ms), payload)], 0, time.time() * SECOND)
        try:
            failure = await asyncio.wait_for(process.run(chunk), limit_ms / SECOND)
        except ProcessDied as death:
            return Failure(f"its process {death}")
        except TimeoutError:
            await self.stop()
            return Failure(f"it was still running after {show_duration(limit_ms)}, as long as a worker has")
        return failure or process.results.memory[process.results.ends[0] : process.results.ends[1]]
