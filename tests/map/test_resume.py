"""Running again: after an edit, a signal or a kill."""

import signal
from decimal import Decimal
from itertools import count
from pathlib import Path

import pytest

from tests.map.desk import pairs, read_lines, write_rows
from tests.support.processes import eventually


def upper(rows):
    return [(row, row.upper()) for row in rows]


def test_an_edit_pays_only_for_what_is_new(desk):
    hand = desk.hand().serve()
    write_rows("abac")
    desk.map()
    Path("out.jsonl").chmod(0o600)
    write_rows("daacaB")
    ran = desk.map()
    assert pairs() == upper("daacaB")
    assert len({line["job"] for line in read_lines()}) == 6
    assert sorted(hand.seen[4:]) == ["B", "a", "d"]
    assert pairs("out.dropped.jsonl") == upper("b") and "out.dropped.jsonl" in ran.err
    assert Path("out.jsonl").stat().st_mode & 0o777 == 0o600

    for rows in ("abac", "d", "cbaaa"):
        write_rows(rows)
        desk.map()
        assert pairs() == upper(rows)
    assert sorted(row for row, _ in pairs("out.dropped.jsonl")) == sorted("aaabBcd")
    desk.has_paid("0.07")


def test_the_same_rows_in_another_form_cost_nothing(desk):
    desk.hand(lambda row: row["a"]).serve()
    write_rows([{"a": "x", "b": "y"}])
    desk.map()
    Path("in.csv").write_bytes(b"\xef\xbb\xbfb;a\r\ny;x\r\n")
    desk.map(file="in.csv", pay=("--reward", "0.5"))
    desk.has_paid("0.01")


def test_an_output_is_kept_from_other_work_and_from_an_empty_input(desk, site):
    desk.hand().serve()
    write_rows("a")
    desk.map()
    before = Path("out.jsonl").read_bytes()
    assert "another kind or market" in desk.map(kind="other", expect=1).err
    assert "another kind or market" in desk.map("--agree", "2", pay=("--price", "1"), expect=1).err
    other_market = ["map", "k", "in.jsonl", "--reward", "1", "-o", "out.jsonl", "--url", site.folder / "other.db"]
    assert "another kind or market" in site.run(*other_market, expect=1).stderr
    write_rows([])
    assert "has no rows" in desk.map(expect=1).err
    assert Path("out.jsonl").read_bytes() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_what_is_open(desk, number):
    hand = desk.hand()
    write_rows("abcde")
    process = desk.start()
    hand.answer(eventually(lambda: hand.claim(2)))
    held = hand.claim(1)
    eventually(lambda: len(read_lines()) == 2)
    assert "another `piecework map` is writing" in desk.map(expect=1).err
    process.send_signal(number)
    assert process.wait() == 128 + number, process.output
    assert [job.state for job in desk.jobs()] == ["claimed"]
    assert pairs() == upper("ab")

    hand.answer(held)
    hand.serve()
    desk.map()
    assert pairs() == upper("abcde")
    desk.has_paid("0.05")


def test_rows_that_were_edited_away_after_a_kill_leave_nothing_behind(desk):
    hand = desk.hand()
    bystander = desk.market.post("k", "not ours", reward="0.001", queue=desk.queue)
    write_rows("abcde")
    process = desk.start()
    eventually(lambda: len(desk.jobs()) == 6)
    process.destroy()
    hand.answer(hand.claim(2))
    held = hand.claim(1)
    assert "unfinished run of the kind k" in desk.map(kind="other", expect=1).err

    write_rows("bf")
    process = desk.start()
    eventually(lambda: len(read_lines()) == 1 and len(desk.jobs("open")) == 2)
    hand.answer(hand.claim(1))
    assert process.wait() == 0, process.output
    assert "Still in the market" in process.output
    assert pairs() == upper("bf") and pairs("out.dropped.jsonl") == upper("a")

    hand.answer(held)
    desk.map()
    assert pairs("out.dropped.jsonl") == upper("ac")
    write_rows("abc")
    desk.map()
    assert pairs() == upper("abc")
    bystander.cancel()
    bystander.close()
    desk.has_paid("0.04")


@pytest.mark.parametrize("torn", [b'{"inp', b'{"input":"\xc3', b"\0" * 30])
def test_a_torn_last_line_is_cut_off(desk, torn):
    hand = desk.hand()
    write_rows("ab")
    process = desk.start()
    claimed = eventually(hand.claim)
    process.destroy()
    hand.answer(claimed)
    Path("out.jsonl").write_bytes(torn)
    desk.map()
    assert pairs() == upper("ab")
    desk.has_paid("0.02")


def test_a_whole_last_line_needs_no_newline(desk):
    desk.hand().serve()
    write_rows("a")
    desk.map()
    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes().rstrip())
    write_rows("ab")
    desk.map()
    assert pairs() == upper("ab")
    desk.has_paid("0.02")


def test_a_kill_after_any_sync_costs_nothing_even_with_no_money_to_spare(desk):
    hand = desk.hand().serve()
    for syncs in count(1):
        output = f"out-{syncs}.jsonl"
        for rows in ("ab", "bc"):
            write_rows(rows)
            desk.map(output=output)
        write_rows("aadc")
        spare = desk.market.balance() - Decimal("0.024")
        desk.market.transfer(desk.operator.address, spare)
        was_killed = desk.map_killed_after(syncs, output=output)
        desk.map(output=output)
        desk.operator.transfer(desk.market.address, spare)
        assert pairs(output) == upper("aadc")
        assert pairs(f"out-{syncs}.dropped.jsonl") == upper("ab")
        assert len(hand.seen) == 5 * syncs
        desk.has_paid(Decimal("0.05") * syncs)
        if not was_killed:
            break
    assert syncs > 8


def disputed_behind_its_back(desk, hand):
    """The row `a` has a result, which its creator disputed while no `map` ran."""
    write_rows("a")
    process = desk.start()
    claimed = eventually(hand.claim)
    process.destroy()
    hand.answer(claimed)
    desk.market.send("dispute_result", job=claimed[0][0].id)
    return claimed[0][0].id


@pytest.mark.parametrize("rows", ["ab", "b"], ids=["row kept", "row removed"])
def test_a_ruling_for_the_worker_during_a_run_loses_no_result(desk, rows):
    hand = desk.hand()
    job = disputed_behind_its_back(desk, hand)
    desk.map(expect=1)
    assert read_lines()[0]["state"] == "disputed"
    write_rows(rows)
    process = desk.start()
    claimed = eventually(hand.claim)
    eventually(lambda: len(Path("out.jsonl").read_bytes().splitlines()) == 2 * rows.count("a"))
    desk.operator.send("resolve_dispute", job=job, worker_wins=True)
    hand.answer(claimed)
    process.wait()
    hand.serve()
    for again in ("ab", "b", "ab"):
        write_rows(again)
        desk.map()
        assert pairs() == upper(again)
    assert hand.seen == ["a", "b"] and desk.jobs() == []
