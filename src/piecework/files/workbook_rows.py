"""A sheet of a workbook. Cells become text, so a table gives the same rows as it does when saved as CSV."""

from collections.abc import Iterator, Sequence
from datetime import date, time, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Final

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from piecework.files.table_rows import SAMPLE_LINES, Record, named_rows
from piecework.files.text import Layout, Row, open_bytes
from piecework.protocol.errors import PieceworkError, UsageError

_EXACT_INTEGERS: Final = 2**53


def workbook_rows(path: Path, layout: Layout) -> Iterator[Row]:
    try:
        with open_bytes(path) as file, CalamineWorkbook.from_filelike(file) as book:
            sheet = _chosen_sheet(book, layout.sheet)
    except CalamineError as error:
        raise PieceworkError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx, with no password, or as CSV."
        ) from None
    if sheet is not None:
        records = (record for record in _records(sheet) if record[0] >= (layout.header_line or 1))
        sample = list(islice(records, SAMPLE_LINES))
        yield from named_rows(chain(sample, records), layout, sample)


def _chosen_sheet(book: CalamineWorkbook, name: str | None) -> CalamineSheet | None:
    """Without a name, the one visible sheet that holds anything."""
    if name is not None:
        if name not in book.sheet_names:
            raise UsageError(f"the workbook has no sheet {name!r}. It has {', '.join(map(repr, book.sheet_names))}.")
        return book.get_sheet_by_name(name, load_merged_cells=True)
    visible = (
        book.get_sheet_by_name(each.name, load_merged_cells=True)
        for each in book.sheets_metadata
        if each.typ == SheetTypeEnum.WorkSheet and each.visible == SheetVisibleEnum.Visible
    )
    filled = (sheet for sheet in visible if sheet.height)
    first = next(filled, None)
    if first is not None and (others := [sheet.name for sheet in filled]):
        names = ", ".join(map(repr, [first.name, *others]))
        raise UsageError(f"the workbook has several sheets: {names}. Say which holds the rows, with --sheet NAME.")
    return first


def _records(sheet: CalamineSheet) -> Iterator[Record]:
    """The rows that hold anything, with their numbers. A cell that is merged downwards counts in each of its rows."""
    margin = sheet.start[1] if sheet.start else 0
    last_rows = {(row, left - margin): end for (row, left), (end, _) in sheet.merged_cell_ranges if end > row}
    # By column: the last row of the merged cell that is open there, and its text.
    merged: dict[int, tuple[int, str]] = {}
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for row, values in enumerate(rows):
        cells = list(map(_as_text, values))
        if not "".join(cells).strip():
            continue
        for column in range(len(cells) if last_rows else 0):
            if (row, column) in last_rows:
                merged[column] = last_rows[row, column], cells[column]
            elif column in merged and row <= merged[column][0]:
                cells[column] = merged[column][1]
        yield row + 1, cells


def _as_text(value: object) -> str:
    match value:
        case str():
            return value
        case bool():
            return str(value).upper()
        case float() if value.is_integer() and abs(value) <= _EXACT_INTEGERS:
            return str(int(value))
        case date() | time():
            return value.isoformat()
        case timedelta():
            minutes, ms = divmod(round(abs(value) / timedelta(milliseconds=1)), 60_000)
            clock = f"{minutes // 60}:{minutes % 60:02}:{ms / 1000:06.3f}".removesuffix(".000")
            return "-" * (value < timedelta()) + clock
        case CellError():
            return value.value
    return repr(value)
