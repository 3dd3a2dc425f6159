"""Redoing one job at a time in a handler's process, under a worker's time limit."""

import asyncio
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from piecework.local.threads import in_thread
from piecework.protocol.attachments import BadAttachment, has_parts, header_of, unpack
from piecework.protocol.errors import PieceworkError
from piecework.protocol.files import FileRef, FindFile
from piecework.protocol.limits import SECOND
from piecework.protocol.parts import ref_in
from piecework.protocol.records import Job
from piecework.protocol.units import Token, show_duration
from piecework.worker.context import margin_ms
from piecework.worker.failures import Failure
from piecework.worker.job_files import JobFiles
from piecework.worker.messages import Call, Outcome
from piecework.worker.processes.handler_process import HandlerProcess, ProcessDied, let_end, set_up_process
from piecework.worker.processes.launcher import Launcher
from piecework.worker.scratch import CallFolder

_LOOK_S: Final = 0.1


class Answer(NamedTuple):
    """A result as it is compared, and about how much memory it takes. Its files are known only by their hashes."""

    value: Any
    size: int


def _stored_value(attachment: bytes) -> FileRef | None:
    stored = header_of(attachment).stored if has_parts(attachment) else None
    return ref_in(stored) if stored else None


def _read(attachment: bytes, find: FindFile) -> Answer:
    size = len(attachment) + (stored.size if (stored := _stored_value(attachment)) else 0)
    try:
        return Answer(unpack(attachment, files=find), size)
    except BadAttachment as error:
        # A result that cannot be read equals no other.
        return Answer(error, 0)


class Redoer:
    """Owns one handler's process at a time, and starts another when that has died or was stopped."""

    def __init__(self, launcher: Launcher, files: JobFiles, token: Token, grace_s: float) -> None:
        self._launcher, self._files, self._token, self._grace_s = launcher, files, token, grace_s
        self._process: HandlerProcess | None = None

    def _new_process(self) -> HandlerProcess:
        # No deadline moves here, and nobody follows the job's progress, so what a handler sends is dropped.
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

    async def read_result(self, job: Job, result: bytes) -> Answer | Failure:
        """The worker's own result."""
        folder = self._files.new_folder()
        try:
            if stored := _stored_value(result):
                await self._files.fetch({stored: ("results", job.id)}, folder)
            return await in_thread(partial(_read, result, folder.find))
        except (PieceworkError, OSError) as error:
            return Failure(str(error))
        finally:
            self._files.discard(folder)

    async def run(
        self, job: Job, payload: bytes | None, must_yield: Callable[[float], bool]
    ) -> Answer | Failure | None:
        """The handler's result, or why there is none.

        `must_yield` is told for how many seconds the handler has run. If it says so, that ends, and None is returned.
        """
        folder = self._files.new_folder()
        try:
            outcome = await self._files.fetch_for((job, payload), folder) or await self._call(
                job, payload, folder, must_yield
            )
            if not isinstance(outcome, Outcome):
                return outcome
            paths = {ref: Path(os.fsdecode(path)) for ref, path in outcome.files}
            return outcome.failure or await in_thread(partial(_read, outcome.result, lambda ref, _: paths[ref]))
        finally:
            self._files.discard(folder)

    async def _call(
        self, job: Job, payload: bytes | None, folder: CallFolder, must_yield: Callable[[float], bool]
    ) -> Outcome | Failure | None:
        process, limit_ms = await self.start(), job.timeout_ms - margin_ms(job)
        # The handler sees the deadline of a job that was claimed just now.
        call = Call([(replace(job, due_ms=job.timeout_ms), payload)], time.time() * SECOND, os.fsencode(folder.path))
        started_at, running = time.monotonic(), asyncio.create_task(process.run(call))
        try:
            while not (await asyncio.wait([running], timeout=_LOOK_S))[0]:
                ran_s = time.monotonic() - started_at
                if (is_late := ran_s * SECOND > limit_ms) or must_yield(ran_s):
                    running.cancel()
                    await self.stop()
                    too_slow = Failure(f"it was still running after {show_duration(limit_ms)}, as long as a worker has")
                    return too_slow if is_late else None
            return running.result()[0]
        except ProcessDied as death:
            return Failure(f"its process {death}")
        finally:
            running.cancel()
