"""Backing up and restoring. A backup is the market's tables in a SQLite file, whichever database they came from."""

import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Final

from piecework.local.atomic import sync_folder
from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import MIB
from piecework.store import schema
from piecework.store.database import Database, Write
from piecework.store.store import Store, connect

Progress = Callable[[int], None]

_WRITE_BYTES: Final = 8 * MIB


def backup(location: str, file: Path, on_progress: Progress = lambda _: None) -> int:
    """Copy the market as it is at one moment, while it serves. Returns the position of that moment."""
    taken = PieceworkError(f"{file} exists, and a backup overwrites nothing. Name a new file.")
    if os.path.lexists(file):
        raise taken
    with closing(Store.open(location)) as source, tempfile.TemporaryDirectory(".part", dir=file.parent) as folder:
        draft = Path(folder) / file.name
        with closing(connect(str(draft), create=True)) as target:
            position = _copy(source, target, on_progress)
            # This merges the WAL and, unlike closing, reports a full disk. The file then opens in a read-only folder.
            target.query("PRAGMA journal_mode = DELETE")
        if os.path.lexists(file):
            raise taken
        # `atomic_file` makes a hard link so as not to overwrite, and the drives that take backups often have none.
        draft.rename(file)
    sync_folder(file.parent)
    return position


def restore(file: Path, location: str, on_progress: Progress = lambda _: None) -> int:
    """Load a backup into a database that has no market. Returns the position that it stands at."""
    with closing(Store.open(str(file))) as source, closing(connect(location, create=True)) as target:
        if not target.try_lease():
            raise PieceworkError(f"a server is running on {target.name}. Restore into a new database.")
        if target.has_schema():
            unfinished = target.query("SELECT format FROM market") == [(schema.UNFINISHED,)]
            if not unfinished and target.query("SELECT position FROM log LIMIT 1"):
                raise PieceworkError(f"{target.name} holds a market, and a restore overwrites none. Name a new one.")
        return _copy(source, target, on_progress)


def _copy(source: Store, target: Database, on_progress: Progress) -> int:
    """`on_progress` gets the number of bytes copied so far."""
    Store(target).prepare()
    write, size, copied = Write(), 0, 0
    write.execute("UPDATE market SET format = ?", schema.UNFINISHED)
    tables = [table for table in schema.TABLES if table is not schema.MARKET]
    for table in tables:
        write.execute(f"DELETE FROM {table.name}")
    target.write(write)

    write = Write()
    with source.database.read_transaction():
        last = source.log.last()
        if last is None:
            raise PieceworkError(f"there is no market in {source.database.name}.")
        present = source.database.tables()
        for table in [table for table in tables if table.name in present]:
            for rows in source.database.pages(table):
                write.insert(table, rows)
                size += sum(len(value) if isinstance(value, bytes | str) else 8 for row in rows for value in row)
                if size >= _WRITE_BYTES:
                    target.write(write)
                    write, size, copied = Write(), 0, copied + size
                    on_progress(copied)
        (state,) = source.database.query("SELECT format, checkpoint, clock_ms FROM market")
    write.execute("UPDATE market SET format = ?, checkpoint = ?, clock_ms = ?", *state)
    target.write(write)
    return last[0]
