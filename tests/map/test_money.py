"""What a run says that it spent is what left the wallet, and no job is closed before its result is safe."""

import re
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from piecework.protocol.queries import ListQueues
from tests.client.scene import Raw
from tests.map.desk import pairs, read_lines, write_rows
from tests.support.processes import eventually


def amounts(report):
    """What was spent, and the rewards and the rent that are still in the market."""
    held = [re.search(rf"holding .*?(\S+) CR of {what}", report) for what in ("rewards", "rent")]
    return [Decimal(re.search(r"spent (\S+) CR", report)[1]), *(Decimal(one[1] if one else 0) for one in held)]


def test_the_budget_and_the_spend_count_the_bonds(desk):
    desk.new_queue(dispute_bond_bps=5000)
    desk.hand(lambda _: Raw(bytes(16) + b"j{not json")).serve()
    write_rows("abcd")
    for spent in (3, 0):
        ran = desk.map("--budget", "4", pay=("--reward", "1"), expect=1)
        assert amounts(ran.err) == [spent, 0, Decimal("0.004")]
        assert desk.start_with - desk.market.balance() == Decimal("3.004")
        assert [(line["state"], line["cost"]) for line in read_lines()] == [("disputed", "1.5")] * 2


def test_the_budget_counts_what_a_killed_run_left_in_the_market(desk):
    hand = desk.hand()
    write_rows("ab")
    process = desk.start("--budget", "0.03")
    eventually(lambda: len(desk.jobs()) == 2)
    process.destroy()
    hand.answer(hand.claim())
    hand.serve()
    write_rows("xyzab")
    assert "Raise --budget" in desk.map("--budget", "0.03", expect=1).err
    assert len(hand.seen) == 3


def test_the_spend_is_true_when_stdout_is_full(desk):
    hand = desk.hand().serve()
    rows = [f"row {n}" for n in range(200)]
    write_rows(rows)
    with Path("/dev/full").open("wb") as full:
        process = desk.site.start(*desk.words(output=None), stdout=full)
    assert process.wait() == 1 and "Traceback" not in process.output
    spent, *held = amounts(process.output)
    assert desk.market.token.to_units(spent) == desk.market.read(ListQueues(desk.queue)).queues[0].paid > 0
    assert spent + sum(held) == desk.start_with - desk.market.balance()
    assert len(desk.map(output=None).out.splitlines()) == len(hand.seen) == 200
    desk.has_paid(2)


DISTURBANCES = {
    "deleted": lambda: Path("results/out.jsonl").unlink(),
    "moved": lambda: Path("results/out.jsonl").rename("elsewhere.jsonl"),
    "folder deleted": lambda: shutil.rmtree("results"),
}


@pytest.fixture
def half_done(desk):
    """A run of the rows a to d that has saved and closed two, and whose worker holds the others."""
    Path("results").mkdir()
    hand = desk.hand()
    write_rows("abcd")
    process = desk.start(output="results/out.jsonl")
    claimed = eventually(hand.claim)
    hand.answer(claimed[:2])
    eventually(lambda: len(desk.jobs()) == 2)

    def finish():
        hand.answer(claimed[2:])
        assert process.wait() == 1 and "during the run" in process.output, process.output
        assert len(desk.jobs("completed")) == 2
        return hand.serve()

    return finish


@pytest.mark.parametrize("how", DISTURBANCES)
def test_an_output_that_disappears_loses_no_result(desk, half_done, how):
    DISTURBANCES[how]()
    half_done()
    assert pairs("results/out.jsonl") == [("a", "A"), ("b", "B")]
    desk.map(output="results/out.jsonl")
    assert [result for _, result in pairs("results/out.jsonl")] == list("ABCD")
    desk.has_paid("0.04")


def test_a_file_that_took_the_outputs_name_is_left_alone(half_done):
    Path("mine").write_text("my notes\n")
    Path("mine").replace("results/out.jsonl")
    half_done()
    assert Path("results/out.jsonl").read_text() == "my notes\n"
    assert pairs(*Path("results").glob("out.rescued-*.jsonl")) == [("a", "A"), ("b", "B")]


def test_an_output_that_was_emptied_closes_nothing_more(half_done):
    Path("results/out.jsonl").write_text("")
    half_done()
    assert Path("results/out.jsonl").read_text() == ""


def test_other_line_ends_in_a_cell_are_not_paid_for_again(desk):
    desk.hand(lambda row: row["text"]).serve()
    Path("in.csv").write_bytes(b'id,text\r\nx,"one\r\ntwo"\r\n')
    desk.map(file="in.csv")
    assert read_lines()[0]["result"] == "one\r\ntwo"
    Path("in.csv").write_bytes(b'id,text\nx,"one\ntwo"\n')
    desk.map(file="in.csv")
    desk.has_paid("0.01")


def test_other_line_ends_in_a_cell_find_the_job_that_a_worker_holds(desk):
    hand = desk.hand(lambda row: row["id"])
    Path("in.csv").write_bytes(b'id,text\nx,"one\ntwo"\n')
    first = desk.start(file="in.csv")
    held = eventually(hand.claim)
    first.kill()
    first.wait()
    hand.answer(held)
    hand.serve()
    Path("in.csv").write_bytes(b'id,text\r\nx,"one\r\ntwo"\r\n')
    desk.map(file="in.csv")
    assert [line["job"] for line in read_lines()] == [held[0][0].id]
    desk.has_paid("0.01")
