"""Which reader a file needs."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

from piecework.files.json_rows import json_array, json_lines
from piecework.files.parquet_rows import parquet_rows
from piecework.files.table_rows import table_rows
from piecework.files.text import STDIN, BadRow, Format, Layout, Row, Text, is_compressed, open_text
from piecework.protocol.errors import UsageError

_FORMATS: Final[dict[str, Format]] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".txt": "lines",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".parquet": "parquet",
}
_TEXT: Final = ("jsonl", "json", "csv", "tsv", "lines")
_FORMATS_OF_OPTION: Final = {
    "encoding": _TEXT,
    "delimiter": ("csv", "tsv"),
    "no_quotes": ("csv", "tsv"),
    "header_line": ("csv", "tsv", "xlsx"),
    "columns": ("csv", "tsv", "xlsx"),
    "sheet": ("xlsx",),
}


def format_of(path: Path, layout: Layout) -> Format | None:
    name = Path(path.stem) if is_compressed(path) else path
    return layout.format or ("jsonl" if path == STDIN else _FORMATS.get(name.suffix.lower()))


def is_table(path: Path, layout: Layout) -> bool:
    return format_of(path, layout) in ("csv", "tsv", "xlsx", "parquet") and (path == STDIN or not path.is_dir())


def read_rows(path: Path, layout: Layout, on_delimiter: Callable[[str], None] = lambda _: None) -> Iterator[Row]:
    """The rows of a file or of stdin. Raises `BadRow` at the first that is wrong or could be read in two ways."""
    format = format_of(path, layout)
    if format is None:
        path.stat()
        raise UsageError(
            f"the name of {path} does not tell its format. Give --format jsonl, json, csv, tsv, lines, xlsx or "
            "parquet. Save any other spreadsheet as .xlsx or CSV first."
        )
    for option, formats in _FORMATS_OF_OPTION.items():
        if format not in formats and getattr(layout, option) != getattr(Layout(), option):
            raise UsageError(f"--{option.replace('_', '-')} is for {', '.join(formats)}, not for {format}.")
    if format in _TEXT:
        return _text_rows(path, layout, format, on_delimiter)
    if not stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode if path == STDIN else path.stat().st_mode):
        raise UsageError(f"{format} cannot be read from a pipe. Save it to a file, and give the file's name.")
    if format == "parquet":
        return parquet_rows(path)
    # Only those who read a workbook wait for its library to load.
    from piecework.files.workbook_rows import workbook_rows

    return workbook_rows(path, layout)


def _text_rows(path: Path, layout: Layout, format: Format, on_delimiter: Callable[[str], None]) -> Iterator[Row]:
    with open_text(path, layout.encoding, keep_line_ends=format in ("csv", "tsv")) as text:
        match format:
            case "csv" | "tsv":
                yield from table_rows(text, layout, "," if format == "csv" else "\t", on_delimiter)
            case "json":
                yield from json_array(text)
            case "jsonl":
                yield from json_lines(text) if layout.format else _unless_one_array(json_lines(text))
            case "lines":
                yield from _lines(text) if layout.format else _unless_table(_lines(text))


def _lines(text: Text) -> Iterator[Row]:
    return ((number, line.removesuffix("\n")) for number, line in enumerate(text, 1) if line.strip())


def _unless_one_array(rows: Iterator[Row]) -> Iterator[Row]:
    count, row = 0, (0, None)
    for row in rows:
        count += 1
        yield row
    if count == 1 and isinstance(row[1], list):
        raise BadRow(
            row[0], "the input is one array. Give --format json for a job per element, or --format jsonl for one job."
        )


def _unless_table(rows: Iterator[Row]) -> Iterator[Row]:
    """Spreadsheets save tab-separated tables as .txt."""
    count = with_tabs = 0
    for row in rows:
        count += 1
        with_tabs += "\t" in row[1].strip()
        yield row
    if count > 1 and with_tabs * 2 > count:
        raise BadRow(1, "most lines hold a tab. Give --format tsv if this is a table, or --format lines if it is not.")
