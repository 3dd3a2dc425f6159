"""Which reader a file needs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Final

from piecework.files.json_rows import json_array, json_lines
from piecework.files.table_rows import table_rows
from piecework.files.text import STDIN, BadRow, Format, Layout, Row, Text, open_text
from piecework.protocol.errors import UsageError

_FORMATS: Final[dict[str, Format]] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".txt": "lines",
}


def _format(path: Path, layout: Layout) -> Format | None:
    return layout.format or ("jsonl" if path == STDIN else _FORMATS.get(path.suffix.lower()))


def is_table(path: Path, layout: Layout) -> bool:
    return _format(path, layout) in ("csv", "tsv") and (path == STDIN or not path.is_dir())


def read_rows(path: Path, layout: Layout) -> Iterator[Row]:
    """The rows of a file or of stdin. Raises `BadRow` at the first that is wrong or could be read in two ways."""
    format = _format(path, layout)
    if format is None:
        path.stat()
        raise UsageError(
            f"the name of {path} does not tell its format. Give --format jsonl, json, csv, tsv or lines. "
            "Save a spreadsheet as CSV first."
        )
    if format not in ("csv", "tsv") and layout != Layout(format=layout.format, encoding=layout.encoding):
        raise UsageError(f"--delimiter, --header-line, --columns and --no-quotes are for csv and tsv, not {format}.")
    with open_text(path, layout.encoding, keep_line_ends=format in ("csv", "tsv")) as text:
        match format:
            case "csv" | "tsv":
                yield from table_rows(text, layout, "," if format == "csv" else "\t")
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
