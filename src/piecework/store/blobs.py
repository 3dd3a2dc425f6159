"""Where the contents of stored files are kept: a folder, a bucket, or the market's database.

A blob is the content of one upload. Its name is never used for another, so a late deletion cannot hit a newer upload.
Every call blocks, and a missing blob raises `FileNotFoundError`.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Final

from piecework.local.atomic import atomic_file, sync_folder
from piecework.protocol.limits import MIB
from piecework.store.database import Database, FormatError, StoreError, Write
from piecework.store.schema import FILE_CONTENTS
from piecework.store.sqlite import IN_MEMORY

IN_DATABASE: Final = "database"
# A backup renews its notice far more often than this. The margin is for machines whose clocks differ.
_BACKUP_NOTICE_S: Final = 600


class Blobs(ABC):
    # For messages.
    name: str
    # Where unfinished uploads should wait, if there is a better place than the node's home.
    uploads: Path | None = None

    @abstractmethod
    def read(self, blob: str, start: int) -> bytes:
        """The next piece from `start`, which lies within the blob."""

    @abstractmethod
    def write(self, blob: str, pieces: Iterable[bytes], size: int) -> None:
        """Store durably. `size` is needed only for a large blob."""

    @abstractmethod
    def exists(self, blob: str) -> bool: ...

    @abstractmethod
    def delete(self, blob: str) -> None:
        """It may be gone already."""

    def take(self, blob: str, synced: Path) -> None:
        """Store a finished upload, and remove it from where it was."""
        with synced.open("rb") as file:
            self.write(blob, iter(partial(file.read, MIB), b""), synced.stat().st_size)
        synced.unlink()

    def pieces(self, blob: str, size: int) -> Iterator[bytes]:
        start = 0
        while start < size:
            piece = self.read(blob, start)
            if not piece:
                raise FileNotFoundError(blob)
            yield piece
            start += len(piece)

    def close(self) -> None:  # noqa: B027
        """Give up any connection."""

    def require_of(self, market: str, *, may_be_new: bool) -> None:
        """Raise unless this is the place that has the market's files. An empty blob marks it as such."""
        if self.exists(mark := f"market-{market}"):
            return
        if not may_be_new:
            raise FormatError(
                f"this market's files are not in {self.name}. Put them there, or say where they are with --files. "
                f"If they are lost, make an empty file there named {mark}."
            )
        self.write(mark, [b""], 0)

    def announce_backup(self, market: str) -> None:
        """Ask the writer to delete no blob for the next minutes."""
        self.write(f"backup-{market}", [b"%d" % time.time()], 0)

    def is_being_backed_up(self, market: str) -> bool:
        with suppress(FileNotFoundError):
            return time.time() - int(self.read(f"backup-{market}", 0)) < _BACKUP_NOTICE_S
        return False


class FolderBlobs(Blobs):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.name = str(folder)
        self.uploads = folder / "uploads"

    def read(self, blob: str, start: int) -> bytes:
        with (self._folder / blob).open("rb") as file:
            file.seek(start)
            return file.read(MIB)

    def write(self, blob: str, pieces: Iterable[bytes], size: int) -> None:
        with atomic_file(self._prepared(blob)) as file:
            file.writelines(pieces)

    def take(self, blob: str, synced: Path) -> None:
        sync_folder(synced.replace(self._prepared(blob)).parent)

    def _prepared(self, blob: str) -> Path:
        path = self._folder / blob
        for folder in (self._folder, path.parent):
            if not folder.is_dir():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                sync_folder(folder.parent)
        return path

    def exists(self, blob: str) -> bool:
        return (self._folder / blob).exists()

    def delete(self, blob: str) -> None:
        (self._folder / blob).unlink(missing_ok=True)


class DatabaseBlobs(Blobs):
    """A row for each piece. With `reconnect`, it has a connection of its own, so that no commit waits behind it."""

    def __init__(self, database: Database, *, reconnect: bool) -> None:
        self.name = database.name
        self._connect: Callable[[], Database] | None = database.another if reconnect else None
        self._database = None if reconnect else database
        self._connecting = threading.Lock()

    @contextmanager
    def _connection(self) -> Iterator[Database]:
        with self._connecting:
            if self._database is None:
                assert self._connect is not None
                self._database = self._connect()
            database = self._database
        try:
            yield database
        except StoreError:
            self.close()
            raise

    def read(self, blob: str, start: int) -> bytes:
        sql = "SELECT start, piece FROM file_contents WHERE blob = ? AND start <= ? ORDER BY start DESC LIMIT 1"
        with self._connection() as database:
            for first, piece in database.query(sql, blob, start):
                return bytes(piece[start - first :])
        raise FileNotFoundError(blob)

    def write(self, blob: str, pieces: Iterable[bytes], size: int) -> None:
        self.delete(blob)
        start = 0
        for piece in pieces:
            write = Write()
            write.insert(FILE_CONTENTS, [(blob, start, piece)])
            with self._connection() as database:
                database.write(write)
            start += len(piece)

    def exists(self, blob: str) -> bool:
        with self._connection() as database:
            return bool(database.query("SELECT 1 FROM file_contents WHERE blob = ? LIMIT 1", blob))

    def delete(self, blob: str) -> None:
        # A few rows at a time, so that the connection is never kept from the others for long.
        with self._connection() as database:
            while rows := database.query(
                "SELECT start FROM file_contents WHERE blob = ? ORDER BY start LIMIT 16", blob
            ):
                write = Write()
                write.execute("DELETE FROM file_contents WHERE blob = ? AND start <= ?", blob, rows[-1][0])
                database.write(write)

    def close(self) -> None:
        if self._connect is not None:
            database, self._database = self._database, None
            if database is not None:
                database.close()


def full_location(given: str) -> str:
    """What a user named, in a form that means the same to a process in another folder."""
    return given if "://" in given else str(Path(given).expanduser().absolute())


def open_blobs(location: str, database: Database, *, is_serving: bool = False) -> Blobs:
    """With no `location`, a SQLite file has a folder beside it, and any other database holds the files itself."""
    if location == IN_DATABASE or (not location and (database.allows_standby or database.name == IN_MEMORY)):
        return DatabaseBlobs(database, reconnect=is_serving and database.allows_standby)
    if "://" not in location:
        return FolderBlobs(Path(location or f"{database.name}-files"))
    try:
        from piecework.store.buckets import BucketBlobs
    except ImportError:
        raise FormatError("a bucket needs obstore. Install Piecework with the extra [buckets].") from None
    return BucketBlobs(location)
