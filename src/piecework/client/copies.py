"""The files of a creator's payloads and results: sending them before the work is posted, and keeping local copies."""

import asyncio
import shutil
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from piecework.client.connection import Connection
from piecework.local.scratch import Scratch
from piecework.local.threads import in_thread
from piecework.protocol.attachments import Role, WithFiles, WouldBlock, pack_with_copy
from piecework.protocol.errors import PieceworkError
from piecework.protocol.files import FileRef, ref_of, safe_suffix
from piecework.protocol.limits import MIB

if TYPE_CHECKING:
    from piecework.client.session import Session

_WORTH_RESUMING_BYTES: Final = MIB

new_spill_folder = partial(Scratch, "value")


async def pack_aside(value: object, salt: bytes | None = None, *, sort_keys: bool = False) -> tuple[bytes, Any]:
    """Like `pack_with_copy`, but any reading or writing of files is kept off the event loop."""
    try:
        return pack_with_copy(value, salt, sort_keys, new_spill_folder, False)
    except WouldBlock:
        return await in_thread(lambda: pack_with_copy(value, salt, sort_keys, new_spill_folder))


async def upload_files(connection: Connection, attachments: Iterable[bytes]) -> None:
    files = {file.ref: file for one in attachments if isinstance(one, WithFiles) for file in one.files}
    for ref, file in list(files.items()):
        # A file from one job that is passed on to another need not come through this machine.
        if file.is_from_market and await connection.files.is_stored(ref):
            del files[ref]
    if files:
        await connection.files.upload_all(await in_thread(lambda: {ref: file.locate() for ref, file in files.items()}))


async def all_or_none(steps: Iterable[Awaitable[object]]) -> None:
    """Like `asyncio.gather`, but the first error stops the other steps."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Copies:
    """The files of one attachment, on this machine's disk for as long as this object or one of its `File`s lives."""

    def __init__(self, session: "Session", role: Role, id: int) -> None:
        self._session, self._role, self._id = session, role, id
        self._paths: dict[FileRef, tuple[Path, Scratch]] = {}
        self._downloading = defaultdict[FileRef, asyncio.Lock](asyncio.Lock)

    def __call__(self, ref: FileRef, name: str) -> Path:
        """For `unpack`. It waits for the download, if that has not been done yet."""
        return self._paths[ref][0] if ref in self._paths else self._session.wait_for(self.download(ref, name))

    async def download(self, ref: FileRef, name: str) -> Path:
        async with self._downloading[ref]:
            if ref not in self._paths:
                async with self._session.download_turns:
                    self._paths[ref] = await self._download(ref, name)
        return self._paths[ref][0]

    async def _download(self, ref: FileRef, name: str) -> tuple[Path, Scratch]:
        is_large = ref.size >= _WORTH_RESUMING_BYTES
        try:
            folder = Scratch(ref.sha256.hex(), resume=is_large)
            # Many programs tell a file's format by its extension.
            path = folder.path / f"content{safe_suffix(name)}"
            try:
                if not path.exists() or await in_thread(lambda: ref_of(path)) != ref:
                    path.unlink(missing_ok=True)
                    _require_room(folder.path, ref.size)
                    await self._session.connection.files.download(ref, self._role, self._id, path)
            except BaseException:
                if is_large:
                    folder.leave_behind()
                raise
        except OSError as error:
            raise PieceworkError(
                f"cannot keep a copy of {name!r}, which has {ref.size:,} bytes: {error}. The file is still in the "
                "market. Make room, or set PIECEWORK_HOME to a folder on another disk."
            ) from error
        return path, folder


def _require_room(folder: Path, size: int) -> None:
    """A stranger chooses the size of a result, and must not be able to fill the disk to no purpose."""
    if size - sum(part.stat().st_size for part in folder.iterdir()) > (free := shutil.disk_usage(folder).free):
        raise OSError(f"only {free:,} are free")
