import json
import random

import pytest

from piecework.files import json_rows
from piecework.files.readers import read_rows
from piecework.files.text import Layout
from piecework.protocol.errors import PieceworkError

ROWS = [{"id": "007", "text": 'Zoë said "hi", twice'}, {"id": "2", "text": "two\nlines"}]
CSV = 'id,text\n007,"Zoë said ""hi"", twice"\n2,"two\nlines"\n'
SEMICOLONS = 'id;text\n007;"Zoë said ""hi"", twice"\n2;"two\nlines"\n'


def ending_rows_with(line_end):
    return CSV.replace("\n", line_end).replace(f"two{line_end}", "two\n")


@pytest.fixture
def read(tmp_path):
    def read(name, content, **layout):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [row for _, row in read_rows(tmp_path / name, Layout(**layout))]

    return read


@pytest.mark.parametrize(
    ("name", "content", "layout"),
    [
        ("a.csv", CSV, {}),
        ("A.CSV", "\ufeff" + ending_rows_with("\r\n"), {}),
        ("a.csv", ending_rows_with("\r"), {}),
        ("a.csv", "sep=,\r\n" + ending_rows_with("\r\n"), {}),
        ("a.csv", CSV + "\x1a", {}),
        ("a.csv", ending_rows_with("\r\n") + "\x1a\r\n", {}),
        ("a.csv", CSV.rstrip() + "\x1a\x1a", {}),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS)) + "\n\x1a", {}),
        ("a.json", json.dumps(ROWS) + "\r\n\x1a", {}),
        ("a.csv", SEMICOLONS, {}),
        ("a.csv", "sep=;\n" + SEMICOLONS, {}),
        ("a.csv", "\n,\n" + CSV.replace("\n2", "\n\n,\n2") + ",\n\n", {}),
        ("a.csv", 'id,text,,\n007,"Zoë said ""hi"", twice",,\n2,"two\nlines",,', {}),
        ("a.csv", ',id,text\n,007,"Zoë said ""hi"", twice"\n,2,"two\nlines"', {}),
        ("a.csv", 'id, text\n007, "Zoë said ""hi"", twice"\n2, "two\nlines"', {}),
        ("a.csv", "Report, 2024\n\n" + SEMICOLONS, {"header_line": 3}),
        ("a.csv", CSV.removeprefix("id,text\n"), {"columns": "id,text"}),
        ("a.csv", CSV.replace("id,text", "x,x"), {"columns": "id,text", "header_line": 1}),
        ("a.csv", CSV.encode("cp1252"), {"encoding": "cp1252"}),
        ("a.tsv", SEMICOLONS.replace(";", "\t"), {}),
        ("a.txt", SEMICOLONS.replace(";", "\t").encode("utf-16"), {"format": "tsv", "encoding": "utf-16"}),
        ("a.jsonl", "".join(f"\ufeff{json.dumps(row)}\r\n\r\n" for row in ROWS), {}),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"), {}),
    ],
)
def test_however_it_was_saved_the_rows_are_the_same(read, name, content, layout):
    assert read(name, content, **layout) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\n1,2\n3\n", "line 3: the row has 1 of the 2 cells"),
        ("a.csv", 'a,b\n"x\ny",2\n3,4,5\n', "line 4: cell 3 holds '5'"),
        ("a.csv", "a,a\nx,y\n", "line 1: 2 columns are named 'a'"),
        ("a.csv", ",a\nx,y\n", "line 2: cell 1 holds 'x', but line 1 has no name"),
        ("a.csv", ",id,t\n0,101,a\n1,102,b\n", "line 2: cell 1 .*index=False.*--header-line 1 --columns A,B"),
        ("a.tsv", "\n\tt\n0\ta\n", "line 3: cell 1 .*index=False.*--header-line 2 --columns A,B"),
        ("a.csv", "a,,b\nx,y,z\n", "line 2: cell 2 .* Name it, or put quotes"),
        ("a.csv", 'a,b\nx,"open\ny,z\n', "line 2: a quoted cell does not end"),
        ("a.csv", "Report\na,b\nx,y\n", "--header-line"),
        ("a.csv", "Report,,\na,b,c\nx,y,z\n", "--header-line"),
        ("a.csv", "Report\na,b\nx,y\n", "line 1: 'Report' looks like a title above .*--header-line 2"),
        ("a.csv", "Report,,\n,,\nBy Ann,,\na,b,c\nx,y,z\n", "line 1: 'Report' looks like a title .*--header-line 4"),
        ("a.csv", "Sales, spring\na,b,c\nx,y,z\n", "line 1: .* looks like a title above .*--header-line 2"),
        ("a.csv", "Report\na;b\nx;y\n", "line 1: this line has no ';', but most lines below it do"),
        ("a.csv", "Report\n\ntext\nx\n", "line 1: 'Report' looks like a title"),
        ("a.csv", "# exported\ntext\nx\n", "line 1: '# exported' looks like a title"),
        ("a.csv", "1,Ann\n2,Bob\n", "line 1: '1' looks like data.*--columns"),
        ("a.csv", "a;b,c\nx;1,5\n", "line 1: the cells could be separated by ',' or ';'"),
        ("a.csv", "a,b\nx,y\n\ufeffa,b\nz,w\n", "line 3: the header is repeated"),
        ("a.csv", "text\nx\ntext\ny\n", "line 3: the header is repeated.*--columns"),
        ("a.csv", "name,mass\n,kg\nAnn,60\nBob,71.5\n", "line 2: 'kg' looks like a unit"),
        ("a.csv", "name,mass\n,(kg)\nAnn,heavy\n", "line 2: '.kg.' looks like a unit"),
        ("a.csv", "Staff,Spring\nname,age\nAnn,30\nBob,41\n", "line 2: 'age' looks like .*--header-line 2"),
        ("a.csv", "a,b,c\nx,y,1\nTotal,,1\n", "line 3: the last row looks like a total"),
        ("a.csv", "a,b\nx,y\nZoë,z\n".encode("cp1252"), "line 3: the byte 0xeb is not utf-8.*--encoding cp1252"),
        ("a.csv", CSV.encode("utf-16"), "line 1: .*--encoding utf-16"),
        ("a.txt", "one\ntwo\n".encode("utf-16-le"), "line 1: .*--encoding utf-16"),
        ("a.txt", "a\tb\nx\ty\n", "--format tsv"),
        ("a.tsv", "a,b\nx,y\n", "line 1: this line has no tab"),
        ("a.jsonl", '1\n\n{"a": NaN}\n', "line 3: JSON has no NaN"),
        ("a.jsonl", '{"a": 1, "a": 2}\n', "line 1: an object has the key 'a' more than once"),
        ("a.jsonl", "0.12345678901234567890123\n", "line 1: the number .* would become 0.12345678901234568"),
        ("a.jsonl", "9007199254740993.0\n", "would become"),
        ("a.jsonl", "1e400\n", "would become inf"),
        ("a.jsonl", "1e-400\n", "would become 0.0"),
        ("a.jsonl", '1\n{"a": \n', "line 2: this is not JSON"),
        ("a.jsonl", "[" * 100_000, "line 1: the JSON nests too deeply"),
        ("a.jsonl", '[{"a": 1}, {"a": 2}]\n', "the input is one array.*--format json "),
        ("a.json", '{"rows": [1]}', "line 1: the JSON is not an array"),
        ("a.json", "[1]\n[2]\n", "line 2: more follows the array"),
        ("a.json", '[1,\n{"a":\n oops}]', "line 3: this is not JSON"),
        ("a.json", "[1,\n2", "line 2: expected a comma or ], not the end"),
        ("a.json", "[1,\nInfinity]", "line 2: JSON has no Infinity"),
        ("a.ods", b"PK\3\4", "Save any other spreadsheet as .xlsx or CSV"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_what_is_wrong_or_in_doubt_is_refused_with_its_cause(read, name, content, message):
    with pytest.raises(PieceworkError, match=message):
        read(name, content)


def test_a_cell_keeps_its_line_ends(read):
    assert read("a.csv", 'a,b\r\n"x\r\ny","v\rw\n"\r\n') == [{"a": "x\r\ny", "b": "v\rw\n"}]


def test_only_a_ctrl_z_at_the_end_is_no_data(read):
    assert read("a.csv", "word\nx\x1ay\n\x1a") == [{"word": "x\x1ay"}]
    assert read("a.txt", "one\r\ntwo\r\n\x1a") == ["one", "two"]


def test_numbers_keep_their_value(read):
    text = "123456789012345678901234567890\n1.10\n0.10000000000000001\n1.000000000000000056e-01\n0.0\n"
    assert read("a.jsonl", text) == [123456789012345678901234567890, 1.1, 0.1, 0.1, 0.0]


def test_options_settle_what_is_in_doubt(read):
    assert read("a.csv", "a;b,c\nx;1,5\n", delimiter=";") == [{"a": "x", "b,c": "1,5"}]
    assert read("a.csv", "name,2024\nTotal,\n", header_line=1) == [{"name": "Total", "2024": ""}]
    assert read("a.tsv", 'a\tb\n"x" y\t5"\n', no_quotes=True) == [{"a": '"x" y', "b": '5"'}]
    assert read("a.jsonl", "[1, 2]\n", format="jsonl") == [[1, 2]]
    assert read("a.txt", "a\tb\nx\ty\n", format="lines") == ["a\tb", "x\ty"]


def test_rows_that_only_resemble_a_header_can_be_read(read):
    assert read("a.csv", "word\nword\n", header_line=1, columns="word") == [{"word": "word"}]
    assert len(read("a.csv", "a,b\nx,few\ny,1\nz,2\n", header_line=1, columns="a,b")) == 3
    for first in ("x,n/a", "x,", "x,12b", "7,few"):
        assert len(read("a.csv", f"a,b\n{first}\ny,1\nz,2\n")) == 3


def test_only_the_header_of_a_csv_makes_spaces_part_of_the_delimiter(read):
    assert read("a.csv", "x, y\nz,  w\n", columns="a,b") == [{"a": "x", "b": " y"}, {"a": "z", "b": "  w"}]
    assert read("a.tsv", "a\t b\nx\t  y\n") == [{"a": "x", "b": "  y"}]


@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.json"])
def test_a_utf8_mark_contradicts_another_encoding(read, name):
    with pytest.raises(PieceworkError, match=r"line 1: .*byte-order mark, so it is not cp1252"):
        read(name, "\ufeff" + CSV, encoding="cp1252")
    assert read("a.csv", "\ufeff" + CSV, encoding="UTF8") == ROWS


def test_lines_of_text_stay_as_they_are(read):
    assert read("a.txt", "\ufeff one \r\n\r\n12\u2028more\x0c\r\nlast") == [" one ", "12\u2028more\x0c", "last"]


def test_an_array_reads_the_same_wherever_its_chunks_end(tmp_path, monkeypatch):
    chance = random.Random(1)
    values = [True, None, -1.5e-7, 10**30, 0.1 + 0.2, 'é😀\\"' * 9, {"a": [1, {"b": False}]}, [], 123456.789]
    rows = chance.choices(values, k=200)
    path = tmp_path / "a.json"
    path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    for chunk in range(1, 60):
        monkeypatch.setattr(json_rows, "_CHUNK", chunk)
        assert list(read_rows(path, Layout())) == list(enumerate(rows, 2))
