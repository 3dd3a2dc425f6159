"""A run of like instructions has the effect that each would have alone."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from piecework import rules
from piecework.protocol import instructions as i
from piecework.protocol.records import Genesis
from piecework.protocol.transactions import Outcome
from piecework.protocol.units import Token
from piecework.rules.market import Market
from piecework.testing import Sandbox

OPERATOR, NODE, STRANGER, *TRADERS = (Sandbox.key(name).address for name in ("o", "n", "s", "a", "b", "c"))
QUEUES = {
    "plain": {"retry_backoff_ms": 0, "slash_cap_bps": 20_000},
    "taxed": {"fee_bps": 333, "slash_cap_bps": None, "slash_rate_bps": 500},
}


def opened():
    market = Market(Genesis("00", OPERATOR, NODE, Token(), 0))
    terms = {"min_stake": 100, "job_rent": 2, "min_timeout_ms": 10, "review_ms": 500}
    rules.apply(market, OPERATOR, [i.CreateQueue(name, (NODE,), **terms, **own) for name, own in QUEUES.items()])
    # The operator trades too, so that fees and payments meet in one wallet.
    for trader in (OPERATOR, *TRADERS):
        rules.apply(market, OPERATOR, [i.Mint(trader, 20_000)])
        rules.apply(market, trader, [i.RegisterWorker(name, 1000, 25) for name in QUEUES])
    return market


def a_run(market, signer, dice):
    pick, queue = dice.choice, dice.choice([*QUEUES, *QUEUES, "absent"])

    def some(state, field):
        jobs = [job for job in market.jobs.values() if job.state == state]
        ids = [job.id for job in jobs if getattr(job, field) == signer or dice.random() < 0.1]
        return dice.choices([*ids, 10**6], k=dice.randint(1, 12))

    def posting():
        options = {"priority": pick([0, 0, 1]), "not_before": pick([0, 0, market.now_ms + 50])}
        options |= {"idempotency_key": pick([None, None, str(dice.randrange(30))]), "review_ms": pick([None, 90, 501])}
        where = pick([queue] * 5 + [*QUEUES])
        return i.CreateJob(where, pick("xy"), pick([1, 30, 30, 400]), pick([9, 300, 900]), **options)

    return pick(
        [
            [posting() for _ in range(dice.randint(1, 12))],
            [i.ClaimJob(queue=queue, kinds=pick([None, ("x",)]), min_reward=pick([0, 30]), limit=pick([2, 40]))],
            [i.SubmitResult(id, dice.randbytes(32)) for id in some("claimed", "worker")],
            [i.ApproveResult(id) for id in some("submitted", "creator")],
            [i.FailJob(id) for id in some("claimed", "worker")[:3]],
        ]
    )


def alone(market, signer, order):
    if not isinstance(order, i.ClaimJob):
        return rules.apply(market, signer, [order])[0]
    first, *rest = (rules.apply(market, signer, [replace(order, limit=1)])[0] for _ in range(order.limit))
    return first if first.code else Outcome(jobs=[id for outcome in (first, *rest) for id in outcome.jobs or ()])


@pytest.mark.parametrize("seed", range(4))
def test_together_is_the_same_as_one_by_one(seed):
    dice, together, apart, codes = random.Random(seed), opened(), opened(), Counter()
    for step in range(400):
        signer = dice.choice([STRANGER, OPERATOR, *TRADERS, *TRADERS])
        orders = [order for _ in range(dice.randint(1, 3)) for order in a_run(together, signer, dice)]
        for market in (together, apart):
            market.advance(step * 10)

        outcomes = rules.apply(together, signer, orders)

        assert outcomes == [alone(apart, signer, order) for order in orders]
        one, other = together.take_effects(), apart.take_effects()
        assert (one.delta, one.events, one.attachments) == (other.delta, other.events, other.attachments)
        codes.update(outcome.code for outcome in outcomes)
    assert all(queue.payments > 20 for queue in together.queues.values())
    assert {"wrong_state", "not_allowed", "too_late", "key_conflict", "invalid", "not_found"} <= codes.keys()


def test_a_job_that_was_given_back_is_claimed_once():
    market, (creator, worker, _) = opened(), TRADERS
    rules.apply(market, creator, [i.CreateJob("plain", "x", 30)])

    *_, outcome = rules.apply(
        market, worker, [i.ClaimJob(queue="plain"), i.FailJob(1), i.ClaimJob(queue="plain", limit=5)]
    )

    assert outcome.jobs == [1]
