"""Backing up and restoring. A backup is the market's tables and files in one SQLite file, wherever they came from."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Final, NamedTuple

from piecework.local.atomic import sync_folder
from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import MIB
from piecework.store import schema
from piecework.store.blobs import BLOB_NAME, IN_DATABASE, Blobs, DatabaseBlobs, full_location, open_blobs
from piecework.store.database import Database, FormatError, Write
from piecework.store.files import FileTables, StoredFile
from piecework.store.store import Store, connect

Progress = Callable[[int], None]

_WRITE_BYTES: Final = 8 * MIB
_NOT_COPIED: Final = (schema.MARKET, schema.FILE_LOCATION, schema.FILE_CONTENTS, schema.DISCARDED_BLOBS)


class Copied(NamedTuple):
    """The position that the copy stands at, and the number of files that attachments name and the source lacked."""

    position: int
    lost_files: int


def backup(location: str, file: Path, on_progress: Progress = lambda _: None) -> Copied:
    """Copy the market as it is at one moment, while it serves."""
    taken = PieceworkError(f"{file} exists, and a backup overwrites nothing. Name a new file.")
    if os.path.lexists(file):
        raise taken
    with closing(Store.open(location)) as source, tempfile.TemporaryDirectory(".part", dir=file.parent) as folder:
        draft = Path(folder) / file.name
        with closing(connect(str(draft), create=True)) as target:
            copied = _copy(source, target, IN_DATABASE, on_progress)
            # This merges the WAL and, unlike closing, reports a full disk. The file then opens in a read-only folder.
            target.query("PRAGMA journal_mode = DELETE")
        if os.path.lexists(file):
            raise taken
        # `atomic_file` makes a hard link so as not to overwrite, and the drives that take backups often have none.
        draft.rename(file)
    sync_folder(file.parent)
    return copied


def restore(file: Path, location: str, on_progress: Progress = lambda _: None, files: str | None = None) -> Copied:
    """Load a backup into a database that has no market. `files` is a folder or a bucket, as for a server."""
    with closing(Store.open(str(file))) as source, closing(connect(location, create=True)) as target:
        if not target.try_lease():
            raise PieceworkError(f"a server is running on {target.name}. Restore into a new database.")
        if target.has_schema():
            unfinished = target.query("SELECT format FROM market") == [(schema.UNFINISHED,)]
            if not unfinished and target.query("SELECT position FROM log LIMIT 1"):
                raise PieceworkError(f"{target.name} holds a market, and a restore overwrites none. Name a new one.")
        return _copy(source, target, full_location(files) if files else "", on_progress)


def _copy(source: Store, target: Database, files: str, on_progress: Progress) -> Copied:
    """`files` is where the target keeps them. `on_progress` gets the number of bytes copied so far."""
    genesis = source.log.genesis()
    if genesis is None:
        raise PieceworkError(f"there is no market in {source.database.name}.")
    Store(target).prepare()
    write = Write()
    write.execute("UPDATE market SET format = ?", schema.UNFINISHED)
    for table in schema.TABLES:
        if table is not schema.MARKET:
            write.execute(f"DELETE FROM {table.name}")
    write.insert(schema.FILE_LOCATION, [(1, files)])
    target.write(write)
    copied = 0

    def count(size: int) -> None:
        nonlocal copied
        on_progress(copied := copied + size)

    blobs = open_blobs(FileTables(source.database).location(), source.database)
    with blobs.kept(genesis.id), ExitStack() as moment:
        moment.enter_context(source.database.read_transaction())
        last = source.log.last()
        assert last is not None
        (state,) = source.database.query("SELECT format, checkpoint, clock_ms FROM market")
        _copy_tables(source.database, target, count)
        if not isinstance(blobs, DatabaseBlobs):
            # The files may take hours, for which a transaction would keep the source's WAL growing.
            moment.close()
        lost = _copy_files(blobs, open_blobs(files, target), target, genesis.id, count)
    write = Write()
    write.execute("UPDATE market SET format = ?, checkpoint = ?, clock_ms = ?", *state)
    target.write(write)
    return Copied(last[0], lost)


def _copy_tables(source: Database, target: Database, count: Progress) -> None:
    write, size, present = Write(), 0, source.tables()
    for table in schema.TABLES:
        for rows in source.pages(table) if table.name in present and table not in _NOT_COPIED else ():
            write.insert(table, rows)
            size += sum(len(value) if isinstance(value, bytes | str) else 8 for row in rows for value in row)
            if size >= _WRITE_BYTES:
                target.write(write)
                count(size)
                write, size = Write(), 0
    target.write(write)


def _copy_files(source: Blobs, into: Blobs, target: Database, market: str, count: Progress) -> int:
    """Copy the files that the target's attachments name. Returns how many of them the source has lost."""
    write = Write()
    write.execute("DELETE FROM files WHERE NOT EXISTS (SELECT 1 FROM file_uses WHERE file_uses.name = files.name)")
    target.write(write)
    tables, lost = FileTables(target), 0
    if tables.has_any() or tables.location():
        into.require_of(market, may_be_new=True)

    def counted(file: StoredFile) -> Iterator[bytes]:
        for piece in source.pieces(file.blob, file.size):
            yield piece
            count(len(piece))

    for file in tables.each():
        if not BLOB_NAME.fullmatch(file.blob):
            raise FormatError(f"the source is damaged: {file.blob!r} cannot name a stored file.")
        if into.exists(file.blob):
            continue
        try:
            into.write(file.blob, counted(file), file.size)
        except FileNotFoundError:
            into.delete(file.blob)
            lost += 1
    return lost
