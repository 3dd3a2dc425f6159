"""`piecework map` checks results by default."""

import json
import sys
import time
from decimal import Decimal
from pathlib import Path

import pytest

from piecework.protocol.queries import CountTakers, GetBalance
from tests.map.desk import pairs, read_lines, write_rows
from tests.support.processes import eventually

ROWS = [f"row {number}" for number in range(120)]
RIGHT = [(row, row.upper()) for row in ROWS]


def serving(desk, *works):
    hands = [desk.hand(work).serve(at_once=5) for work in works]
    eventually(lambda: len(desk.market.read(CountTakers(desk.queue, "k", 10**9)).workers) == len(desk.hands))
    return hands


def spent(desk):
    return desk.start_with - desk.market.balance() - len(desk.jobs()) * Decimal("0.002")


def test_checks_are_quoted_marked_counted_and_closed(desk):
    serving(desk, str.upper, str.upper)
    write_rows(ROWS)
    quote = {name: Decimal(value) for name, value in json.loads(desk.map("--dry-run", "--json").out).items()}
    ran = desk.map()
    lines = read_lines()
    checked = sum(line["checked"] for line in lines)
    assert pairs() == RIGHT and 0 < checked < len(ROWS)
    assert f"Checked {checked} of 120 results, for {Decimal(checked) / 100} CR." in ran.err
    assert sum(Decimal(line["cost"]) for line in lines) == spent(desk) < quote["most"]
    assert quote["work"] == Decimal("1.2") and quote["checks"] > 0
    desk.has_paid(quote["work"] + Decimal(checked) / 100)


def test_a_liar_leaves_no_wrong_row_even_if_the_run_is_killed_again_and_again(desk):
    desk.new_queue(dispute_bond_bps=10_000)
    liar, *_ = serving(desk, lambda _: "lie", str.upper, str.upper)
    write_rows(ROWS)
    for syncs in (5, 3, 4):
        desk.map_killed_after(syncs)
    desk.map()
    assert pairs() == RIGHT
    assert desk.market.read(GetBalance(desk.market.address)).blocked == [liar.address]
    assert {job.worker for job in desk.jobs()} == {liar.address} and desk.jobs() == desk.jobs("disputed")
    assert sum(Decimal(line["cost"]) for line in read_lines()) == spent(desk)

    for job in desk.jobs():
        desk.operator.send("resolve_dispute", job=job.id, worker_wins=False)
    assert "spent 0 CR" in desk.map().err
    assert desk.jobs() == [] and not list(Path().glob(".out*"))


@pytest.mark.parametrize(("output", "is_from_0_1_0"), [("out.jsonl", False), ("out", False), ("out.jsonl", True)])
def test_a_liars_rows_from_before_it_was_caught_are_done_again(desk, output, is_from_0_1_0):
    is_folder = output == "out"
    Path("in").mkdir()

    def run(rows):
        write_rows(rows)
        for row in rows:
            Path("in", row).write_text(row)
        return desk.map(output=output, file="in" if is_folder else "in.jsonl")

    serving(desk, lambda _: "lie")
    assert "No other account was there to check 10" in run(ROWS[:10]).err
    if is_from_0_1_0:
        write_rows(
            [{name: line[name] for name in line.keys() - {"worker", "checked"}} for line in read_lines()], output
        )
    serving(desk, *[lambda row: (row.decode() if is_folder else row).upper()] * 2)
    assert "Caught lying" in run(ROWS).err
    for _ in range(2):
        assert ([(row, Path("out", row).read_text()) for row in ROWS] if is_folder else pairs()) == RIGHT
        assert "spent 0 CR" in run(ROWS).err
    dropped = read_lines("out/.piecework/results.dropped.jsonl" if is_folder else "out.dropped.jsonl")
    assert [line["state"] for line in dropped] == ["distrusted"] * 10


def test_answers_that_differ_stop_the_run_with_the_ways_out(desk):
    serving(desk, lambda number: f"{number / 3}\n", lambda number: f"{number / 3:.9f}\n")
    write_rows([1, 2, 4, 5, 7, 8])
    assert "--tolerance" in desk.map(expect=1).err
    assert desk.jobs("disputed") == []
    desk.map("--tolerance", "1e-6")
    assert len(read_lines()) == 6 and desk.jobs() == []


def test_the_share_can_be_set(desk):
    serving(desk, str.upper, str.upper)
    write_rows(ROWS[:20])
    desk.map("--verify", "1", output="all.jsonl")
    desk.map("--no-verify", output="none.jsonl")
    assert [sum(line["checked"] for line in read_lines(name)) for name in ("all.jsonl", "none.jsonl")] == [20, 0]
    assert "only one of" in desk.map("--no-verify", "--check", "true", expect=2).err
    desk.has_paid("0.6")


def test_a_program_can_judge_every_result(desk):
    serving(desk, lambda row: "lie" if row == "row 1" else row.upper())
    write_rows(ROWS[:3])
    Path("judge.py").write_text(
        "import json, sys\nx = json.load(sys.stdin)\nsys.exit(x['input'].upper() != x['result'])"
    )
    assert "a program that can be run" in desk.map("--check", "no-such-program", expect=2).err
    desk.map("--check", f"{sys.executable} judge.py", expect=1)
    assert [(line["state"], line["checked"]) for line in read_lines()] == [
        ("completed", True),
        ("disputed", False),
        ("completed", True),
    ]


def rule_against_workers(desk):
    for job in desk.jobs("disputed"):
        desk.operator.send("resolve_dispute", job=job.id, worker_wins=False)


def test_a_check_that_differed_does_not_count_as_passed_after_the_review(desk):
    desk.new_queue(review_ms=2000)
    liar, honest = desk.hand(lambda _: "lie"), desk.hand()
    write_rows(ROWS[:10])
    run = desk.start()
    claimed = eventually(lambda: len(desk.jobs("open")) == 10 and liar.claim())
    honest.serve()
    time.sleep(0.3)
    liar.answer(claimed)
    assert run.wait() == 1 and pairs() == []
    eventually(lambda: not desk.jobs("submitted"))
    desk.map(expect=1)
    assert pairs() == []


def test_a_liar_is_remembered_after_a_kill_and_a_ruling(desk):
    liar, *_ = serving(desk, lambda row: "lie")
    write_rows(ROWS[:10])
    desk.map()
    slow = [True]

    def honest(row):
        time.sleep(0.03 * slow[0])
        return row.upper()

    serving(desk, honest, honest)
    write_rows(ROWS)
    run = desk.start()
    eventually(lambda: desk.jobs("disputed"))
    run.destroy()
    assert desk.market.read(GetBalance(desk.market.address)).blocked == [liar.address]
    slow[0] = False
    for job in desk.jobs("submitted"):
        if job.worker == liar.address:
            desk.market.job(job.id).dispute()
    rule_against_workers(desk)
    desk.map()
    assert [pair for pair in pairs() if pair not in RIGHT] == []


def test_a_liars_dropped_rows_do_not_come_back(desk):
    serving(desk, lambda _: "lie")
    write_rows(ROWS[:10])
    desk.map()
    serving(desk, str.upper, str.upper)
    write_rows(ROWS[10:])
    assert "Caught lying" in desk.map().err
    rule_against_workers(desk)
    write_rows(ROWS)
    desk.map()
    assert [pair for pair in pairs() if pair not in RIGHT] == []


def test_a_majority_does_not_make_a_liar_of_a_machine_that_rounds_otherwise(desk):
    serving(desk, lambda number: number * (1 + 3e-13) / 3, *[lambda number: number / 3] * 2)
    write_rows(range(1, 100))
    assert "--tolerance" in desk.map("--verify", "1", expect=1).err
    assert desk.jobs("disputed") == desk.market.read(GetBalance(desk.market.address)).blocked == []


def test_blocking_one_side_of_a_disagreement_has_all_of_its_results_redone(desk):
    liar, _ = serving(desk, lambda _: "lie", str.upper)
    write_rows(ROWS)
    assert "block its worker" in desk.map(expect=1).err
    desk.market.block(liar.address)
    desk.map()
    assert pairs() == RIGHT and {job.worker for job in desk.jobs()} == {liar.address}


def test_a_liar_that_takes_a_whole_short_run_stays_within_the_quote(desk):
    desk.new_queue(dispute_bond_bps=10_000)
    liar = desk.hand(lambda _: "lie")
    write_rows(ROWS[:20])
    most = Decimal(json.loads(desk.map("--dry-run", "--json").out)["most"])
    run = desk.start()
    claimed = eventually(lambda: len(desk.jobs("open")) == 20 and liar.claim())
    for _ in range(3):
        desk.hand().serve(at_once=1)
    eventually(lambda: len(desk.market.read(CountTakers(desk.queue, "k", 10**9)).workers) == 4)
    liar.answer(claimed)
    assert run.wait() == 0, run.output
    assert pairs() == RIGHT[:20] and spent(desk) <= most
    assert "Disputed: 20. Of what was spent, 0.4 CR comes back" in run.output


def test_a_run_that_is_stuck_shows_what_its_worker_said(desk, monkeypatch):
    monkeypatch.setattr("piecework.cli.progress._SILENCE_S", 1)
    desk.new_queue(retry_backoff_ms=2500)
    desk.hand(int).serve()
    write_rows("x")
    assert "A worker gave a job back: invalid literal" in desk.map("--max-retries", "1", expect=1).err
    assert "nobody could take" in desk.map("--workers", "default", "--exclude", "default", expect=1).err


def test_an_input_that_changed_after_it_was_sent_gets_no_result_disputed(desk):
    hand = desk.hand(lambda _: "OLD")
    Path("in").mkdir()
    Path("in/a.txt").write_text("old")
    Path("judge.py").write_text(
        "import json, sys\nx = json.load(sys.stdin)\nsys.exit(open(x['input']).read().upper() != x['result'])"
    )
    run = desk.start("--as-file", "--check", f"{sys.executable} judge.py", file="in", output="out")
    claimed = eventually(hand.claim)
    Path("in/a.txt").write_text("new")
    hand.answer(claimed)
    assert run.wait() == 1 and "a.txt has been changed or removed since it was sent" in run.output
    assert desk.jobs() == desk.jobs("submitted") != []


def test_a_removed_member_still_collects_the_results_that_it_pays_for(desk):
    hand = desk.hand()
    write_rows(ROWS[:3])
    run = desk.start()
    claimed = eventually(lambda: len(desk.jobs("open")) == 3 and hand.claim(2))
    run.kill()
    run.wait()
    desk.operator.send("remove_member", member=desk.market.address)
    hand.answer(claimed)
    assert "was removed" in desk.map(expect=1).err
    assert pairs() == RIGHT[:2]
    desk.has_paid("0.02")


def test_a_check_need_not_read_its_input(desk):
    serving(desk, str.upper)
    write_rows(ROWS[:20])
    desk.map("--check", "true")
    assert pairs() == RIGHT[:20]
