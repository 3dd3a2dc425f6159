"""Money, queues, access and outages."""

import pytest
from msgspec.structs import asdict

from piecework import rules
from piecework.protocol.instructions import Burn, CreditDeposit, Mint, Withdraw
from piecework.protocol.records import Genesis
from piecework.protocol.units import Token
from piecework.rules.market import Market
from piecework.testing import Sandbox
from tests.rules.table import ARBITRATION, BIDDING, DAY, FUNDS, HASH, REVIEW, STAKE, TIMEOUT

MOST = 2**64 - 1


def test_credit_is_minted_moved_and_burned(t):
    t.refuses("not_allowed", t.node.mint, to=t.cora.address, amount=1)
    with t.moves(cora=60, wes=31):
        t.operator.mint(to=t.cora.address, amount=100)
        t.refuses("not_found", t.cora.transfer, to=t.wes.address, amount=30)
        t.operator.mint(to=t.wes.address, amount=1)
        t.cora.transfer(to=t.wes.address, amount=30)
        t.cora.transfer(to=t.cora.address, amount=70)
        t.cora.burn(amount=10, memo="invoice 12")
    assert t.box.snapshot()["supply"] == 91
    t.refuses("insufficient_funds", t.cora.burn, amount=61)
    message = t.refuses("insufficient_funds", t.cora.transfer, to=t.wes.address, amount=61)
    assert f"piecework mint {t.cora.address} 0.000001" in message


def test_the_largest_integers_are_kept_exactly(t):
    t.open(t.wes, fee_bps=1)
    room = MOST - 2 * FUNDS
    t.refuses("overflow", t.operator.mint, to=t.cora.address, amount=room + 1)
    t.operator.mint(to=t.cora.address, amount=room)
    t.post(1, not_before=MOST)
    job = t.submitted(room)
    with t.moves(wes=room - room // 10_000, operator=room // 10_000):
        t.cora.approve_result(job=job)
    for missing in (0, MOST):
        t.refuses("not_found", t.cora.cancel_job, job=missing)
        t.refuses("not_found", t.cora.close_task, task=missing)


def test_malformed_instructions_are_invalid(t):
    t.open(t.wes)
    job = {"queue": "q", "kind": "k", "reward": 1}
    for wrong in (
        *({"reward": reward} for reward in (0, -1, 1.0, "1", True, None, MOST + 1)),
        *({"kind": kind} for kind in ("", "a b", "k\n", "k" * 65)),
        *({"timeout_ms": ms} for ms in (9999, 30 * DAY + 1)),
        {"max_retries": 101},
        {"priority": 256},
        {"review_ms": REVIEW + 1},
        {"payload_hash": HASH.upper()},
        {"idempotency_key": "k" * 201},
        {"colour": "red"},
    ):
        t.refuses("invalid", t.cora.create_job, **job | wrong)
    for wrong in ({"seats": 4}, {"seats": 1, "min_results": 2}, {"bidding_ms": 0}, {"timeout_ms": 9999}):
        t.refuses("invalid", t.cora.create_task, queue="q", kind="k", price=1, **wrong)
    for wrong in ({}, {"job": 1, "queue": "q"}, {"job": 1, "limit": 2}, {"queue": "q", "limit": 1001}):
        t.refuses("invalid", t.wes.claim_job, **wrong)
    t.refuses("invalid", t.operator.mint, to="0" * 44, amount=1)
    t.refuses("invalid", t.operator.drain_vault, queue="q")


def test_a_queue_has_these_terms_by_default(t):
    arbiters = tuple(person.address for person in (t.ada, t.abe, t.ash, t.operator))
    t.operator.create_queue(queue="q", arbiters=arbiters)
    assert asdict(t.box.snapshot()["queues"]["q"]["terms"]) == {
        "arbiters": arbiters,
        "arbiter_threshold": 3,
        "min_stake": 10_000_000,
        "slash_rate_bps": 1000,
        "slash_cap_bps": 100_000,
        "crank_reward_bps": 2000,
        "fail_slash_bps": 0,
        "dispute_bond_bps": 10_000,
        "fee_bps": 0,
        "job_rent": 2000,
        "min_timeout_ms": 10_000,
        "review_ms": DAY,
        "arbitration_ms": 7 * DAY,
        "retry_backoff_ms": 1000,
        "invite_only": False,
        "fair_share": True,
        "lapse_cap_bps": 100_000,
        "others_first": True,
        "cancel_pay_bps": 5000,
        "invite_creators": True,
        "close_after_ms": None,
    }


def test_only_the_operator_makes_a_queue_and_only_once(t):
    t.open()
    ada, abe = t.ada.address, t.abe.address
    t.refuses("already_exists", t.operator.create_queue, queue="q", arbiters=[abe])
    t.refuses("not_allowed", t.cora.create_queue, queue="r", arbiters=[abe])
    for wrong in ({"arbiters": []}, {"arbiters": [ada, ada]}, {"arbiter_threshold": 1}, {"fee_bps": 10_001}):
        t.refuses("invalid", t.operator.create_queue, **{"queue": "r", "arbiters": [ada, abe]} | wrong)
    t.refuses("not_found", t.cora.create_job, queue="r", kind="k", reward=1)


def test_strangers_and_arbiters_take_no_part(t):
    t.open(min_stake=0, job_rent=0)
    for person, code in ((t.sam, "not_allowed"), (t.ada, "conflict_of_interest")):
        t.refuses(code, person.create_job, queue="q", kind="k", reward=1)
        t.refuses(code, person.create_task, queue="q", kind="k", price=1)
        t.refuses(code, person.register_worker, queue="q", stake=0)
    t.cora.transfer(to=t.ada.address, amount=1)


def test_a_pause_stops_new_work_and_nothing_else(t):
    t.open(t.wes, t.wyn, t.wil)
    held, waiting, idle, task = t.claimed(), t.post(idempotency_key="k"), t.created(), t.bidding()
    t.wyn.place_bid(task=task, price=50)
    t.refuses("not_allowed", t.cora.pause_queue, queue="q", paused=True)
    t.operator.pause_queue(queue="q", paused=True)

    t.refuses("paused", t.post)
    t.refuses("paused", t.created)
    t.refuses("paused", t.wil.claim_job, job=waiting)
    t.refuses("paused", t.wil.claim_job, queue="q")
    t.refuses("paused", t.cora.open_bidding, task=idle)
    t.refuses("paused", t.wil.place_bid, task=task, price=50)
    assert t.post(idempotency_key="k") == waiting
    t.wes.submit_result(job=held, hash=HASH)
    t.cora.approve_result(job=held)
    t.cora.close_bidding(task=task)
    t.wes.deregister_worker(queue="q")

    t.operator.pause_queue(queue="q", paused=False)
    t.wil.claim_job(job=waiting)


def test_a_worker_that_loses_access_can_finish_and_leave(t):
    t.open(t.wes, max_active=2)
    job, task = t.claimed(), t.bidding()
    t.refuses("not_allowed", t.cora.set_access, queue="q", worker=t.wes.address, allowed=False)
    t.operator.set_access(queue="q", worker=t.wes.address, allowed=False)
    t.refuses("not_allowed", t.wes.claim_job, queue="q")
    t.refuses("not_allowed", t.wes.place_bid, task=task, price=1)
    with t.moves(wes=500 + STAKE):
        t.wes.submit_result(job=job, hash=HASH)
        t.cora.approve_result(job=job)
        t.wes.deregister_worker(queue="q")
    t.refuses("not_allowed", t.wes.register_worker, queue="q", stake=STAKE)


def test_an_invitation_gives_access_and_membership(t):
    t.open(invite_only=True, min_stake=0)
    t.refuses("not_allowed", t.cora.register_worker, queue="q", stake=0)
    t.operator.set_access(queue="q", worker=t.sam.address, allowed=True)
    t.sam.register_worker(queue="q", stake=0)


def test_resume_moves_every_deadline_and_window(t):
    t.open(t.wes, max_active=3)
    disputed, submitted, claimed, task = t.disputed(), t.submitted(), t.claimed(), t.bidding()
    start, down_ms = t.box.now, 10 * ARBITRATION
    t.wait(down_ms)
    t.refuses("not_allowed", t.operator.resume, down_ms=down_ms)
    t.refuses("invalid", t.node.resume, down_ms=down_ms + 1)
    t.node.resume(down_ms=down_ms)
    t.refuses("invalid", t.node.resume, down_ms=1)

    for length, code, send, subject in (
        (BIDDING, "too_early", t.sam.failed_bids, {"task": task}),
        (TIMEOUT, "too_early", t.sam.reclaim_expired, {"job": claimed}),
        (REVIEW, "not_allowed", t.sam.approve_result, {"job": submitted}),
        (ARBITRATION, "too_early", t.sam.expire_dispute, {"job": disputed}),
    ):
        t.wait(start + down_ms + length - t.box.now)
        t.refuses(code, send, **subject)
        t.wait(1)
        send(**subject)


def test_a_market_on_credit_has_no_deposits_or_withdrawals(t):
    t.open()
    t.refuses("not_allowed", t.node.credit_deposit, to=t.cora.address, total=5)
    t.refuses("not_allowed", t.cora.withdraw, amount=5)


OPERATOR, NODE, HOLDER, VAULT = (Sandbox.key(name).address for name in ("operator", "node", "holder", "vault"))


@pytest.mark.parametrize(
    ("signer", "instruction", "code", "wallet"),
    [
        (NODE, CreditDeposit(HOLDER, 130), None, 130),
        (NODE, CreditDeposit(HOLDER, 100), "already_exists", 100),
        (NODE, CreditDeposit(OPERATOR, MOST), "overflow", 100),
        (OPERATOR, CreditDeposit(HOLDER, 130), "not_allowed", 100),
        (HOLDER, Withdraw(40), None, 60),
        (HOLDER, Withdraw(101), "insufficient_funds", 100),
        (HOLDER, Burn(1), "not_allowed", 100),
        (OPERATOR, Mint(HOLDER, 1), "not_allowed", 100),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_backed_market_holds_deposits_less_withdrawals(signer, instruction, code, wallet):
    market = Market(Genesis("00", OPERATOR, NODE, Token(), 0, VAULT))
    rules.apply(market, NODE, [CreditDeposit(HOLDER, 100)])

    assert rules.apply(market, signer, [instruction])[0].code == code
    account = market.accounts[HOLDER]
    assert account.member
    assert market.totals.supply == account.wallet == account.credited - account.withdrawn == wallet
