"""One run: what it checks first, what it writes and what it costs."""

import base64
import json
import os
import pty
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.map.desk import pairs, read_lines, write_rows
from tests.support.processes import eventually


def test_each_row_gets_a_line_and_no_rent_stays(desk):
    desk.hand(lambda row: {"n": row["n"] + 1}).serve()
    write_rows([{"n": 10**30}, {"n": 2}])
    ran = desk.map("--no-verify")
    assert pairs() == [({"n": 10**30}, {"n": 10**30 + 1}), ({"n": 2}, {"n": 3})]
    assert all(line["state"] == "completed" and line["job"] and line["cost"] == "0.01" for line in read_lines())
    assert ran.out == "" and "at most 0.02 CR" in ran.err and "spent 0.02 CR" in ran.err
    assert not list(Path().glob(".out*"))
    desk.has_paid("0.02")


def test_bytes_come_as_base64(desk):
    desk.hand(lambda text: b"\xff\0").serve()
    write_rows(["a"])
    desk.map()
    (line,) = read_lines()
    assert (line["encoding"], base64.b64decode(line["result"])) == ("base64", b"\xff\0")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("{", "in.jsonl, line 3001: this is not JSON"),
        ('"\\ud800"', "in.jsonl, line 3001: "),
        ("[" * 200 + "]" * 200, "line 3001: JSON may nest 128 deep"),
        (json.dumps("x" * (9 << 20)), "line 3001: 9,437,184 bytes is over the limit"),
    ],
    ids=["syntax", "surrogate", "depth", "size"],
)
def test_a_bad_last_row_stops_it_before_any_money_moves(desk, last, message):
    Path("in.jsonl").write_text('"fine"\n' * 3000 + last)
    assert message in desk.map(expect=1).err
    assert not Path("out.jsonl").exists()
    desk.has_paid(0)


def test_a_dry_run_quotes_and_changes_nothing(desk):
    write_rows(["a", "b", "c"])
    quote = {"rows": 3, "done": 0, "to_do": 3, "work": "0.03", "checks": "0", "most": "0.03"}
    assert json.loads(desk.map("--dry-run", "--json", "--no-verify").out) == quote
    assert json.loads(desk.map("--dry-run", "--json").out) == quote | {"checks": "0.03", "most": "0.21"}
    assert "at most 0.6 CR" in desk.map("--dry-run", "--seats", "2", pay=("--price", "0.1")).err
    assert "shortest --timeout" in desk.map("--dry-run", "--timeout", "1s", expect=1).err
    assert not list(Path().glob("*out*"))
    desk.has_paid(0)


def test_the_quote_names_every_column(desk):
    Path("in.csv").write_text(f"text,label\n{'long ' * 100},x\n")
    assert "Columns: 'text', 'label'\n" in desk.map("--dry-run", file="in.csv").err


def test_a_run_that_the_wallet_cannot_cover_does_not_start(desk):
    write_rows(["a", "b", "c"])
    assert "can need 12.002 CR" in desk.map(pay=("--reward", "4"), expect=1).err
    desk.has_paid(0)


def test_rent_is_used_again_as_jobs_close(desk):
    desk.hand().serve()
    write_rows([str(n) for n in range(100)])
    desk.keep_only("0.102")
    desk.map(pay=("--reward", "0.001"))
    assert len(read_lines()) == 100
    desk.has_paid("0.1")


def test_the_budget_holds_over_all_runs(desk):
    desk.hand().serve()
    write_rows(list("abcdefgh"))
    for _ in range(2):
        assert "Raise --budget" in desk.map("--budget", "0.05", expect=1).err
        assert [row for row, _ in pairs()] == list("abcde")
        desk.has_paid("0.05")
    desk.map("--budget", "0.08")
    desk.has_paid("0.08")


def test_failed_rows_are_reported_and_tried_again(desk):
    def work(text):
        if text.startswith("bad"):
            raise ValueError("no \x1b[31mgood")
        return text

    hand = desk.hand(work).serve()
    rows = [f"{'ok' if n % 2 else 'bad'} {n}" for n in range(60)]
    write_rows(rows)
    ran = desk.map(expect=1)
    assert "30 failed" in ran.err and "\x1b" not in ran.err
    assert [line["state"] for line in read_lines()] == ["expired", "completed"] * 30
    assert "no \x1b[31mgood" in read_lines()[0]["error"]
    desk.has_paid("0.3")
    hand.work = str
    desk.map()
    assert pairs() == list(zip(rows, rows, strict=True))
    desk.has_paid("0.6")


def test_a_run_in_which_everything_fails_stops_early(desk):
    desk.hand(int).serve()
    write_rows([f"x{n}" for n in range(100)])
    assert "20 items in a row failed" in desk.map("--window", "5", "--max-retries", "0", expect=1).err
    assert 0 < len(read_lines()) < 100


@pytest.mark.parametrize("content", ["my notes\n", "my notes", '{"input":"a","state":"completed","result":"A"}\n'])
def test_a_file_that_it_did_not_write_is_left_alone(desk, content):
    write_rows(["a"])
    Path("out.jsonl").write_text(content)
    assert "left as it is" in desk.map(expect=1).err
    assert Path("out.jsonl").read_text() == content
    desk.has_paid(0)


def test_mistakes_on_the_command_line(desk):
    write_rows(["a"])
    Path("link.jsonl").symlink_to("in.jsonl")
    assert "is the input" in desk.map(output="link.jsonl", expect=2).err
    assert "is not a file" in desk.map(output=".", expect=2).err
    assert "no folder" in desk.map(output="missing/out.jsonl", expect=2).err
    assert "either --reward" in desk.map("--price", "1", expect=2).err
    assert "--agree goes with --price" in desk.map("--agree", "2", expect=2).err
    assert "--delimiter is for csv, tsv, not for jsonl" in desk.map("--delimiter", ";", expect=2).err
    assert "no text encoding" in desk.map("--encoding", "klingon", expect=2).err
    assert "No such file" in desk.map(file="missing.csv", expect=1).err


def test_stdin_to_stdout(desk):
    desk.hand().serve()
    done = desk.site.run(*desk.words("--format", "lines", file="-", output=None), input="b\na\nb\n")
    assert [json.loads(line)["result"] for line in done.stdout.splitlines()] == ["B", "A", "B"]
    assert not list((desk.site.home / "maps").iterdir())
    desk.has_paid("0.03")


def test_results_that_a_closed_pipe_missed_are_not_paid_again(desk):
    hand = desk.hand()
    write_rows(["a", "b", "c"])
    process = desk.site.start(*desk.words(output=None), stdout=subprocess.PIPE)
    process.stdout.close()
    hand.answer(eventually(lambda: hand.claim(1)))
    assert process.wait() == 141, process.output
    hand.serve()
    assert [json.loads(line)["result"] for line in desk.map(output=None).out.splitlines()] == ["A", "B", "C"]
    desk.has_paid("0.03")


def test_a_terminal_gets_a_bar_with_the_spend(desk):
    hand = desk.hand()
    write_rows(["a", "b"])
    screen, terminal = pty.openpty()
    process = desk.site.start(*desk.words(), stderr=terminal, env=desk.site.env | {"TERM": "xterm", "COLUMNS": "120"})
    os.close(terminal)
    hand.answer(eventually(lambda: hand.claim(1)))
    shown = b""
    while not (b"1/2" in shown and b"0.01 CR spent" in shown):
        shown += os.read(screen, 4096)
    hand.serve()
    with suppress(OSError):
        while os.read(screen, 4096):
            pass
    os.close(screen)
    assert process.wait() == 0


def test_it_takes_every_option_of_a_job(desk):
    write_rows("a")
    assert "longest --review" in desk.map("--review", "30d", "--dry-run", expect=1).err
    desk.start("--review", "1m", "--not-before", "1h", "--priority", "7", "--max-retries", "0", "--timeout", "1h")
    (job,) = eventually(desk.jobs)
    assert (job.review_ms, job.priority, job.max_retries, job.timeout_ms) == (60_000, 7, 0, 3_600_000)
    assert job.not_before > job.created_ms
