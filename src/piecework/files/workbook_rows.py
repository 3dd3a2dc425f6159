"""A sheet of a workbook. Cells become text, so a table gives the same rows as it does when saved as CSV."""

from collections.abc import Iterator, Sequence
from datetime import date, time, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import Final
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from piecework.files.sheet_xml import HiddenFacts, Place, cell_name, hidden_facts
from piecework.files.table_rows import SAMPLE_LINES, Record, named_rows
from piecework.files.text import BadRow, Layout, Row, open_bytes
from piecework.protocol.errors import PieceworkError, UsageError

_EXACT_INTEGERS: Final = 2**53
_LARGEST_ID: Final = 2**64


def workbook_rows(path: Path, layout: Layout) -> Iterator[Row]:
    try:
        with open_bytes(path) as file, CalamineWorkbook.from_filelike(file) as book:
            sheet = _chosen_sheet(book, layout.sheet)
            if sheet is None:
                return
            has_times = sheet.height > 0 and any(time in map(type, values) for values in sheet.iter_rows())
            facts = hidden_facts(file, sheet.name, has_times=has_times)
    except (CalamineError, BadZipFile, ParseError, KeyError, ValueError) as error:
        raise PieceworkError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx, with no password, or as CSV."
        ) from None
    first_row = (layout.header_line or 1) - 1
    if place := next((place for place in facts.uncalculated if place[0] >= first_row), None):
        raise _bad_cell(
            place,
            "has a formula whose value was never worked out, as when a library wrote the file. Recalculate and save "
            "the file in a spreadsheet, or write values instead of formulas.",
        )
    records = _records(sheet, facts, first_row)
    sample = list(islice(records, SAMPLE_LINES))
    yield from named_rows(chain(sample, records), layout, sample, delimited=False)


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


def _records(sheet: CalamineSheet, facts: HiddenFacts, first_row: int) -> Iterator[Record]:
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
        for column, text in facts.untrimmed.get(row, {}).items():
            if 0 <= column - margin < len(cells):
                cells[column - margin] = text
        for column in range(len(cells) if last_rows else 0):
            if (row, column) in last_rows:
                merged[column] = last_rows[row, column], cells[column]
            elif column in merged and row <= merged[column][0]:
                cells[column] = merged[column][1]
        if row >= first_row:
            _require_exact(values, row, margin, facts)
            yield row + 1, cells


def _require_exact(values: Sequence[object], row: int, margin: int, facts: HiddenFacts) -> None:
    for column, value in enumerate(values, margin):
        if type(value) is float and abs(value) >= _EXACT_INTEGERS and not _is_magnitude(value):
            raise _bad_cell(
                (row, column),
                f"holds {value!r}, a number so long that a workbook may have lost its last digits. Write the column "
                "again as text, from its source, or export the source as CSV.",
            )
        # Libraries count the days before the calendar's start differently, so the date cannot be worked out.
        if type(value) is time and (row, column) in facts.not_times:
            raise _bad_cell(
                (row, column),
                "holds a date before the workbook's calendar begins (1900 or 1904), or a negative time. Write it as "
                "text, such as 1850-03-04. If it is a time of day or a duration, format it as one.",
            )


def _is_magnitude(value: float) -> bool:
    """Such as 6.022e+23: too large for a 64-bit id, and with too few digits for a longer id that was rounded."""
    return abs(value) > _LARGEST_ID and float(f"{value:.10g}") == value


def _bad_cell(place: Place, problem: str) -> BadRow:
    return BadRow(place[0] + 1, f"cell {cell_name(place)} {problem}")


def _as_text(value: object) -> str:
    match value:
        case str():
            return value
        case bool():
            return str(value).upper()
        case float() if value.is_integer() and abs(value) < _EXACT_INTEGERS:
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
