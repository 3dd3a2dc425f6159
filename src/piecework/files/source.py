"""A file, a folder or stdin as the input of a run: where its results may go, and its rows, checked."""

import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from piecework.files.folder import folder_rows
from piecework.files.journal import holds_lines
from piecework.files.lines import encode_json, fingerprint, packed_row, with_plain_line_ends
from piecework.files.readers import format_of, read_rows
from piecework.files.row_index import Checked, RowIndex
from piecework.files.text import STDIN, BadRow, Layout
from piecework.protocol.attachments import has_parts
from piecework.protocol.errors import PieceworkError, Refused, UsageError

_NOT_WRITTEN = (".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".gz")


def require_output_fits(source: Path, layout: Layout, output: Path | None) -> None:
    """None is stdout."""
    if source.is_dir() and layout != Layout():
        raise UsageError("a folder's files are sent as they are, so the options for reading the input do not apply.")
    if output is None:
        return
    if source.is_dir():
        source, output = Path(os.path.realpath(source)), Path(os.path.realpath(output))
        if source.is_relative_to(output) or output.is_relative_to(source):
            raise UsageError(f"results in {output} would mix with the input in {source}. Give a folder beside it.")
    elif not output.parent.is_dir():
        raise UsageError(f"there is no folder {output.parent}. Make it, or give another -o.")
    elif output.suffix.lower() in _NOT_WRITTEN and not holds_lines(output):
        raise UsageError(
            f"`piecework map` writes no {output.suffix} files. Give -o a name that ends in .csv or .jsonl."
        )
    elif output.exists():
        if not output.is_file():
            raise UsageError(f"{output} is not a file. Give a file with -o, or leave -o out for stdout.")
        if os.path.samestat(os.fstat(sys.stdin.fileno()) if source == STDIN else source.stat(), output.stat()):
            raise UsageError(f"{output} is the input. Give another file with -o.")


@contextmanager
def checked_rows(source: Path, layout: Layout) -> Iterator[RowIndex]:
    """Read the whole input, so that a bad row is found before anything is paid for."""
    name = "stdin" if source == STDIN else source
    try:
        with closing(RowIndex()) as index:
            index.take_rows(folder_rows(source) if source.is_dir() else _file_rows(source, layout, index))
            if not index.rows:
                what = "files" if source.is_dir() else "rows"
                raise PieceworkError(f"{name} has no {what}. Nothing was posted or changed.")
            yield index
    except BadRow as error:
        place = "row" if format_of(source, layout) in ("xlsx", "parquet") else "line"
        raise PieceworkError(f"{name}, {place} {error.line}: {error.problem}\nNothing was posted.") from None
    except sqlite3.OperationalError as error:
        raise PieceworkError(
            f"cannot keep a temporary copy of the input: {error}. Make room, or set TMPDIR to a larger disk."
        ) from None


def _file_rows(path: Path, layout: Layout, index: RowIndex) -> Iterator[Checked]:
    def note_delimiter(delimiter: str) -> None:
        index.delimiter = ";" if delimiter == ";" else ","

    index.has_cells = format_of(path, layout) in ("csv", "tsv", "xlsx")
    for line, payload in read_rows(path, layout, note_delimiter):
        try:
            input = encode_json(payload)
            if index.has_cells and b"\\r" in input:
                # A table that is saved again with other line ends keeps its rows' keys, and is not paid for again.
                payload = with_plain_line_ends(payload)
            packed = packed_row(payload)
            yield fingerprint(packed), input, packed if has_parts(packed) else None
        except UnicodeEncodeError as error:
            raise BadRow(line, f"it holds {error.object[error.start]!r}, which is not a character.") from None
        except Refused as refusal:
            raise BadRow(line, str(refusal)) from None
