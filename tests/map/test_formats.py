"""Workbooks, Parquet and compressed files as input."""

import gzip
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter

from piecework.files.source import checked_rows
from piecework.files.text import Layout
from piecework.protocol.errors import PieceworkError

TABLE = [["id", "text"], [1, "Zoë"], [2, "two\nlines"]]
ROWS = [{"id": "1", "text": "Zoë"}, {"id": "2", "text": "two\nlines"}]
CSV = 'id,text\n1,Zoë\n2,"two\nlines"\n'.encode()


def read(path, **layout):
    with checked_rows(path, Layout(**layout)) as index:
        return [json.loads(input) for _, _, input, _ in index.pending()]


def keys(path):
    with checked_rows(path, Layout()) as index:
        return index.fingerprint()


@pytest.fixture
def workbook(tmp_path):
    def write(rows, at=(0, 0), then=lambda book, sheet: None):
        with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
            sheet = book.add_worksheet("Data")
            for number, row in enumerate(rows):
                sheet.write_row(at[0] + number, at[1], row)
            then(book, sheet)
        return tmp_path / "a.xlsx"

    return write


@pytest.fixture
def parquet(tmp_path):
    def write(columns):
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", row_group_size=300)
        return tmp_path / "a.parquet"

    return write


def test_a_table_is_the_same_work_as_a_workbook_as_csv_and_compressed(workbook, tmp_path):
    (tmp_path / "a.csv").write_bytes(CSV)
    (tmp_path / "A.CSV.GZ").write_bytes(gzip.compress(CSV[:9]) + gzip.compress(CSV[9:]))
    assert read(workbook(TABLE, at=(2, 3))) == read(tmp_path / "A.CSV.GZ") == ROWS
    assert keys(workbook(TABLE)) == keys(tmp_path / "a.csv") == keys(tmp_path / "A.CSV.GZ")


def test_cells_of_each_type_become_text(workbook):
    cells = [
        ("007", "@", "007"),
        (123456789012345, "General", "123456789012345"),
        (-0.1, "0%", "-0.1"),
        (True, "General", "TRUE"),
        (date(2030, 1, 2), "dd/mm/yy", "2030-01-02"),
        (datetime(2030, 1, 2, 3, 4, 5), "m/d/yy h:mm", "2030-01-02T03:04:05"),
        (time(9, 30), "h:mm", "09:30:00"),
        (timedelta(hours=36, seconds=1), "[h]:mm:ss", "36:00:01"),
    ]

    def fill(book, sheet):
        for row, (value, format, _) in enumerate(cells, 1):
            sheet.write(row, 0, value, book.add_format({"num_format": format}))
        sheet.write_formula(20, 0, "=1+1", None, 2)
        sheet.write_formula(21, 0, "=1/0", None, "#DIV/0!")

    assert [row["a"] for row in read(workbook([["a"]], then=fill))] == [text for *_, text in cells] + ["2", "#DIV/0!"]


def test_a_cell_that_is_merged_downwards_counts_in_each_row(workbook):
    rows = [["group", "item"], [None, "a"], [None, "b"], [None, "c"]]
    found = read(workbook(rows, at=(0, 1), then=lambda _, sheet: sheet.merge_range(1, 1, 2, 1, "g")))
    assert [row["group"] for row in found] == ["g", "g", ""]


def test_only_several_visible_sheets_with_cells_need_a_choice(workbook):
    def others(book, _):
        book.add_worksheet("Empty")
        (hidden := book.add_worksheet("Lists")).write(0, 0, "x")
        hidden.hide()

    assert read(workbook(TABLE, then=others)) == ROWS
    path = workbook(TABLE, then=lambda book, _: book.add_worksheet("Notes").write(0, 0, "x"))
    with pytest.raises(PieceworkError, match=r"'Data', 'Notes'.*--sheet"):
        read(path)
    with pytest.raises(PieceworkError, match="no sheet 'data'"):
        read(path, sheet="data")
    assert read(path, sheet="Data") == ROWS


def test_a_title_is_refused_with_the_row_of_the_header(workbook):
    path = workbook([["Report"], [], *TABLE], at=(1, 1))
    with pytest.raises(PieceworkError, match=r"a\.xlsx, row 2: 'Report' looks like a title.*--header-line 4"):
        read(path)
    assert read(path, header_line=4) == ROWS
    with pytest.raises(PieceworkError, match="'Report' looks like a title"):
        read(workbook([["Report"], [], ["text"], ["a"]], at=(0, 1)))


def test_parquet_keeps_types_and_leaves_out_the_row_numbers_of_pandas(parquet):
    row = {"n": 2**62 + 1, "x": 0.1, "no": None, "tags": [{"a": True}]}
    as_text = {"day": date(2030, 1, 2), "at": datetime(2030, 1, 2, 3, tzinfo=UTC), "price": Decimal("1.10")}
    path = parquet({name: [value] for name, value in (row | as_text | {"__index_level_0__": 5}).items()})
    assert read(path) == [row | {"day": "2030-01-02", "at": "2030-01-02T03:00:00Z", "price": "1.10"}]


def test_nanoseconds_in_parquet_are_exact_or_refused(parquet):
    at = pyarrow.timestamp("ns")
    columns = {
        "at": pyarrow.array([1000], at),
        "in": pyarrow.array([{"a": [0]}], pyarrow.struct({"a": pyarrow.list_(at)})),
    }
    assert read(parquet(columns)) == [{"at": "1970-01-01T00:00:00.000001", "in": {"a": ["1970-01-01T00:00:00"]}}]
    for fine in (at, pyarrow.time64("ns"), pyarrow.duration("ns")):
        with pytest.raises(PieceworkError, match=r"'at' .* finer than a microsecond"):
            read(parquet({"at": pyarrow.array([[1]], pyarrow.list_(fine))}))


def test_a_bad_value_in_parquet_is_named_by_its_row(parquet):
    with pytest.raises(PieceworkError, match=r"row 701: .*JSON has no nan at \['x'\]"):
        read(parquet({"x": [1.0] * 700 + [float("nan")]}))


@pytest.mark.parametrize(
    ("name", "content", "layout", "message"),
    [
        ("a.csv.gz", gzip.compress(CSV)[:-9], {}, "not a whole gzip file"),
        ("a.csv.gz", CSV, {}, "not a whole gzip file"),
        ("a.gz", gzip.compress(CSV), {}, "does not tell its format"),
        ("a.xlsx", CSV, {}, "cannot be read as a workbook"),
        ("a.xlsx", b"", {}, "cannot be read as a workbook"),
        ("a.xlsx.gz", CSV, {}, "gzip"),
        ("a.parquet", CSV, {}, "cannot be read as Parquet"),
        ("a.xlsx", b"", {"delimiter": ";"}, "--delimiter is for csv, tsv, not for xlsx"),
        ("a.csv", CSV, {"sheet": "Data"}, "--sheet is for xlsx"),
    ],
    ids=range(9),
)
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name, content, layout, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PieceworkError, match=message):
        read(tmp_path / name, **layout)
