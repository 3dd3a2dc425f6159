"""CSV and TSV, and the header of any table: a row is an object, and its cells stay text."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Final

from piecework.files.text import LONGEST_ROW, BadRow, Layout, Row, Text
from piecework.protocol.errors import UsageError

_DELIMITERS: Final = ",;\t|"
SAMPLE_LINES: Final = 50
_EXCEL_DELIMITER: Final = re.compile(r'"?sep=(.)"?[\r\n]+')
_NUMBER_OR_DATE: Final = re.compile(r"[-+]?\d[\d.,:/-]*")
_LIKE_A_TITLE: Final = re.compile(r"^[#`]|: |\S+ \S+ \S+ \S+")
_TOTAL: Final = re.compile(r"(grand |sub)?total:?|sum:?", re.IGNORECASE)
_NO_VALUE: Final = re.compile(r"[-?.]*|#?n/?a|nan|null|none|nil|unknown|missing|tbd", re.IGNORECASE)
_IN_BRACKETS: Final = re.compile(r"\([^\d()]{1,8}\)|\[[^\d\[\]\"']{1,8}\]")
_IF_TITLE: Final = "If a title stands above the header, give the header's line with --header-line N."

Record = tuple[int, list[str]]


def table_rows(text: Text, layout: Layout, usual_delimiter: str, on_delimiter: Callable[[str], None]) -> Iterator[Row]:
    lines = iter(text)
    start = layout.header_line or 1
    sample = list(islice(lines, start - 1, start - 1 + SAMPLE_LINES))
    delimiter = _given_delimiter(layout)
    if sample and (declared := _EXCEL_DELIMITER.fullmatch(sample[0])):
        delimiter, sample[0] = delimiter or declared[1], "\n"
    table = _Table(layout, start)
    delimiter = delimiter or table.find_delimiter(sample, usual_delimiter)
    on_delimiter(delimiter)
    spaced = _has_header(layout) and "\t" not in (delimiter, usual_delimiter) and table.is_spaced(sample, delimiter)
    records = table.records(chain(sample, lines), delimiter, spaced=spaced)
    return named_rows(records, layout, table.records(sample, delimiter, strict=False), delimited=True)


def _has_header(layout: Layout) -> bool:
    return layout.columns is None or layout.header_line is not None


def named_rows(
    records: Iterator[Record], layout: Layout, sample: Iterable[Record], *, delimited: bool
) -> Iterator[Row]:
    """`records` begin at the header, if there is one. `sample` has the first of them again."""
    start = layout.header_line or 1
    or_quote = ", or put quotes around a cell that holds the delimiter" if delimited else ""
    if layout.header_line is None and layout.columns is None:
        records = _unless_total(records)
    if _has_header(layout):
        front = list(islice(records, 2))
        if not front:
            if layout.header_line is not None:
                raise BadRow(start, "there is no header on this line or after it. Check --header-line.")
            return
        if layout.header_line is None:
            _require_plain_header(*front)
            _require_no_title(list(sample), or_quote)
        (start, header), records = front[0], chain(front[1:], records)
    else:
        header = []
    names = [name.strip() for name in (header if layout.columns is None else layout.columns.split(","))]
    if layout.columns is None:
        records = _unless_second_header(records, start)
    elif len(header) == 1:
        # A row of one cell can equal its header by chance, and --columns says that it does.
        header = []
    yield from _objects(records, start, names, header, or_quote)


def _given_delimiter(layout: Layout) -> str | None:
    delimiter = "\t" if layout.delimiter in ("tab", "\\t") else layout.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise UsageError(f"--delimiter is one character other than a quote, or the word tab, not {delimiter!r}.")
    return delimiter


class _Table:
    def __init__(self, layout: Layout, first_line: int) -> None:
        self._first_line = first_line
        self._no_quotes = layout.no_quotes

    def records(
        self, lines: Iterable[str], delimiter: str, *, strict: bool = True, spaced: bool = False
    ) -> Iterator[Record]:
        """The rows that hold anything, each with the line on which it starts."""
        csv.field_size_limit(LONGEST_ROW)
        quoting: Final = csv.QUOTE_NONE if self._no_quotes else csv.QUOTE_MINIMAL
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=strict, skipinitialspace=spaced)
        line = self._first_line
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield line, cells
                line = self._first_line + reader.line_num
        except csv.Error as error:
            raise BadRow(
                line,
                f"a quoted cell does not end where it should ({error}). Write a quote inside a cell as two quotes. "
                "If quotes mean nothing in this file, give --no-quotes.",
            ) from None

    def find_delimiter(self, sample: list[str], usual: str) -> str:
        """The one delimiter that splits the first row. Where that leaves a doubt, the user has to say."""
        rows = {mark: list(self.records(sample, mark, strict=False)) for mark in _DELIMITERS}
        if not all(rows.values()):
            return next(mark for mark in rows if not rows[mark])
        widths = {mark: [len(cells) for _, cells in rows[mark]] for mark in rows}
        line = rows[usual][0][0]
        splitting = [mark for mark in rows if widths[mark][0] > 1 and self._quotes_fit(sample, mark)]
        even = [mark for mark in splitting if len(set(widths[mark])) == 1]
        if usual == "\t" and usual in splitting:
            return usual
        if len(candidates := even or splitting) > 1:
            either = " or ".join(map(repr, candidates))
            raise BadRow(line, f"the cells could be separated by {either}. Say which with --delimiter.")
        chosen = candidates[0] if candidates else usual
        if not even:
            for mark in _DELIMITERS.replace(chosen, ""):
                if widths[mark][0] == 1 and sum(width > 1 for width in widths[mark]) * 2 >= len(widths[mark]):
                    raise BadRow(
                        line,
                        f"this line has no {mark!r}, but most lines below it do. {_IF_TITLE} "
                        "If not, give the file's --delimiter.",
                    )
        if usual == "\t" and chosen != usual:
            raise BadRow(line, f"this line has no tab, but it has {chosen!r}. Give the file's --delimiter. {_IF_TITLE}")
        return chosen

    def is_spaced(self, sample: list[str], delimiter: str) -> bool:
        """Whether the header is typed like `a, b, c`, so that a space belongs to the delimiter."""
        _, cells = next(self.records(sample, delimiter, strict=False), (0, []))
        return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])

    def _quotes_fit(self, sample: list[str], delimiter: str) -> bool:
        with suppress(BadRow):
            return bool(next(self.records(sample, delimiter)))
        return False


def _require_plain_header(header: Record, first: Record | None = None) -> None:
    line, names = header
    confirm = f"If it is the header, give --header-line {line}."
    if value := next((name for name in names if _NUMBER_OR_DATE.fullmatch(name.strip())), None):
        raise BadRow(
            line,
            f"{value!r} looks like data, not a column's name. If the file has no header, name its columns with "
            f"--columns A,B. {confirm} {_IF_TITLE}",
        )
    # In a table of one column, nothing else gives a title away.
    if len(names) == 1 and (_LIKE_A_TITLE.search(names[0]) or (first is not None and first[0] > line + 1)):
        raise BadRow(line, f"{names[0][:60]!r} looks like a title, not a column's name. {confirm} {_IF_TITLE}")


def _require_no_title(sample: list[Record], or_quote: str) -> None:
    """A title fills fewer columns than the table below it."""
    widths = [max(at for at, cell in enumerate(cells, 1) if cell.strip()) for _, cells in sample]
    if sum(width > widths[0] for width in widths) * 2 >= len(widths):
        (line, cells), header = sample[0], sample[widths.index(max(widths))][0]
        raise BadRow(
            line,
            f"{cells[widths[0] - 1][:60]!r} looks like a title above the header, since most lines below it have more "
            f"cells. If line {header} is the header, give --header-line {header}. If this line is, name every column"
            f"{or_quote}.",
        )


def _unless_total(records: Iterator[Record]) -> Iterator[Record]:
    record = header = next(records, None)
    if header is not None:
        yield header
        for record in records:
            yield record
    if header and record and record is not header and "" in record[1] and _TOTAL.fullmatch(record[1][0]):
        raise BadRow(
            record[0],
            f"the last row looks like a total, not a piece of work. Remove it, or give --header-line {header[0]} "
            "to take every row below the header.",
        )


def _unless_second_header(records: Iterator[Record], header_line: int) -> Iterator[Record]:
    """Units stand where the first row should, and so does the real header when a title was taken for it."""
    front = []
    for record in islice(records, SAMPLE_LINES):
        front.append(record)
        yield record
    if front and (label := _label([[cell.strip() for cell in cells] for _, cells in front])):
        line = front[0][0]
        raise BadRow(
            line,
            f"{label[:40]!r} looks like a unit or a column's name, unlike the cells below it. If this line holds "
            f"units, remove it. If it is the header, give --header-line {line}. If it is data, give --header-line "
            f"{header_line} and name the columns with --columns A,B.",
        )
    yield from records


def _label(rows: list[list[str]]) -> str | None:
    """In a first row without numbers: a word above nothing but numbers, or brackets above none."""
    if any(map(_NUMBER_OR_DATE.fullmatch, rows[0])):
        return None
    all_in_brackets = all(_IN_BRACKETS.fullmatch(cell) for cell in rows[0] if cell) and len(rows[0]) > 1
    for top, below in zip(rows[0], zip(*rows[1:], strict=False), strict=False):
        values = [cell for cell in below if not _NO_VALUE.fullmatch(cell)]
        if not values or _NO_VALUE.fullmatch(top) or any(map(str.isdigit, top)):
            continue
        if len(values) > 1 and all(map(_NUMBER_OR_DATE.fullmatch, values)):
            return top
        if all_in_brackets and not any(map(_IN_BRACKETS.fullmatch, values)):
            return top
    return None


def _if_row_numbers(header_line: int) -> str:
    return (
        "If these are pandas' row numbers, save the table with index=False. To keep the column, name it in the file, "
        f"or name every column with --header-line {header_line} --columns A,B."
    )


def _objects(
    records: Iterable[Record], header_line: int, names: list[str], header: list[str], or_quote: str
) -> Iterator[Row]:
    # A spreadsheet pads its rows to the last column that was ever used.
    while names and not names[-1]:
        names.pop()
    for name, count in Counter(names).items():
        if name and count > 1:
            raise BadRow(header_line, f"{count} columns are named {name!r}. Rename them, so that none is lost.")
    width, unnamed = len(names), [at for at, name in enumerate(names) if not name]
    for line, cells in records:
        if len(cells) < width:
            raise BadRow(
                line, f"the row has {len(cells)} of the {width} cells that line {header_line} names. {_IF_TITLE}"
            )
        if len(cells) > width or unnamed:
            for at in chain(unnamed, range(width, len(cells))):
                if cells[at].strip():
                    way_out = _if_row_numbers(header_line) if at == 0 else f"Name it{or_quote}."
                    raise BadRow(
                        line,
                        f"cell {at + 1} holds {cells[at][:40]!r}, but line {header_line} has no name for that column. "
                        f"{way_out} {_IF_TITLE}",
                    )
        if cells == header:
            if_data = f" If it is data, give --header-line {header_line} --columns NAME." * (len(header) == 1)
            raise BadRow(
                line, f"the header is repeated here, as when two files were joined. Remove this line.{if_data}"
            )
        row = dict(zip(names, cells, strict=False))
        row.pop("", None)
        yield line, row
