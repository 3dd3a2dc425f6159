"""Exit values over random play, and the rules that only a market on a chain has."""

import random
from collections import Counter
from copy import deepcopy

import pytest
from msgspec.structs import asdict

from piecework import rules
from piecework.protocol.errors import Refused
from piecework.protocol.limits import DAY
from piecework.protocol.records import Genesis
from piecework.protocol.transactions import build
from piecework.protocol.units import Token
from piecework.rules import guards
from piecework.rules.exits import exit_values
from piecework.rules.market import Market
from piecework.solana import backing
from piecework.solana.tree import Balance
from piecework.testing import Sandbox
from tests.rules.moves import ARBITERS, EVERYONE, KEYS, QUEUES, TRADERS, Player

ADDRESSES = {name: Sandbox.key(name).address for name in (*EVERYONE, *KEYS, "successor")}
OPERATOR, NODE = ADDRESSES["operator"], ADDRESSES["node"]


def send(market, signer, op, **fields):
    """The refusal's code, or None."""
    try:
        return rules.apply(market, signer, [build(op, fields)])[0].code
    except Refused as refusal:
        return refusal.code


def new_market():
    market = Market(Genesis("00" * 32, OPERATOR, NODE, Token(), 1_000_000, vault=OPERATOR))
    periods = {"min_timeout_ms": 1000, "review_ms": 3000, "arbitration_ms": 2000}
    for queue, rate in zip(QUEUES, (3333, 0), strict=True):
        terms = {"min_stake": 100, "job_rent": 7, "fee_bps": rate, "dispute_bond_bps": rate, **periods}
        terms["lapse_cap_bps"] = rate or None
        assert not send(market, OPERATOR, "create_queue", queue=queue, arbiters=[ADDRESSES[ARBITERS[0]]], **terms)
    for name in TRADERS:
        assert not send(market, NODE, "credit_deposit", to=ADDRESSES[name], total=9000)
        for queue in QUEUES:
            assert not send(market, ADDRESSES[name], "register_worker", queue=queue, stake=1000, max_active=2)
    return market


def wound_up(market):
    """The wallets once the rules themselves have ended everything, with nobody slashed and no result approved."""
    market = deepcopy(market)
    for schedule in list(market.schedules.values()):
        send(market, schedule.creator, "remove_schedule", name=schedule.name)
    for task in list(market.tasks.values()):
        send(market, task.creator, "cancel_bid", task=task.id)
    for job in market.jobs.values():
        # As if each delivered job had been disputed for nothing, and each claim given back in time.
        if job.state == "submitted":
            market.move_job(market.queues[job.queue], job, "disputed")
        job.due_ms = market.due_in(2 * DAY if job.state == "claimed" else 0)
    market.advance(market.now_ms + DAY)
    for job in list(market.jobs.values()):
        send(market, NODE, "expire_dispute", job=job.id)
        send(market, job.worker or NODE, "fail_job", job=job.id)
        send(market, job.creator, "cancel_job", job=job.id)
    # A job cannot be closed while one that comes after it is live.
    for job in list(market.jobs.values()):
        send(market, job.creator, "close_job", job=job.id)
    for task in list(market.tasks.values()):
        for op in "mark_as_submitted", "mark_as_failed", "complete_task", "close_task":
            send(market, task.creator, op, task=task.id)
    for worker in list(market.workers.values()):
        send(market, worker.address, "deregister_worker", queue=worker.queue)
    assert not any(queue.vault for queue in market.queues.values())
    return {address: account.wallet for address, account in market.accounts.items()}


def records_of(market):
    """As the player reads them."""
    as_fields = {noun: getattr(market, noun).items() for noun in ("jobs", "tasks", "accounts")}
    records = {noun: {id: asdict(record) for id, record in items} for noun, items in as_fields.items()}
    return records | {noun: dict(getattr(market, noun).items()) for noun in ("grants", "schedules")}


def holders_of_money(market):
    for job in market.jobs.values():
        yield "bid" if job.task and job.state == "open" else job.state
        if job.state == "open" and job.waiting_for:
            yield "dependent job"
        if job.posted_by in market.grants:
            yield "granted key's job"
    yield from ("schedule" for _ in market.schedules.values())


def test_exit_values_add_up_to_the_supply_and_are_what_winding_up_pays():
    met = Counter()
    for seed in range(6):
        market, player = new_market(), Player(random.Random(seed), ADDRESSES)
        for move in range(400):
            name, op, fields = player.move(records_of(market), market.now_ms)
            send(market, ADDRESSES[name], "withdraw" if op == "burn" else op, **fields)
            market.advance(market.now_ms + 40)
            market.take_effects()

            values = exit_values(market)
            assert sum(values.values()) == market.totals.supply
            assert min(values.values()) >= 0
            if move % 10 == 0:
                assert values == wound_up(market)
                met.update(holders_of_money(market))
    states = {"bid", "open", "claimed", "submitted", "disputed", "completed", "expired", "cancelled"}
    assert set(met) == states | {"dependent job", "granted key's job", "schedule"}


@pytest.mark.parametrize("role", ["operator", "node"])
def test_the_key_that_replaces_another_gets_its_leaf_and_the_old_one_keeps_what_it_withdrew(role):
    market, old, new = new_market(), ADDRESSES[role], ADDRESSES["successor"]

    def leaves():
        found = {balance.owner: balance for balance in backing.balances(market)}
        assert sum(balance.exit_value for balance in found.values()) == market.totals.supply
        return found[old], found[new]

    assert not send(market, NODE, "credit_deposit", to=old, total=500)
    assert not send(market, old, "withdraw", amount=100)
    assert not send(market, old, "create_job", queue="two", kind="k", reward=50)
    assert not send(market, OPERATOR, "rotate_key", role=role, key=new)
    assert leaves() == (Balance(old, 500, 100, 0), Balance(new, 0, 0, 400))
    assert not send(market, new, "withdraw", amount=30)
    assert not send(market, market.node, "credit_deposit", to=new, total=5)
    assert leaves() == (Balance(old, 500, 100, 0), Balance(new, 5, 30, 375))


def test_only_the_node_marks_a_root_and_only_on_a_chain():
    market = new_market()
    assert [send(market, signer, "mark_root") for signer in (OPERATOR, NODE)] == ["not_allowed", None]
    assert market.totals.marks == 1
    assert send(Market(Genesis("00" * 32, OPERATOR, NODE, Token(), 0)), NODE, "mark_root") == "not_allowed"


@pytest.mark.parametrize("way_in", ["credit_deposit", "set_access", "create_queue", "reclaim_expired"])
def test_no_way_in_passes_the_cap_on_accounts(monkeypatch, way_in):
    market, stranger, pat = new_market(), ADDRESSES["stranger"], ADDRESSES["pat"]
    assert not send(market, pat, "create_job", queue="one", kind="k", reward=500, timeout_ms=1000)
    assert not send(market, ADDRESSES["quin"], "claim_job", job=1)
    market.advance(market.now_ms + DAY)
    signer, fields = {
        "credit_deposit": (NODE, {"to": stranger, "total": 1}),
        "set_access": (OPERATOR, {"queue": "one", "worker": stranger, "allowed": True}),
        "create_queue": (OPERATOR, {"queue": "three", "arbiters": [stranger]}),
        "reclaim_expired": (stranger, {"job": 1}),
    }[way_in]

    monkeypatch.setattr(guards, "MAX_ACCOUNTS", len(market.accounts))
    assert send(market, signer, way_in, **fields) == "at_capacity"
    assert not send(market, NODE, "credit_deposit", to=pat, total=9001)
    monkeypatch.setattr(guards, "MAX_ACCOUNTS", len(market.accounts) + 1)
    assert not send(market, signer, way_in, **fields)
    assert stranger in market.accounts
