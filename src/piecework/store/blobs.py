"""Where the contents of stored files are kept: a folder, a bucket, or the market's database.

A blob is the content of one upload. Its name is never used for another, so a late deletion cannot hit a newer upload.
Every call blocks, and a missing blob raises `FileNotFoundError`.
"""

import os
import re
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
BLOB_NAME: Final = re.compile(r"[0-9a-f]{2}/[0-9a-f]{64}-[0-9a-f]{12}")
_RENEW_NOTICE_S: Final = 30
# The margin is for machines whose clocks differ.
_NOTICE_LASTS_S: Final = 600


def _mark(market: str) -> str:
    return f"market-{market}"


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
        """Store durably."""

    @abstractmethod
    def exists(self, blob: str) -> bool: ...

    @abstractmethod
    def delete(self, blob: str) -> None:
        """It may be gone already."""

    def take(self, blob: str, synced: Path) -> None:
        """Store a finished upload, by copying it or by moving it."""
        with synced.open("rb") as file:
            self.write(blob, iter(partial(file.read, MIB), b""), synced.stat().st_size)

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

    def has_mark_of(self, market: str) -> bool:
        return self.exists(_mark(market))

    def require_of(self, market: str, *, may_be_new: bool) -> None:
        """Raise unless this is the place that has the market's files. An empty blob marks it as such."""
        if self.has_mark_of(market):
            return
        if not may_be_new:
            raise FormatError(
                f"this market's files are not in {self.name}. Put them there, or say where they are with --files. "
                f"If they are lost, make an empty file there named {_mark(market)}."
            )
        self.write(_mark(market), [], 0)

    @contextmanager
    def kept(self, market: str) -> Iterator[None]:
        """Ask the writer to delete no blob during the block, by leaving a notice among them and keeping it fresh."""
        notice, has_ended = f"readers-{market}/{os.urandom(6).hex()}", threading.Event()

        def renew() -> None:
            # One who may only read goes without, and may then find that a closed job's file has gone.
            with suppress(OSError, StoreError):
                if self.has_mark_of(market):
                    self.write(notice, [], 0)

        def keep_renewing() -> None:
            while not has_ended.wait(_RENEW_NOTICE_S):
                renew()

        renew()
        renewer = threading.Thread(target=keep_renewing, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            has_ended.set()
            renewer.join()
            with suppress(OSError, StoreError):
                self.delete(notice)

    def is_kept(self, market: str) -> bool:
        return any(time.time() - written < _NOTICE_LASTS_S for written in self._times_written(f"readers-{market}"))

    @abstractmethod
    def _times_written(self, folder: str) -> list[float]: ...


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

    def _times_written(self, folder: str) -> list[float]:
        times = []
        for path in (self._folder / folder).glob("*"):
            with suppress(FileNotFoundError):
                times.append(path.stat().st_mtime)
        return times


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
        # An empty blob has a row too.
        for piece in pieces if size else [b""]:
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

    @contextmanager
    def kept(self, market: str) -> Iterator[None]:
        """A reader's transaction keeps them."""
        yield

    def _times_written(self, folder: str) -> list[float]:
        return []

    def close(self) -> None:
        if self._connect is not None:
            database, self._database = self._database, None
            if database is not None:
                database.close()


def new_blob_name(sha256: bytes) -> str:
    return f"{sha256[:1].hex()}/{sha256.hex()}-{os.urandom(6).hex()}"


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
