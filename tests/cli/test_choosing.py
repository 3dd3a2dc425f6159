"""Blocks, named workers, and what a creator is told of bonds and disputes."""

import asyncio

import pytest

import piecework
from piecework.client.connection import Connection
from tests.support.processes import eventually


def test_a_block_holds_until_it_is_lifted(cli):
    cli.register("alice")
    id = cli.post("work")
    cli("block", "alice")
    assert cli("block").out == f"{cli.address['alice']} (alice)\n"
    assert cli("block", "--json").json == cli("balance", "--json").json["blocked"] == [cli.address["alice"]]
    cli("job", "claim", id, key="alice", expect=1)
    cli("unblock", "alice")
    assert "nobody" in cli("block").err
    cli("job", "claim", id, key="alice")
    assert "neither an address nor" in cli("block", "alicia", expect=1).err


def test_jobs_and_auctions_name_workers_by_address_or_local_name(cli):
    alice, bob = cli.address["alice"], cli.address["bob"]
    job = cli.job(cli.post("work", "--workers", "alice", "--workers", bob, "--exclude", "bob"))
    assert (job["workers"], job["exclude"]) == ([alice, bob], [bob])
    with piecework.connect() as market:
        task = cli.task(market.auction("k", price=1, queue=cli.queue, workers={"alice"}, exclude=("bob",)).id)
        assert (task["workers"], task["exclude"]) == ([alice], [bob])
        with pytest.raises(TypeError, match=r"workers=\['alice'\]"):
            market.post("k", reward=1, workers="alice")
        with pytest.raises(piecework.Refused, match="workers"):
            market.post("k", reward=1, workers=[])


def test_the_new_terms_can_be_turned_off(cli):
    def terms(name, *flags):
        cli("queue", "create", cli.queue + name, *flags)
        found = cli("queue", "show", cli.queue + name, "--json").json["terms"]
        return found["fair_share"], found["others_first"], found["lapse_cap_bps"]

    assert terms("a", "--lapse-cap-bps", "7") == (True, True, 7)
    assert terms("b", "--no-fair-share", "--no-others-first", "--no-lapse-cap") == (False, False, None)
    cli("queue", "create", "c", "--no-lapse-cap", "--lapse-cap-bps", "7", expect=2)


def test_a_creator_that_could_not_pay_a_bond_is_told_when_it_posts_and_in_its_balance(cli, site):
    cli.register("alice")
    post = ("post", "echo", "--queue", cli.queue, "--reward")
    assert site.run(*post, "10").stderr == ""
    posted = site.run(*post, "50")
    assert f"too low to dispute job {int(posted.stdout)}: that takes a bond of 50 CR" in posted.stderr
    assert "short of" not in cli("balance").err
    cli("job", "claim", int(posted.stdout), key="alice")
    cli("job", "submit", int(posted.stdout), "wrong", key="alice")
    assert "10.004 CR short of the bonds" in cli("balance").err


def test_posts_share_their_reads_of_the_wallet_and_warn_once(cli, caplog, monkeypatch):
    reads, read = [], Connection.read
    monkeypatch.setattr(Connection, "read", lambda self, query: reads.append(query) or read(self, query))

    async def scene():
        async with piecework.connect_async() as market:
            reads.clear()
            jobs = [await market.post("k", reward=1, queue=cli.queue) for _ in range(40)]
            await asyncio.gather(*[market.post("k", reward=1, queue=cli.queue) for _ in range(40)])
            assert len(reads) == 2
            # Money that has come back is found before any warning.
            await asyncio.gather(*[job.cancel() for job in jobs])
            await market.post("k", reward=20, queue=cli.queue)
            assert not caplog.messages
            await market.auction("k", price=12, queue=cli.queue)
            await market.post("k", reward=3, queue=cli.queue)

    asyncio.run(scene())
    (warning,) = caplog.messages
    assert "dispute a result of task" in warning and "bond of 12 CR" in warning


def test_records_show_open_and_lapsed_disputes(cli):
    cli.register("alice")
    for _ in range(2):
        cli("job", "dispute", cli.submitted())
    assert "0 ruled on, 2 open, 0 lapsed" in cli("queue", "show", cli.queue).out
    cli.queue += "-hasty"
    cli("queue", "create", cli.queue, "--arbitration", "1ms")
    cli.register("alice")
    id = cli.submitted()
    cli("job", "dispute", id)
    eventually(lambda: cli.job(id)["state"] == "expired")
    assert "0 ruled on, 0 open, 1 lapsed" in cli("queue", "show", cli.queue).out
    assert "0 won, 0 lost, 2 open, 1 lapsed" in cli("balance").out
    assert "0 open, 1 lapsed" in cli.in_queue("stake", "show", "alice").out
    header, row = (line.split() for line in cli.in_queue("stake", "list").out.splitlines())
    # A worker that only claims by id is never seen, so its last two cells are empty.
    assert (header[-5:-3], row[-3:-1]) == (["DISPUTED", "LAPSED"], ["0", "1"])
