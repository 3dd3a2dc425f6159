"""Workbooks, Parquet and compressed files as input."""

import gzip
import json
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter

from piecework.files import sheet_xml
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


def edited(path, *changes):
    """The workbook with its XML as another program writes it."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    for old, new in changes:
        assert any(old in text for text in parts.values())
        parts = {name: text.replace(old, new) for name, text in parts.items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return path


def formatted(value, format):
    return lambda book, sheet: sheet.write(1, 1, value, book.add_format({"num_format": format}))


def range_index(name, start, stop, step=1):
    index = {"kind": "range", "name": name, "start": start, "stop": stop, "step": step}
    return {"pandas": json.dumps({"index_columns": [index]})}


def extension(name, storage):
    return pyarrow.field("x", storage, metadata={"ARROW:extension:name": name, "ARROW:extension:metadata": "{}"})


@pytest.fixture
def parquet(tmp_path):
    def write(columns, **options):
        pyarrow.parquet.write_table(pyarrow.table(columns, **options), tmp_path / "a.parquet", row_group_size=300)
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


@pytest.mark.parametrize(
    ("serial", "format"),
    [(-18198, "yyyy-mm-dd"), (-18197.75, "yyyy-mm-dd hh:mm:ss"), (0, 14), (0.25, "d/m/yy h:mm"), (-0.25, "h:mm")],
)
def test_a_date_before_the_calendar_is_not_taken_for_a_time(workbook, serial, format):
    with pytest.raises(PieceworkError, match=r"row 2: cell B2 holds a date before .* as text"):
        read(workbook([["a"]], at=(0, 1), then=formatted(serial, format)))


@pytest.mark.parametrize(
    ("value", "format", "text"),
    [
        (1, "yyyy-mm-dd", "1900-01-01"),
        (0, "h:mm", "00:00:00"),
        (0.25, '[Red]h:mm "daily"', "06:00:00"),
        (-0.25, "[h]:mm", "-6:00:00"),
        (2**53 - 1, "0", "9007199254740991"),
        (6.022e23, "General", "6.022e+23"),
    ],
)
def test_values_next_to_those_that_are_refused_arrive(workbook, value, format, text):
    assert read(workbook([["a"]], at=(0, 1), then=formatted(value, format))) == [{"a": text}]


@pytest.mark.parametrize("number", [2**53 + 1, 10**16, -(10**16) - 1, 12345678901234567890, 9400111899223197428490])
def test_a_number_that_may_have_lost_digits_is_refused(workbook, number):
    with pytest.raises(PieceworkError, match=r"row 2: cell AB2 holds .* lost its last digits.* as text"):
        read(workbook([["a", "id"], ["x", number]], at=(0, 26)))


@pytest.mark.parametrize("value", ["<v />", "<v></v>", "", "<v>0</v>"])
@pytest.mark.parametrize("rows", [[["a", "b"], ["x", "=1+1"]], [["a", "b"], [None, "=1+1"]], [["a"], ["x", "=1+1"]]])
def test_a_formula_that_was_never_worked_out_is_refused(workbook, rows, value):
    with pytest.raises(PieceworkError, match=r"row 3: cell AA3 has a formula .* save the file in a spreadsheet"):
        read(edited(workbook(rows, at=(1, 25)), ("<v>0</v></c></row>", value + "</c></row>")))


def test_a_formula_is_found_wherever_a_chunk_ends_and_without_its_place(workbook, monkeypatch):
    unplaced = [(f' r="{place}"', "") for place in ("1", "2", "A1", "B1", "A2", "B2")]
    path = edited(workbook([["a", "b"], ["x", "=1+1"]]), *unplaced)
    monkeypatch.setattr(sheet_xml, "_CHUNK_BYTES", 1)
    with pytest.raises(PieceworkError, match="cell B2 has a formula"):
        read(path)


def test_a_spreadsheet_may_save_zero_or_empty_text_for_a_formula(workbook):
    empty_text = ('><f>""</f><v>0</v>', ' t="str"><f>""</f><v></v>')
    path = edited(workbook([["a", "b"], ["=1-1", '=""']]), empty_text, (' fullCalcOnLoad="1"', ""))
    assert read(path) == [{"a": "0", "b": ""}]


def test_cells_outside_the_table_are_not_refused(workbook):
    path = workbook([["=TODAY()", 10**16], *TABLE], then=lambda book, _: book.add_worksheet("Sums").write(0, 0, "=1"))
    assert read(path, sheet="Data", header_line=2) == ROWS


@pytest.mark.parametrize("text", ["   ", "\t", "\n", " a", "a\r "])
def test_spaces_in_a_cell_arrive_without_the_mark_that_keeps_them(workbook, text):
    path = workbook([["a", "b"], ["x", text], [" ", " "]], at=(1, 1))
    assert read(path) == read(edited(path, (' xml:space="preserve"', ""))) == [{"a": "x", "b": text}]


@pytest.mark.parametrize(
    ("xml", "text"), [("<t>  </t>", "  "), ("<r><t>a</t></r><r><t> </t></r><r><t>b</t></r>", "a b")]
)
def test_spaces_arrive_from_text_that_is_stored_in_its_cell(workbook, xml, text):
    path = edited(workbook([["a", "b"], ["x", 77]]), ("><v>77</v>", f' t="inlineStr"><is>{xml}</is>'))
    assert read(path) == [{"a": "x", "b": text}]


def test_a_column_with_no_name_is_refused_with_advice_that_fits_a_workbook(workbook):
    path = workbook([[None, "t"], [0, "a"]])
    with pytest.raises(PieceworkError, match=r"row 2: .*index=False.*--header-line 1 --columns A,B"):
        read(path)
    assert read(path, header_line=1, columns="n,t") == [{"n": "0", "t": "a"}]
    with pytest.raises(PieceworkError, match=r"Name it\. "):
        read(workbook([["a", None, "b"], ["x", "y", "z"]]))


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


@pytest.mark.parametrize("ids", [range(101, 801), range(3), range(9, 0, -3)])
def test_a_named_range_index_is_the_same_work_as_a_stored_one(parquet, ids):
    texts = {"t": [f"text {id}" for id in ids]}
    stored = keys(parquet(texts | {"id": list(ids)}))
    path = parquet(texts, metadata=range_index("id", ids.start, ids.stop, ids.step))
    assert [list(row.items()) for row in read(path)] == [[("t", f"text {id}"), ("id", id)] for id in ids]
    assert keys(path) == stored


def test_a_range_index_may_be_the_only_column_or_have_a_number_as_its_name(parquet):
    assert read(parquet({}, metadata=range_index("id", 5, 7))) == [{"id": 5}, {"id": 6}]
    assert read(parquet({"t": ["a"]}, metadata=range_index(0, 5, 6))) == [{"t": "a", "0": 5}]


@pytest.mark.parametrize("name", [None, "t", "__index_level_0__"])
@pytest.mark.parametrize("stop", [7, 99])
def test_a_range_index_without_a_name_of_its_own_is_left_out(parquet, name, stop):
    assert read(parquet({"t": ["a", "b"]}, metadata=range_index(name, 5, stop))) == [{"t": "a"}, {"t": "b"}]


@pytest.mark.parametrize("stop", [1, 3])
def test_a_range_index_of_another_length_than_the_table_is_refused(parquet, stop):
    with pytest.raises(PieceworkError, match=rf"has 2 rows.* 'id' is for {stop}.*reset_index"):
        read(parquet({"t": ["a", "b"]}, metadata=range_index("id", 0, stop)))


PERIOD = extension("pandas.period", pyarrow.int64())
ENDS = pyarrow.struct({"left": pyarrow.int64(), "right": pyarrow.int64()})


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (PERIOD, 720, r"pandas\.period.*astype\(str\)"),
        (PERIOD.with_name("__index_level_0__"), 720, r"pandas\.period"),
        (pyarrow.field("in", pyarrow.struct({"a": pyarrow.list_(PERIOD)})), {"a": [720]}, r"pandas\.period"),
        (extension("pandas.interval", ENDS), {"left": 0, "right": 1}, r"pandas\.interval.*two columns"),
        (extension("shop.money", pyarrow.int64()), 1, r"shop\.money.*as text"),
        (pyarrow.field("x", pyarrow.fixed_shape_tensor(pyarrow.int8(), [2, 2])), [1, 2, 3, 4], ".*nested lists"),
    ],
)
def test_a_type_whose_stored_values_mean_something_else_is_refused(parquet, field, value, message):
    with pytest.raises(PieceworkError, match=f"column '{field.name}' .* has the type {message}"):
        read(parquet({field.name: [value]}, schema=pyarrow.schema([field])))


def test_extension_types_that_lose_nothing_arrive(parquet):
    # pyarrow 18, the lowest that is supported, has no type for JSON.
    json_type = getattr(pyarrow, "json_", pyarrow.string)()
    columns = {
        "id": pyarrow.array([UUID(int=1).bytes], pyarrow.uuid()),
        "yes": pyarrow.array([1], pyarrow.int8()).cast(pyarrow.bool8()),
        "json": pyarrow.array(["[1]"], json_type),
        "vector": pyarrow.array([[1, 2]], pyarrow.fixed_shape_tensor(pyarrow.int8(), [2])),
    }
    assert read(parquet(columns)) == [{"id": str(UUID(int=1)), "yes": True, "json": "[1]", "vector": [1, 2]}]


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
