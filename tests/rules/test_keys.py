"""Grants, members and replaced keys."""

import pytest

from piecework import rules
from piecework.protocol import instructions as i
from piecework.protocol.errors import Refused
from piecework.protocol.records import Genesis
from piecework.protocol.units import Token
from piecework.rules import grants
from piecework.rules.market import Market
from piecework.testing import Sandbox
from tests.rules.table import DAY, FUNDS, HASH, RENT, REVIEW, STAKE, TIMEOUT, snapshot_of

JOB = {"queue": "q", "kind": "k", "reward": 500, "timeout_ms": TIMEOUT}
COST = 500 + RENT


def spent(t, key):
    return snapshot_of(t.box)["grants"][key.address].spent_at(t.box.now)


def test_a_work_key_earns_for_its_owner_and_revoking_it_strands_no_job(t):
    t.open(t.wes)
    t.wes.grant(key=t.box1.address, can=["work"])
    t.wes.grant(key=t.box2.address, can=["work"])
    t.box1.claim_job(job=(job := t.post()))
    t.wes.revoke(key=t.box1.address)
    assert "was revoked" in t.refuses("not_allowed", t.box1.submit_result, job=job, hash=HASH)
    t.box2.submit_result(job=job, hash=HASH)
    with t.moves(wes=500):
        t.cora.approve_result(job=job)


def test_no_grant_moves_money_out_or_acts_as_the_operator(t):
    t.open(t.wes)
    everything = ["post", "review", "work", "rule", "read"]
    t.wes.grant(key=t.bot.address, can=everything)
    t.operator.grant(key=t.aide.address, can=everything)
    t.refuses("not_allowed", t.bot.transfer, to=t.cora.address, amount=1)
    t.refuses("not_allowed", t.bot.burn, amount=1)
    t.refuses("not_allowed", t.bot.withdraw_stake, queue="q", amount=1)
    t.refuses("not_allowed", t.bot.deregister_worker, queue="q")
    t.refuses("not_allowed", t.bot.grant, key=t.sam.address, can=["post"])
    t.refuses("not_allowed", t.bot.revoke, key=t.aide.address)
    t.refuses("not_allowed", t.aide.mint, to=t.wes.address, amount=1)


def test_a_work_key_adds_stake_only_within_a_cap(t):
    t.open(t.wes)
    t.wes.grant(key=t.bot.address, can=["work"])
    t.refuses("not_allowed", t.bot.add_stake, queue="q", amount=1)
    t.wes.grant(key=t.bot.address, can=["work"], cap=10)
    t.bot.add_stake(queue="q", amount=10)
    t.refuses("insufficient_funds", t.bot.add_stake, queue="q", amount=1)


def test_only_an_unused_key_is_granted_and_it_cannot_be_paid(t):
    t.open(t.wes)
    t.refuses("already_exists", t.cora.grant, key=t.wes.address, can=["work"])
    t.cora.grant(key=t.bot.address, can=["read"])
    t.refuses("already_exists", t.wes.grant, key=t.bot.address, can=["work"])
    t.refuses("not_allowed", t.wes.transfer, to=t.bot.address, amount=1)
    t.refuses("not_allowed", t.operator.mint, to=t.bot.address, amount=1)
    t.refuses("not_allowed", t.operator.set_access, queue="q", worker=t.bot.address, allowed=True)


def test_a_cap_holds_within_one_transaction_and_refunds_free_it(t):
    t.open()
    t.cora.grant(key=t.bot.address, can=["post"], cap=2 * COST)
    outcomes = t.box.send_once("bot", [i.CreateJob(**JOB)] * 3)
    assert [outcome.code for outcome in outcomes] == [None, None, "insufficient_funds"]
    t.cora.grant(key=t.bot.address, can=["post"], cap=2 * COST)
    t.refuses("insufficient_funds", t.bot.create_job, **JOB)
    t.bot.cancel_job(job=1)
    t.bot.close_job(job=1)
    assert spent(t, t.bot) == COST


def test_a_cap_starts_afresh_each_period_and_an_old_refund_adds_nothing_to_it(t):
    t.open()
    t.cora.grant(key=t.bot.address, can=["post"], cap=COST, per_ms=DAY, expires_ms=t.box.now + 2 * DAY)
    t.bot.create_job(**JOB)
    t.wait(DAY - 1)
    t.refuses("insufficient_funds", t.bot.create_job, **JOB)
    t.wait(1)
    t.bot.create_job(**JOB)
    t.bot.cancel_job(job=1)
    assert spent(t, t.bot) == COST
    t.wait(DAY + 1)
    assert "has expired" in t.refuses("not_allowed", t.bot.create_job, **JOB)


def test_a_cap_covers_auctions_and_bonds(t):
    t.open(t.wes, dispute_bond_bps=10_000)
    t.cora.grant(key=t.bot.address, can=["post"], cap=350)
    task = t.bot.create_task(queue="q", kind="k", price=100)["task"]
    t.bot.open_bidding(task=task)
    assert spent(t, t.bot) == 300 + 4 * RENT
    job = t.wes.place_bid(task=task, price=80)["job"]
    t.bot.close_bidding(task=task)
    t.wes.submit_result(job=job, hash=HASH)
    t.bot.dispute_result(job=job)
    assert spent(t, t.bot) == 80 + 2 * RENT + 80


def test_paying_for_the_work_of_another_key_needs_review_and_counts(t):
    t.open(t.wes, max_active=3)
    first, second, running = t.submitted(), t.submitted(), t.claimed()
    t.cora.grant(key=t.bot.address, can=["post"])
    t.refuses("not_allowed", t.bot.approve_result, job=first)
    t.refuses("not_allowed", t.bot.cancel_job, job=running, running=True)
    t.cora.grant(key=t.phone.address, can=["review"], cap=750)
    t.phone.approve_result(job=first)
    t.refuses("insufficient_funds", t.phone.approve_result, job=second)
    t.phone.cancel_job(job=running, running=True)
    assert spent(t, t.phone) == 750


def test_a_key_that_revokes_itself_stops_within_the_transaction(t):
    t.open()
    t.cora.grant(key=t.bot.address, can=["post"])
    outcomes = t.box.send_once("bot", [i.Revoke(t.bot.address), i.CreateJob(**JOB)])
    assert [outcome.code for outcome in outcomes] == [None, "not_allowed"]


def test_ended_grants_make_room_for_new_ones(t, monkeypatch):
    monkeypatch.setattr(grants, "MAX_GRANTS", 1)
    t.open()
    t.cora.grant(key=t.monday.address, can=["read"], expires_ms=t.box.now + DAY)
    t.box.checkpoint()
    t.refuses("at_capacity", t.cora.grant, key=t.tuesday.address, can=["read"])
    t.wait(DAY + 1)
    t.cora.grant(key=t.tuesday.address, can=["read"])
    assert list(snapshot_of(t.box)["grants"]) == [t.tuesday.address]


def test_a_rule_key_casts_its_arbiters_one_vote(t):
    t.open(t.wes, arbiters=[t.ada.address, t.abe.address])
    t.ada.grant(key=t.bot.address, can=["rule"])
    t.bot.resolve_dispute(job=(job := t.disputed()), worker_wins=True)
    t.refuses("already_voted", t.ada.resolve_dispute, job=job, worker_wins=True)


def test_a_name_is_unique_and_shows_in_refusals(t):
    t.open(t.wes)
    t.operator.name_member(member=t.cora.address, name="cora")
    for name in ("cora", "operator"):
        t.refuses("already_exists", t.operator.name_member, member=t.wes.address, name=name)
    for name in (t.cora.address.lower(), "Cora", "c\N{CYRILLIC SMALL LETTER O}ra"):
        t.refuses("invalid", t.operator.name_member, member=t.wes.address, name=name)
    assert "(cora)" in t.refuses("not_allowed", t.wes.cancel_job, job=t.post())
    t.operator.name_member(member=t.cora.address, name=None)
    t.operator.name_member(member=t.wes.address, name="cora")


def test_a_removed_member_finishes_and_leaves_and_an_invitation_lets_it_back(t):
    t.open(t.wes, max_active=2)
    job = t.claimed()
    t.wes.publish_kind(kind="k", description="Counts words.")
    t.operator.remove_member(member=t.wes.address)
    t.operator.mint(to=t.wes.address, amount=1)
    assert not snapshot_of(t.box)["kinds"]
    t.refuses("not_allowed", t.wes.claim_job, queue="q")
    t.refuses("not_allowed", t.wes.create_job, **JOB)
    t.refuses("not_allowed", t.wes.grant, key=t.bot.address, can=["work"])
    t.wes.submit_result(job=job, hash=HASH)
    t.cora.approve_result(job=job)
    t.wes.deregister_worker(queue="q")
    t.wes.burn(amount=FUNDS + 501 - STAKE)
    t.operator.set_access(queue="q", worker=t.wes.address, allowed=True)
    t.wes.register_worker(queue="q", stake=STAKE)
    t.wes.claim_job(job=t.post())


def test_no_access_means_no_posting_unless_the_terms_say_otherwise(t):
    t.open(invite_only=True)
    t.refuses("not_allowed", t.post)
    t.operator.set_access(queue="q", worker=t.cora.address, allowed=True)
    task = t.created()
    t.operator.set_access(queue="q", worker=t.cora.address, allowed=False)
    t.refuses("not_allowed", t.cora.open_bidding, task=task)

    t.operator.create_queue(queue="old", arbiters=[t.ada.address], invite_only=True, invite_creators=False, job_rent=0)
    t.post(queue="old")
    t.operator.set_access(queue="old", worker=t.cora.address, allowed=False)
    t.refuses("not_allowed", t.post, queue="old")


def test_anyone_closes_finished_work_only_in_a_queue_that_says_so(t):
    t.open(t.wes, close_after_ms=REVIEW)
    t.operator.create_queue(queue="kept", arbiters=[t.ada.address], job_rent=0)
    paid, kept, task = t.submitted(), t.post(queue="kept"), t.bidding()
    t.cora.approve_result(job=paid)
    t.cora.cancel_job(job=kept)
    t.cora.cancel_bid(task=task)
    t.wait(REVIEW)
    t.refuses("not_allowed", t.node.close_job, job=paid)
    t.refuses("not_allowed", t.node.close_task, task=task)
    t.wait(1)
    t.refuses("not_allowed", t.node.close_job, job=kept)
    with t.moves(cora=2 * RENT):
        t.node.close_job(job=paid)
        t.node.close_task(task=task)


OPERATOR, NODE, NEW, NEWER, BOT = (Sandbox.key(name).address for name in ("operator", "node", "new", "newer", "bot"))


def codes(market, key, *orders):
    return [outcome.code for outcome in rules.apply(market, key, list(orders))]


def test_a_new_operator_key_takes_over_the_account_and_the_old_ones_have_nothing():
    market = Market(Genesis("00" * 32, OPERATOR, NODE, Token(), 0))
    assert (
        codes(market, OPERATOR, i.Mint(OPERATOR, 9), i.Grant(BOT, ("post",)), i.RotateKey(NEW, "operator"))
        == [None] * 3
    )
    assert codes(market, OPERATOR, i.Burn(1)) == codes(market, BOT, i.SetBlock(NODE, True)) == ["not_allowed"]
    assert codes(market, NEW, i.Burn(1), i.RotateKey(OPERATOR, "operator"), i.RotateKey(NEWER, "operator")) == [
        None,
        "already_exists",
        None,
    ]
    assert codes(market, NEW, i.Mint(NEW, 1), i.Burn(1)) == ["not_allowed", "insufficient_funds"]
    assert (market.operator, market.account_of(NEWER), market.accounts[OPERATOR].wallet) == (NEWER, OPERATOR, 8)


def test_only_the_operator_replaces_the_node_key():
    market = Market(Genesis("00" * 32, OPERATOR, NODE, Token(), 0))
    market.advance(100)
    assert codes(market, NODE, i.RotateKey(NEW, "node")) == ["not_allowed"]
    assert codes(market, OPERATOR, i.RotateKey(NEW, "node")) == codes(market, NEW, i.Resume(1)) == [None]
    with pytest.raises(Refused, match="was replaced"):
        market.account_of(NODE)


def test_nobody_takes_a_deposit_by_granting_the_depositors_key():
    market = Market(Genesis("00" * 32, OPERATOR, NODE, Token(), 0, vault=NEWER))
    assert codes(market, OPERATOR, i.Grant(BOT, ("post",)), i.RotateKey(NEW, "node")) == [None, None]
    assert codes(market, NEW, i.CreditDeposit(BOT, 5)) == codes(market, BOT, i.Withdraw(5)) == [None]


def test_a_withdrawal_goes_to_the_present_key_of_its_account():
    market = Market(Genesis("00" * 32, OPERATOR, NODE, Token(), 0, vault=NEWER))
    assert codes(market, OPERATOR, i.RotateKey(NEW, "operator")) == [None]
    assert codes(market, NODE, i.CreditDeposit(OPERATOR, 5), i.CreditDeposit(NEW, 2)) == [None, None]
    assert codes(market, NEW, i.Withdraw(7)) == [None]
    assert (market.accounts[OPERATOR].withdrawn, market.accounts[NEW].withdrawn) == (0, 7)
