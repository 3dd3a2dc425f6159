"""The order book gives the jobs that going through them all would, and a claim does not go through them all."""

import random
import sys
from collections import Counter
from itertools import count

import pytest

from piecework import rules
from piecework.protocol import instructions as i
from piecework.protocol.keys import Key
from piecework.protocol.records import Genesis
from piecework.protocol.units import Token
from piecework.rules import book, matching
from piecework.rules.market import Market
from piecework.testing import Sandbox

OPERATOR, NODE, *PEOPLE = (Sandbox.key(name).address for name in ("operator", "node", *"abcdefg"))
CREATORS, WORKERS = PEOPLE[:3], PEOPLE[3:]
HASH = bytes(32)
NEEDS = [None, {"gb": 8}, {"gb": 40}]


def fits(claim, needs):
    return needs is None or (claim.offers or {"gb": 0})["gb"] >= needs["gb"]


def send(market, signer, *orders):
    return [outcome.accepted() for outcome in rules.apply(market, signer, list(orders))][-1]


def new_market(workers=WORKERS, **terms):
    market = Market(Genesis("00" * 32, OPERATOR, NODE, Token(), 0))
    queue = i.CreateQueue("q", (NODE,), min_stake=0, retry_backoff_ms=0, **terms)
    send(market, OPERATOR, queue, *(i.Mint(address, 10**12) for address in PEOPLE))
    for worker in workers:
        send(market, worker, i.RegisterWorker("q", 0, 10_000))
    return market


class Model:
    """The rules of matching, as docs/rules.md gives them, by looking at every job."""

    def __init__(self, market):
        self.market, self.terms = market, market.queues["q"].terms
        self.blocks, self.turns, self.clock, self.at_work = set(), {}, count(1), {}

    def welcome(self, job, worker):
        return (
            worker in (job.workers or WORKERS)
            and worker not in job.exclude
            and (job.creator, worker) not in self.blocks
        )

    @staticmethod
    def asks(claim, job):
        avoided = job.creator in claim.avoid or (job.creator, job.kind) in claim.avoid_kinds
        return (
            job.kind in (claim.kinds or "xyz")
            and job.reward >= claim.min_reward
            and not avoided
            and fits(claim, job.needs)
        )

    def has_rival(self, job, worker):
        tried = job.failed_by if worker in job.failed_by else job.failed_by + job.released_by
        return worker in tried and any(
            (kind, needs) == (job.kind, NEEDS.index(job.needs))
            and other not in tried
            and self.welcome(job, other)
            and self.asks(claim, job)
            for (other, kind, needs), (time_ms, claim) in self.at_work.items()
            if time_ms >= self.market.now_ms - 10_000 and self.used(other)[job.creator] < (job.newcomer_limit or 10**6)
        )

    def used(self, worker):
        used = Counter()
        for job in self.market.jobs.values():
            if job.worker == worker and job.newcomer_limit:
                used[job.creator] += {"submitted": 1, "completed": -1}.get(job.state, 0)
        return used

    def claim(self, worker, claim):
        jobs, taken, used = list(self.market.jobs.values()), [], self.used(worker)

        def order(job):
            turn = max(self.turns.get((job.creator, kind), 0) for kind in claim.kinds or "xyz")
            return (-job.reward, turn, job.id) if self.terms.fair_share else (-job.reward, -job.priority, job.id)

        fitting = [
            job
            for job in sorted(jobs, key=lambda job: (job.reward, job.priority, -job.id))
            if job.state == "open" and job.not_before <= self.market.now_ms and self.asks(claim, job)
            if self.welcome(job, worker) and worker != job.rejected_by
            if not (job.delay and job.delay.worker == worker and job.delay.until_ms > self.market.now_ms)
            if all(self.market.jobs[id].state == "completed" for id in job.after)
            if not (self.terms.others_first and self.has_rival(job, worker))
        ]
        while len(taken) < claim.limit:
            best = {job.creator: job for job in fitting if used[job.creator] < (job.newcomer_limit or 10**6)}
            if not best:
                break
            fitting.remove(job := min(best.values(), key=order))
            taken.append(job.id)
            used[job.creator] += bool(job.newcomer_limit)
            self.turns[job.creator, job.kind] = next(self.clock)
        for creator in CREATORS:
            for key in sorted((key for key in self.turns if key[0] == creator), key=self.turns.get)[:-2]:
                del self.turns[key]
        if taken:
            self.at_work |= {
                (worker, kind, at): (self.market.now_ms, claim)
                for kind in claim.kinds or "xyz"
                for at, needs in enumerate(NEEDS)
                if fits(claim, needs)
            }
        return taken


@pytest.mark.parametrize("seed", range(12))
def test_every_claim_gets_what_the_rules_give(seed, monkeypatch):
    monkeypatch.setattr(matching, "REMEMBERED_KINDS", 2)
    monkeypatch.setattr(book, "_REMEMBERED_MACHINES", 2)
    rng, registered = random.Random(seed), WORKERS[:2]
    pick, market = rng.choice, new_market(registered, fair_share=seed % 3 > 0, others_first=seed % 4 > 0)
    model, taken = Model(market), 0

    def some(people, most):
        return tuple(rng.sample(people, pick([0, 0, rng.randint(1, most)])))

    for step in range(900):
        worker, creator, roll = pick(registered), pick(CREATORS), rng.random()
        live = [job for job in market.jobs.values() if job.state in ("open", "claimed", "submitted")]
        if step in (150, 300):
            registered = WORKERS[: len(registered) + 1]
            send(market, registered[-1], i.RegisterWorker("q", 0, 10_000))
        elif roll < 0.2 or not live:
            options = {"priority": pick([0, 0, 9]), "not_before": pick([0, 0, market.now_ms + 500])}
            options |= {"workers": some(WORKERS, 3) or None, "exclude": some(WORKERS, 2), "needs": pick([None, *NEEDS])}
            options["after"] = tuple(job.id for job in live[-1:] if job.creator == creator)
            order = i.CreateJob("q", pick("xyz"), pick([1, 2, 2]), 10**8, newcomer_limit=pick([None, 1, 3]), **options)
            send(market, creator, *[order] * pick([1, 1, 4]))
        elif roll < 0.4:
            avoid = {"avoid": some(CREATORS, 1), "avoid_kinds": tuple((one, "x") for one in some(CREATORS, 2))}
            avoid["offers"] = pick([None, {"gb": 8}, {"gb": 40}, {"gb": 80.5}])
            claim = i.ClaimJob(None, "q", pick([None, ("x",), ("y", "z", "y")]), pick([0, 0, 2]), pick([1, 5]), **avoid)
            expected = model.claim(worker, claim)
            assert send(market, worker, claim).jobs == expected
            taken += len(expected)
        elif roll < 0.43:
            send(market, creator, i.SetBlock(worker, blocked := rng.random() < 0.3))
            (model.blocks.add if blocked else model.blocks.discard)((creator, worker))
        elif roll < 0.44:
            market.book.rebuild(market.now_ms)
        elif roll < 0.5:
            market.advance(market.now_ms + pick([300, 4000]))
        elif (job := pick(live)).state == "open":
            rules.apply(market, *pick([(worker, [i.ClaimJob(job.id)]), (creator, [i.CancelJob(job.id)])]))
        elif job.state == "claimed":
            send(
                market,
                job.worker,
                pick(
                    [
                        pick(
                            [i.FailJob(job.id), i.FailJob(job.id, final=True), i.FailJob(job.id, retry_after_ms=3000)]
                        ),
                        pick([i.FailJob(job.id), i.ReleaseJob(job.id)]),
                        i.SubmitResult(job.id, HASH),
                    ]
                ),
            )
        else:
            send(market, job.creator, i.ApproveResult(job.id))
    assert taken > 100


def lines_run(action):
    lines = count()

    def trace(*_):
        next(lines)
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return next(lines)


ME, OTHER = WORKERS[:2]
KEPT_FROM_ME = {
    "named": lambda n: {"workers": (OTHER, Key(n.to_bytes(32)).address)},
    "excluded": lambda n: {"exclude": (ME, Key(n.to_bytes(32)).address)},
    "blocked": lambda n: {},
    "avoided": lambda n: {},
    "newcomer": lambda n: {"newcomer_limit": 1},
    "needs": lambda n: {"needs": {"gb": 100 + n}},
    "cheap": lambda n: {"reward": 1, "kind": f"kind{n}"},
}


@pytest.mark.parametrize("kinds", [None, ("k",)])
@pytest.mark.parametrize("fair_share", [True, False])
@pytest.mark.parametrize("reason", KEPT_FROM_ME)
def test_a_claim_costs_the_same_however_many_jobs_it_may_not_take(reason, fair_share, kinds):
    def cost(jobs):
        market, (flooder, other, _) = new_market(fair_share=fair_share), CREATORS
        send(market, flooder, i.CreateJob("q", "k", 9, newcomer_limit=1))
        send(market, ME, i.ClaimJob(queue="q"), i.SubmitResult(1, HASH))
        send(market, flooder, i.SetBlock(ME, reason == "blocked"))
        fields = [{"queue": "q", "kind": "k", "reward": 9 + n} | KEPT_FROM_ME[reason](n) for n in range(jobs)]
        send(market, flooder, *(i.CreateJob(**each) for each in fields))
        mine = send(market, other, i.CreateJob("q", "k", 5)).job
        claim = i.ClaimJob(None, "q", kinds, 2, 10, avoid=(flooder,) if reason == "avoided" else (), offers={"gb": 8})
        # A machine's first claim sorts the waiting jobs by whether they fit it.
        send(market, OTHER, i.ClaimJob(None, "q", ("none",), offers={"gb": 8}))
        lines = lines_run(lambda: send(market, ME, claim))
        assert [job.id for job in market.jobs.values() if job.state == "claimed"] == [mine]
        return lines

    assert cost(300) < 1.5 * cost(10)


def test_a_claim_costs_the_same_however_many_creators_wait_for_their_turn():
    def cost(creators):
        market, claim = new_market(), i.ClaimJob(None, "q", ("k",))
        for n in range(creators):
            send(market, OPERATOR, i.Mint(creator := Key(n.to_bytes(32)).address, 10**6))
            send(market, creator, i.CreateJob("q", "k", 5), i.CreateJob("q", "k", 5))
        assert [send(market, ME, claim).jobs for _ in range(3)] == [[1], [3], [5]]
        return lines_run(lambda: send(market, ME, claim))

    assert cost(300) < 1.5 * cost(10)
