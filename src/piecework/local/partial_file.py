"""A file that arrives in order, perhaps over several attempts, and is hashed on its way to the disk."""

import asyncio
import os
from collections.abc import Callable
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Final

from piecework.local.threads import in_thread
from piecework.protocol.limits import MIB

_MOST_WAITING_BYTES: Final = MIB
# One sync of gigabytes at the end would keep the disk from everything else, such as a market's commits.
_SYNC_BYTES: Final = 32 * MIB


class PartialFile:
    """Threads write and hash while the next bytes arrive. After an `OSError`, make a new one for the same path."""

    def __init__(self, path: Path) -> None:
        """This blocks while it hashes what `path` already has."""
        self.path = path
        with path.open("rb") as file:
            self._hash = file_digest(file, sha256)
            # All that was appended, of which the last bytes may not be written yet.
            self.size = self._written = self._synced = file.tell()
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._writing: asyncio.Future[None] | None = None
        self._syncing: asyncio.Future[None] | None = None

    async def append(self, data: bytes) -> None:
        self._waiting.append(data)
        self._waiting_bytes += len(data)
        self.size += len(data)
        if self._waiting_bytes >= _MOST_WAITING_BYTES or _has_succeeded(self._writing):
            await self._write_waiting()

    async def flush(self) -> None:
        await self._write_waiting()
        await _ended(self._writing)

    async def finish(self) -> bytes:
        """Make the content survive a power cut, and return its SHA-256."""
        await self.flush()
        await _ended(self._syncing)
        await in_thread(self._sync)
        return self._hash.digest()

    async def _write_waiting(self) -> None:
        # Another caller may have started the next write meanwhile.
        while not _has_succeeded(self._writing):
            await _ended(self._writing)
        if self._written - self._synced >= _SYNC_BYTES and _has_succeeded(self._syncing):
            self._synced, self._syncing = self._written, _started(self._sync)
        if self._waiting:
            parts, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._writing = _started(lambda: self._write(b"".join(parts)))

    def _write(self, data: bytes) -> None:
        with self.path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) < self._written:
                raise OSError(f"{self.path} was cut short while it was being written")
            file.seek(self._written)
            file.write(data)
        self._hash.update(data)
        self._written += len(data)

    def _sync(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())


def _started(call: Callable[[], None]) -> asyncio.Future[None]:
    work = asyncio.ensure_future(in_thread(call))
    # Nobody awaits the last write of a transfer that was given up, and asyncio would log its failure.
    work.add_done_callback(lambda _: work.cancelled() or work.exception())
    return work


def _has_succeeded(work: asyncio.Future[None] | None) -> bool:
    """Raises if it has failed."""
    return work is None or (work.done() and work.result() is None)


async def _ended(work: asyncio.Future[None] | None) -> None:
    if work is not None:
        await asyncio.shield(work)
