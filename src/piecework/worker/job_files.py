"""Getting what jobs need onto the disk before their handler runs, and their results' files to the market after."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Final, Literal

from piecework.client.background import Background
from piecework.client.connection import Connection
from piecework.local.threads import in_thread
from piecework.protocol.attachments import Role, WrongHash, digest, files_of, has_parts, unpack
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.files import FileRef
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Task
from piecework.worker.failures import Failure
from piecework.worker.file_cache import FileCache
from piecework.worker.logs import log
from piecework.worker.messages import Outcome, Work
from piecework.worker.scratch import CallFolder, Scratch, remove, remove_abandoned

# Each content, with the role and the id of an attachment that names it.
Wanted = dict[FileRef, tuple[Role, int]]

_DOWNLOADS_AT_ONCE: Final = 8
_POLL_S: Final = 0.02


class JobFiles:
    """A worker's or an arbiter's files. `moved` is told of the bytes that cross the link."""

    def __init__(
        self,
        connection: Connection,
        cache_gb: float,
        moved: Callable[[int, Literal["up", "down"]], None] = lambda *_: None,
    ) -> None:
        self._connection, self._moved, self._scratch = connection, moved, Scratch()
        market = sha256(connection.genesis.id.encode()).hexdigest()[:16]
        self._cache = FileCache(self._scratch, market, int(cache_gb * 10**9))
        self._removals = Background(lambda error: log.warning("Cannot remove a job's folder: %s", error))
        self._removals.start(in_thread(remove_abandoned))
        self.new_folder = self._scratch.new_folder

    async def close(self) -> None:
        await self._removals.cancel()
        # The cache keeps whatever a job's folder still links to, and removes the rest by way of the scratch folder.
        self._scratch.clear()
        self._cache.close()
        self._scratch.close()

    async def fetch_for(self, work: Work, folder: CallFolder) -> Failure | None:
        """Put a job's files, and the results of the jobs that it comes after, in the folder."""
        job, payload = work
        source: tuple[Role, int] = ("task_payloads", job.task) if job.task else ("payloads", job.id)
        try:
            wanted = dict.fromkeys(files_of(payload or b""), source)
            await self.fetch(wanted | await self._fetch_results(job.after, folder), folder)
        except PieceworkError as error:
            return Failure(f"the worker could not get the job's input: {error}")
        except OSError as error:
            return Failure(f"the worker could not store the job's input: {error.strerror}.", str(error))
        return None

    async def _fetch_results(self, ids: Iterable[int], folder: CallFolder) -> Wanted:
        missing, wanted = [id for id in dict.fromkeys(ids) if not folder.result_of(id).exists()], Wanted()
        while missing:
            page = await self._connection.read(ListJobs(ids=tuple(missing[:MAX_PAGE]), include=("results",)))
            if not page.results:
                raise PieceworkError(f"the market did not serve the result of job {missing[0]}.")
            hashes = {job.id: job.result_hash for job in page.jobs}
            for id, result in page.results.items():
                if digest(result) != hashes.get(id):
                    raise WrongHash(f"job {id}'s result does not match the hash in the log. Run: piecework audit")
                wanted |= dict.fromkeys(files_of(result), ("results", id))
            await in_thread(partial(_write_results, page.results, folder))
            missing = [id for id in missing if id not in page.results]
        return wanted

    async def fetch(self, wanted: Wanted, folder: CallFolder) -> None:
        missing = [(ref, source) for ref, source in wanted.items() if not folder.content(ref).exists()]
        if not missing:
            return
        folder.content(missing[0][0]).parent.mkdir(parents=True, exist_ok=True)
        download, count = self._connection.files.download, lambda size: self._moved(size, "down")

        async def fetch_in_turn() -> None:
            while missing:
                ref, (role, id) = missing.pop()
                await self._cache.place(ref, folder.content(ref), partial(download, ref, role, id, on_progress=count))

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(len(missing), _DOWNLOADS_AT_ONCE)):
                    group.create_task(fetch_in_turn())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        await self._cache.trim()

    async def upload(self, outcome: Outcome) -> Failure | None:
        sources = {ref: Path(os.fsdecode(path)) for ref, path in outcome.files}
        try:
            await self._connection.files.upload_all(sources, lambda size: self._moved(size, "up"))
        except OSError as error:
            return Failure(f"the result's file cannot be read: {error.strerror}.", str(error), is_final=True)
        except PieceworkError as error:
            is_final = isinstance(error, Refused) and error.code in ("too_large", "invalid")
            return Failure(f"the result's file cannot be stored: {error}", is_final=is_final)
        return None

    def discard(self, folder: CallFolder, is_in_use: Callable[[], bool] = bool) -> None:
        """Remove the folder, once nothing uses it."""

        async def remove_when_free() -> None:
            while is_in_use():
                await asyncio.sleep(_POLL_S)
            await in_thread(partial(remove, folder.path))

        self._removals.start(remove_when_free())

    @asynccontextmanager
    async def task_payload(self, task: Task, payload: bytes | None) -> AsyncIterator[Any]:
        """The value for a `bid=` function. A bid is unpaid work, so a file is downloaded only if it is opened."""
        if payload is None or not has_parts(payload):
            yield payload and unpack(payload, task.payload_hash)
            return
        folder, loop, loop_thread = self.new_folder(), asyncio.get_running_loop(), threading.get_ident()

        def find(ref: FileRef, name: str) -> Path:
            if not folder.content(ref).exists():
                if threading.get_ident() == loop_thread:
                    raise PieceworkError("an async bid function cannot open a file. Make it a plain function.")
                asyncio.run_coroutine_threadsafe(self.fetch({ref: ("task_payloads", task.id)}, folder), loop).result()
            return folder.find(ref, name)

        try:
            yield await in_thread(partial(unpack, payload, task.payload_hash, find))
        finally:
            self.discard(folder)


def _write_results(results: dict[int, bytes], folder: CallFolder) -> None:
    for id, result in results.items():
        folder.result_of(id).parent.mkdir(parents=True, exist_ok=True)
        folder.result_of(id).write_bytes(result)


def has_foreign_files(outcomes: Sequence[Outcome], folder: CallFolder) -> bool:
    """Whether a result names a file outside the folder, which the handler's next job might write again."""
    return any(not Path(os.fsdecode(path)).is_relative_to(folder.path) for each in outcomes for _, path in each.files)
