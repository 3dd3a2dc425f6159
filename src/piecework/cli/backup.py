"""`piecework backup`, `restore` and `compact`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.filesize import decimal
from rich.progress import FileSizeColumn, Progress, SpinnerColumn

from piecework.cli.database import database_location
from piecework.cli.output import say
from piecework.protocol.errors import PieceworkError
from piecework.store import compaction, transfer

Database = Annotated[str | None, Parameter(metavar="PATH|URL")]


def backup(file: Path, /, *, db: Database = None) -> None:
    """Copy a market to a file, as it is at one moment. It can go on serving.

    The copy holds every payload, result and stored file, and no key. Back up the keys apart.

    Parameters
    ----------
    file
        A new file.
    db
        The market's database. Default: PIECEWORK_DB, then market.db in PIECEWORK_HOME.
    """
    with _progress() as on_progress:
        position, lost_files = transfer.backup(database_location(db), file, on_progress)
    say(f"Backed up {position:,} entries to {file}. Check it with: piecework audit {file}")
    _require_none(lost_files)


def restore(file: Path, /, *, db: Database = None, files: Database = None) -> None:
    """Load a backup into a database that has no market yet, on SQLite or PostgreSQL.

    Parameters
    ----------
    file
        What `piecework backup` wrote.
    db
        Where it goes. Default: PIECEWORK_DB, then market.db in PIECEWORK_HOME.
    files
        Where its stored files go, as for `serve`.
    """
    with _progress() as on_progress:
        position, lost_files = transfer.restore(file, database_location(db), on_progress, files)
    say(f"Restored {position:,} entries. Serve it with the market's node key, and never beside the original.")
    _require_none(lost_files)


def compact(*, db: Database = None) -> None:
    """Give back the disk space that closed jobs took. Stop the server and its standbys first.

    It needs room for a second copy of what remains. Stopping it half way loses nothing.

    Parameters
    ----------
    db
        The market's database. Default: PIECEWORK_DB, then market.db in PIECEWORK_HOME.
    """
    before, after = compaction.compact(database_location(db))
    say(f"The database took {decimal(before)}, and now takes {decimal(after)}.")


def _require_none(lost_files: int) -> None:
    if lost_files:
        raise PieceworkError(
            f"the copy lacks {lost_files:,} of the stored files, which were missing at its source. "
            "All else is in it. `piecework audit` names a job that has lost one."
        )


@contextmanager
def _progress() -> Iterator[transfer.Progress]:
    console = Console(stderr=True)
    columns = (SpinnerColumn(), "Copied", FileSizeColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=None)
        yield lambda size: progress.update(task, completed=size)
