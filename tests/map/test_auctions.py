import signal

from piecework.protocol.queries import ListTasks
from tests.map.desk import pairs, read_lines, write_rows
from tests.support.processes import eventually

# The rounds are for a machine so busy that the bidders miss a window.
AUCTION = {"pay": ("--price", "0.1", "--agree", "2", "--bidding", "1s", "--rounds", "20")}
PAIR = {"pay": (*AUCTION["pay"], "--seats", "2")}


def tasks(desk, *states):
    return desk.market.read(ListTasks(queue=desk.queue, states=states)).tasks


def test_agreed_rows_cost_their_bids(desk):
    for bid in ("0.02", "0.03"):
        desk.hand().serve(bid)
    write_rows("aba")
    desk.map(**PAIR)
    assert pairs() == [("a", "A"), ("b", "B"), ("a", "A")]
    assert all(line["cost"] == "0.05" and line["task"] for line in read_lines())
    desk.map(**PAIR)
    desk.has_paid("0.15")


def test_a_dissenter_is_disputed_and_a_later_run_takes_back_the_rent(desk):
    for work in (str.upper, str.upper, str.title):
        desk.hand(work).serve("0.02")
    write_rows(["ab"])
    assert "Still in the market" in desk.map("--agree", "2", pay=("--price", "0.1", "--bidding", "3s")).err
    assert pairs() == [("ab", "AB")]
    (disputed,) = desk.jobs("disputed")
    desk.operator.send("resolve_dispute", job=disputed.id, worker_wins=False)
    assert "Still in the market" not in desk.map(**AUCTION).err
    assert tasks(desk) == [] and desk.market.balance() == desk.start_with - desk.market.token.to_decimal(40_000)


def test_without_agreement_the_choice_is_the_creators(desk):
    hands = [desk.hand(work).serve("0.02") for work in (str.upper, str.encode)]
    write_rows(["ab"])
    for _ in range(2):
        desk.map(**PAIR, expect=1)
        (line,) = read_lines()
        assert (line["state"], line["result"]) == ("no_agreement", None)
        assert sorted(line["results"].values(), key=len) == [{"result": "AB"}, {"result": "YWI=", "encoding": "base64"}]
        assert len(desk.jobs("submitted")) == 2

    desk.market.send("complete_task", task=eventually(lambda: tasks(desk, "submitted"))[0].id)
    hands[1].work = str.upper
    desk.map(**PAIR)
    assert pairs() == [("ab", "AB")]
    assert read_lines("out.dropped.jsonl") == [line]
    desk.has_paid("0.08")


def test_the_budget_counts_what_was_paid_without_agreement(desk):
    for work in (str.upper, str.title):
        desk.hand(work).serve("0.1")
    write_rows(["ab"])
    for _ in range(2):
        assert "Still in the market" in desk.map("--budget", "0.2", **PAIR, expect=1).err
    desk.market.send("complete_task", task=eventually(lambda: tasks(desk, "submitted"))[0].id)
    for _ in range(2):
        assert "0.2 CR of the budget of 0.2 CR is spent" in desk.map("--budget", "0.2", **PAIR, expect=1).err
    desk.has_paid("0.2")


def test_no_bids_is_a_failure_that_costs_nothing(desk):
    write_rows("a")
    desk.map(pay=("--price", "0.1", "--bidding", "50ms"), expect=1)
    assert "bids" in read_lines()[0]["error"]
    desk.has_paid(0)


def test_a_signal_calls_the_auctions_off(desk):
    write_rows("ab")
    process = desk.start(pay=("--price", "0.1", "--bidding", "1h"))
    eventually(lambda: len(tasks(desk, "accepting_bids")) == 2)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130, process.output
    desk.has_paid(0)


def test_auctions_that_ended_after_a_kill_are_not_held_again(desk):
    write_rows("ab")
    process = desk.start("--seats", "2", "--agree", "2", pay=("--price", "0.1", "--bidding", "1h"))
    eventually(lambda: len(tasks(desk, "accepting_bids")) == 2)
    process.destroy()
    for _ in range(2):
        desk.hand().serve("0.02")
    eventually(lambda: all(len(task.bids) == 2 for task in tasks(desk)))
    for task in tasks(desk):
        desk.market.send("close_bidding", task=task.id)
    eventually(lambda: len(desk.jobs("submitted")) == 4)
    write_rows("b")
    desk.map(**PAIR)
    assert pairs() == [("b", "B")] and pairs("out.dropped.jsonl") == [("a", "A")]
    desk.has_paid("0.08")
