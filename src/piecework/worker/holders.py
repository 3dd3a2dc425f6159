"""Which of a key's processes holds a job.

Claims and bids carry their process's name, which it keeps locked in PIECEWORK_HOME. A name whose lock is free
belonged to a process that died.
"""

import secrets
from collections.abc import Collection
from hashlib import sha256
from pathlib import Path

from filelock import FileLock, Timeout

from piecework.client.connection import Connection
from piecework.local.home import home, private_folder
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.paging import pages
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job
from piecework.worker.logs import log


class Holders:
    """This process's name, and those of the dead processes that it answers for."""

    def __init__(self, connection: Connection, queue: str) -> None:
        place = sha256(f"{connection.genesis.id} {connection.account} {queue}".encode()).hexdigest()[:24]
        self._locks: dict[str, FileLock] = {}
        self.name = secrets.token_urlsafe(6).replace("-", "_")
        self.inherited: set[str] = set()
        # The folder for this market, key and queue, unless the home cannot be written to.
        self.folder: Path | None = None
        try:
            self._folder = private_folder("workers", place)
            self.inherited = {path.stem for path in self._folder.glob("*.holder") if self._lock(path.stem)}
            self._lock(self.name)
            (self._folder / f"{self.name}.holder").touch()
            self.folder = self._folder
        except OSError as error:
            log.warning(
                "Cannot write to %s: %s. If this worker is killed, the next cannot resume its jobs. "
                "For that, set PIECEWORK_HOME to a folder that it can write to.",
                home(),
                error.strerror,
            )
        self.names = self.inherited | {self.name}

    def _lock(self, name: str) -> bool:
        lock = FileLock(self._folder / f"{name}.lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self._locks[name] = lock
        return True

    def forget(self, names: Collection[str]) -> None:
        """Drop names that hold nothing."""
        for name in self._locks.keys() & names:
            (self._folder / f"{name}.holder").unlink(missing_ok=True)
            self._locks.pop(name).release()
            (self._folder / f"{name}.lock").unlink(missing_ok=True)
        self.names = self.names.difference(names)

    def release(self) -> None:
        for lock in self._locks.values():
            lock.release()


async def held_by(connection: Connection, queue: str, names: Collection[str]) -> list[Job]:
    """The claimed jobs, and the open jobs of standing bids, under these names. Oldest first."""
    listing = ListJobs(queue=queue, worker=connection.account, states=("open", "claimed"), limit=MAX_PAGE)
    return [job async for page in pages(connection.read, listing) for job in page.jobs if job.holder in names][::-1]
