"""`-o out.csv`."""

import csv
import math
import struct
from pathlib import Path

import pytest

from piecework.files.saved_values import as_json
from piecework.files.spreadsheet import as_cell
from piecework.protocol.arrays import RawArray
from tests.map.desk import write_rows


def table(name="out.csv", **dialect):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def results():
    return [(row["input"], row["result"]) for row in table()]


@pytest.fixture
def run(desk):
    return lambda *more, **how: desk.map("--no-verify", *more, **{"output": "out.csv"} | how)


def test_the_table_has_the_inputs_columns_and_the_result(desk, run):
    def work(row):
        if row["text"] == "bad":
            raise ValueError("no")
        return {"Zoë": "4\n", "json": {"n": [1, -2]}, "bytes": b"\xff", "=evil": '=HYPERLINK("x")'}[row["text"]]

    desk.hand(work).serve()
    Path("in.csv").write_text("text;State\nZoë;NY\njson;CA\nbytes;\n=evil;-1\nbad;TX\n")
    run("--max-retries", "0", file="in.csv", expect=1)
    rows = table(delimiter=";")
    assert list(rows[0]) == ["text", "State", "result", "piecework_state", "error", "checked", "cost", "job"]
    assert [tuple(row.values())[:4] for row in rows] == [
        ("Zoë", "NY", "4", "completed"),
        ("json", "CA", '{"n":[1,-2]}', "completed"),
        ("bytes", "", "data:;base64,/w==", "completed"),
        ("'=evil", "-1", '\'=HYPERLINK("x")', "completed"),
        ("bad", "TX", "", "expired"),
    ]
    assert "no" in rows[4]["error"] and Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    desk.has_paid("0.04")


@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " \t=1", '"=1'])
def test_a_formula_becomes_text(formula):
    assert as_cell(formula).startswith("'")


def test_a_formula_cannot_hide_behind_another_delimiter():
    assert as_cell("a;=1\n-cmd|x,+SUM(A1)") == "a;'=1\n'-cmd|x,'+SUM(A1)"
    for plain in ("-1.5e-3", "+47", "a=b", "list:\n- one (1)\n- two", "1,-2", "ann@example.org"):
        assert as_cell(plain) == plain


def test_rows_with_other_fields_share_one_header_and_unfinished_rows_are_there(desk, run):
    desk.hand(len).serve()
    write_rows([{"a": 1}, {"b": [2], "a": None}])
    run("--budget", "0.01", output="out.tsv", expect=1)
    rows = [tuple(row.values())[:4] for row in table("out.tsv", delimiter="\t")]
    assert rows == [("1", "", "1", "completed"), ("", "[2]", "", "unfinished")]


def test_a_second_run_pays_for_new_rows_and_keeps_the_users_edits(desk, run):
    desk.hand().serve()
    write_rows(["a", "b"])
    run()
    write_rows(["c", "a"])
    run()
    assert results() == [("c", "C"), ("a", "A")] and not list(Path().glob("*edited*"))
    Path("out.csv").write_text("my notes")
    write_rows(["b", "c"])
    ran = run()
    (edited,) = Path().glob("out.edited-*.csv")
    assert edited.read_text() == "my notes" and edited.name in ran.err
    assert results() == [("b", "B"), ("c", "C")]
    desk.has_paid("0.03")


def test_deleting_the_table_buys_afresh_but_not_in_a_dry_run(desk, run):
    hand = desk.hand().serve()
    write_rows(["a"])
    run()
    Path("out.csv").rename("kept.csv")
    assert "0 done before" in run("--dry-run").err
    Path("kept.csv").rename("out.csv")
    assert "1 done before" in run("--dry-run").err
    Path("out.csv").unlink()
    hand.work = lambda text: text * 2
    run()
    assert results() == [("a", "aa")]
    desk.has_paid("0.02")


def test_a_table_of_somebody_elses_and_a_format_that_is_not_written_are_refused(desk, run):
    write_rows(["a"])
    Path("out.csv").write_text("a,b\n")
    assert "left as it is" in run(expect=1).err
    assert "ends in .csv or .jsonl" in run(output="out.xlsx", expect=2).err
    assert [path.name for path in Path().glob("*out*")] == ["out.csv"] and Path("out.csv").read_text() == "a,b\n"


def write_as_json_lines(run):
    """What version 0.1 left under these names: b is done, and a was done and then removed from the input."""
    for rows in (["a", "b"], ["b"]):
        write_rows(rows)
        run(output="out.jsonl")
    Path("out.jsonl").rename("out.csv")
    Path("out.dropped.jsonl").rename("out.dropped.csv")
    write_rows(["a", "b", "c"])


def test_json_lines_under_the_name_of_a_table_are_not_paid_for_again(desk, run):
    desk.hand().serve()
    write_as_json_lines(run)
    before = Path("out.csv").read_bytes()
    assert "2 done before" in run("--dry-run").err and Path("out.csv").read_bytes() == before
    run()
    assert results() == [("a", "A"), ("b", "B"), ("c", "C")]
    assert sorted(path.name for path in Path().glob("out*")) == ["out.csv", "out.csv.dropped.jsonl"]
    desk.has_paid("0.03")


def test_kills_while_json_lines_become_a_table_lose_nothing(desk, run):
    desk.hand().serve()
    write_as_json_lines(run)
    for syncs in (1, 7):
        assert desk.map_killed_after(syncs, output="out.csv", pay=("--reward", "0.01", "--no-verify"))
    run()
    assert results() == [("a", "A"), ("b", "B"), ("c", "C")]
    desk.has_paid("0.03")


def test_an_array_stays_a_list_with_numbers_that_json_lacks():
    array = RawArray("<f4", (2, 2), struct.pack("<4f", 1.5, math.nan, math.inf, -math.inf))
    assert as_json(array, str)[0] == [[1.5, "nan"], ["inf", "-inf"]]
