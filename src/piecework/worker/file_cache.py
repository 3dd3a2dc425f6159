"""The files that this home's workers have downloaded, so that each is downloaded once."""

import asyncio
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Final

from piecework.local.threads import in_thread
from piecework.protocol.errors import PieceworkError
from piecework.protocol.files import FileRef
from piecework.protocol.limits import MIB
from piecework.worker.scratch import Scratch, link_or_copy, remove, try_lock

# Every checked copy is given this time of change, in the year 2000. Any write to it sets another.
_UNTOUCHED_NS: Final = 946_684_800 * 10**9
_COPY: Final = "copy-"
# A file counts as at least this much, which bounds their number.
_LEAST_BYTES: Final = MIB
_MOST_RESERVE_BYTES: Final = 1024 * MIB
_LOCK_POLL_S: Final = 0.05


class FileCache:
    """A folder for each content, locked while a process downloads it or hands it out.

    A job gets a hard link to a copy that no other job is using, so a large file is not copied for each job, and a
    handler that changes or deletes its input harms no other. There are as many copies as jobs have used at once.
    """

    def __init__(self, scratch: Scratch, market: str, most_bytes: int) -> None:
        self._scratch, self._folder = scratch, scratch.shared / "cache"
        self._market, self._most_bytes = market, most_bytes
        # Since the last trim. Earlier workers may have left any amount.
        self._added_bytes = most_bytes
        self._is_used = False

    async def place(self, ref: FileRef, to: Path, download: Callable[[Path], Awaitable[None]]) -> None:
        """Put the content at `to`, for one job to do with as it likes."""
        # A market sees to it that nobody names a file of somebody else's, but it knows only its own files.
        entry = self._folder / f"{self._market}-{ref.sha256.hex()}-{ref.size}"
        self._is_used = True
        while (lock := try_lock(entry)) is None:
            await asyncio.sleep(_LOCK_POLL_S)
        with lock:
            os.utime(entry)
            idle = next((path for path, links in self._copies(entry, ref).items() if links == 1), None)
            await in_thread(partial(link_or_copy, idle or await self._add_copy(entry, ref, download), to))

    async def _add_copy(self, entry: Path, ref: FileRef, download: Callable[[Path], Awaitable[None]]) -> Path:
        # What is hidden is the part of a download that was broken off.
        await self._make_room(ref.size - sum(path.stat().st_size for path in entry.glob(".*")))
        self._added_bytes += max(ref.size, _LEAST_BYTES)
        draft = entry / "draft"
        # A copy that was cancelled may still be writing to it.
        draft.unlink(missing_ok=True)
        if source := next(iter(self._copies(entry, ref)), None):
            await in_thread(partial(shutil.copyfile, source, draft))
        # The job that has the source may have changed it meanwhile.
        if source not in self._copies(entry, ref):
            await download(draft)
        os.utime(draft, ns=(_UNTOUCHED_NS, _UNTOUCHED_NS))
        return draft.rename(entry / f"{_COPY}{os.urandom(6).hex()}")

    @staticmethod
    def _copies(entry: Path, ref: FileRef) -> dict[Path, int]:
        """The copies that are as they were checked, each with its number of links. The others are removed."""
        found = {path: path.stat() for path in entry.glob(f"{_COPY}*")}
        for path, each in list(found.items()):
            if (each.st_size, each.st_mtime_ns) != (ref.size, _UNTOUCHED_NS):
                del found[path]
                path.unlink()
        return {path: each.st_nlink for path, each in found.items()}

    async def _make_room(self, size: int) -> None:
        def spare() -> int:
            disk = shutil.disk_usage(self._folder)
            return disk.free - min(disk.total // 20, _MOST_RESERVE_BYTES)

        if size > spare():
            await in_thread(partial(self._evict, size - spare()))
        if size > spare():
            raise PieceworkError(f"this worker has no room on its disk for {size:,} bytes of the job's files.")

    async def trim(self) -> None:
        """Call this once a job has its files. It looks at every file, so it acts only after a twentieth was added."""
        if self._added_bytes >= self._most_bytes // 20:
            self._added_bytes = 0
            await in_thread(self._evict)

    def close(self) -> None:
        """The files that were in use may be over the bound."""
        if self._is_used:
            self._evict()

    def _evict(self, wanted: int | None = None) -> None:
        """Remove contents that no job is using, oldest first: `wanted` bytes of them, or else down to the bound."""
        total, idle = 0, []
        for entry in self._folder.glob("*"):
            with suppress(OSError):
                files = [path.stat() for path in entry.iterdir()]
                total += (size := max(sum(each.st_size for each in files), _LEAST_BYTES))
                if all(each.st_nlink == 1 for each in files):
                    idle.append((entry.stat().st_mtime_ns, size, entry))
        excess = total - self._most_bytes if wanted is None else wanted
        if wanted is not None and wanted > sum(size for _, size, _ in idle):
            # A file that can never fit must not empty the cache.
            return
        for _, size, entry in sorted(idle):
            if excess > 0 and (lock := try_lock(entry)):
                # It is moved away first, so that no other process finds half of it.
                with lock, suppress(OSError):
                    remove(entry.rename(self._scratch.new_folder().path))
                excess -= size
