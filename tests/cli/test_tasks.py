import signal

import pytest

from tests.support.processes import eventually


def opened(cli, *options):
    id = int(cli.in_queue("task", "create", "vote", "question", "--price", "2", "--bidding", "1h", *options).out)
    cli("task", "open", id)
    return id


def bid(cli, id, **prices):
    return [int(cli("task", "bid", id, price, key=key).out) for key, price in prices.items()]


def auction(cli, site, *options):
    process = site.start("auction", "vote", "question", "--price", "2", "--queue", cli.queue, *options)
    process.wait_for("takes bids")
    return process, cli.in_queue("task", "list", "--json").json[0]["id"]


def test_an_auction_shows_its_bids_and_pays_those_who_agree(cli, site):
    cli.register("alice", "bob", "default")
    process, id = auction(cli, site, "--agree", "2", "--bidding", "1h", "--wait")
    jobs = bid(cli, id, alice="1", bob="1.5", default="0.5")
    process.wait_for("bob bids 1.5 CR")
    cli("task", "close-bidding", id)
    for job, key, answer in zip(jobs, ("alice", "bob", "default"), ("yes", "no", "yes"), strict=True):
        cli("job", "submit", job, answer, key=key)

    assert process.wait() == 0
    assert "3 workers, for 3 CR in all" in process.output
    assert f"yes2 results approved. Disputed: job {jobs[1]}." in process.output
    assert [job["state"] for job in cli.task(id)["jobs"]] == ["completed", "disputed", "completed"]
    assert [job["result"] for job in cli.task(id, "judge")["jobs"]] == ["yes", "no", "yes"]


def test_without_wait_an_auction_ends_with_its_bidding(cli, site):
    cli.register("alice", "bob")
    process, id = auction(cli, site, "--seats", "1", "--bidding", "1h")
    bid(cli, id, alice="2")
    process.wait_for("alice bids 2 CR")
    bid(cli, id, bob="1")
    process.wait_for("alice is out")
    cli("task", "close-bidding", id)
    assert process.wait() == 0
    assert f"piecework task result {id}" in process.output


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_calls_off_the_bidding(cli, site, stop):
    process, id = auction(cli, site, "--bidding", "1h", "--wait")
    process.send_signal(stop)
    assert process.wait() == 128 + stop
    assert (cli.task(id)["state"], cli.wallet()) == ("cancelled", "99.998")


def test_an_auction_with_no_bids_fails_after_its_rounds(cli):
    options = ("auction", "vote", "--price", "1", "--bidding", "20ms")
    assert "ended with no workers" in cli.in_queue(*options, expect=1).err
    assert "drew too few bids" in cli.in_queue(*options, "--wait", "--rounds", "3", expect=1).err
    assert [task["round"] for task in cli.in_queue("task", "list", "--json").json] == [3, 1]


def test_without_agreement_nothing_is_paid_or_disputed(cli):
    cli.register("alice", "bob")
    id = opened(cli, "--agree", "2")
    jobs = bid(cli, id, alice="1", bob="1")
    cli("task", "close-bidding", id)
    assert "claimed" in cli("task", "mark-submitted", id, expect=1).err
    assert "claimed" in cli("task", "mark-failed", id, expect=1).err
    cli("job", "submit", jobs[0], "yes", key="alice")
    cli("job", "submit", jobs[1], "no", key="bob")

    assert f"job {jobs[1]}: no" in cli("task", "result", id, expect=1).err
    assert "Passed over 2" in cli("job", "approve", "--all").err
    assert [job["state"] for job in cli.task(id)["jobs"]] == ["submitted", "submitted"]
    assert "not for this key to see" in cli("task", "show", id, key="bob").out

    eventually(lambda: cli.task(id)["state"] == "submitted")
    cli("task", "complete", id)
    cli("task", "close", "--all")
    assert (cli.task(id)["state"], cli.wallet()) == ("gone", "98")


def test_a_creator_steers_a_task_through_rounds(cli):
    cli.register("alice")
    id = opened(cli)
    bid(cli, id, alice="1")
    assert "1/3" in cli.in_queue("task", "list", "--state", "accepting_bids").out
    cli("task", "withdraw-bid", id, key="alice")
    assert cli.task(id)["bids"] == []
    assert "to run" in cli("task", "fail-bids", id, expect=1).err

    cli("task", "reset", id)
    cli("task", "open", id, "--price", "3", "--seats", "1")
    assert (cli.task(id)["price"], cli.task(id)["escrow"]) == ("3", "3.002")
    cli("task", "cancel", "--all")
    cli("task", "reset", id)
    cli("task", "close", id)
    assert cli.wallet() == "100"
