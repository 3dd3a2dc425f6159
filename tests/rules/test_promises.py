"""The four promises, over random play with crashes and checkpoints."""

from collections import Counter
from typing import get_args

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import piecework
from piecework.audit import Auditor, sources
from piecework.protocol.errors import Code
from piecework.protocol.instructions import INSTRUCTIONS
from piecework.protocol.limits import DAY
from piecework.protocol.queries import GetHistory, GetReport, ListJobs
from piecework.protocol.records import JobState, TaskState
from piecework.testing import Sandbox
from tests.rules.books import check_books
from tests.rules.moves import ARBITERS, EVERYONE, KEYS, QUEUES, TRADERS, Player
from tests.rules.table import send_as, snapshot_of

MOVES_PER_STEP = 12
RULE_CODES = get_args(Code)[: get_args(Code).index("bad_signature")]
RATES = st.sampled_from([1000, 0, 3333, 10_000])
TERMS = st.fixed_dictionaries(
    {
        "min_stake": st.sampled_from([100, 0, 900]),
        "job_rent": st.sampled_from([7, 0]),
        "slash_cap_bps": st.sampled_from([100_000, None, 5000]),
        "lapse_cap_bps": st.sampled_from([100_000, None, 1000]),
        **dict.fromkeys(("fair_share", "others_first"), st.sampled_from([True, False])),
        "retry_backoff_ms": st.sampled_from([300, 0]),
        **dict.fromkeys(("slash_rate_bps", "crank_reward_bps", "fail_slash_bps", "dispute_bond_bps", "fee_bps"), RATES),
        "cancel_pay_bps": RATES,
        "close_after_ms": st.sampled_from([None, 500]),
    }
)


class Play(RuleBasedStateMachine):
    def __init__(self, reached):
        super().__init__()
        self.reached = reached
        self.box = Sandbox()
        self.addresses = {name: self.box.key(name).address for name in (*EVERYONE, *KEYS)}
        self.state = snapshot_of(self.box)
        self.random = None
        self.blocks = set()

    @initialize(terms=st.tuples(TERMS, TERMS), random=st.randoms(use_true_random=True))
    def open_the_market(self, terms, random):
        self.random, self.player = random, Player(random, self.addresses)
        periods = {"min_timeout_ms": 1000, "review_ms": 3000, "arbitration_ms": 2000}
        for queue, own, panel in zip(QUEUES, terms, (ARBITERS, ARBITERS[:1]), strict=True):
            arbiters = [self.addresses[name] for name in panel]
            self.send("operator", "create_queue", {"queue": queue, "arbiters": arbiters, **periods, **own})
        for name in TRADERS:
            self.send("operator", "mint", {"to": self.addresses[name], "amount": 5000})
            for queue in QUEUES:
                self.send(name, "register_worker", {"queue": queue, "stake": 1000, "max_active": 2})

    @rule(upsets=st.lists(st.sampled_from(["restart", "checkpoint"]), max_size=2))
    def play(self, upsets):
        for _ in range(MOVES_PER_STEP):
            self.send(*self.player.move(self.state, self.box.now))
        self.box.advance(ms=self.random.choice([0, 1, 250, 500, 1000]))
        for upset in upsets:
            getattr(self.box, upset)()
            assert snapshot_of(self.box) == self.state

    def send(self, name, op, fields):
        before, key = self.state, self.addresses[name]
        grant = before["grants"].get(key)
        signer = grant.account if grant else key
        try:
            send_as(self.box, name, op, fields)
        except piecework.Refused as refusal:
            self.reached.add(refusal.code)
            assert snapshot_of(self.box) == before, "a refusal changes nothing"
            return
        self.state = after = snapshot_of(self.box)
        self.reached |= {op, *((noun, it["state"]) for noun in ("jobs", "tasks") for it in after[noun].values())}

        check_books(after)
        if grant:
            assert grant.is_live(self.box.now) and op not in ("transfer", "burn", "grant", "withdraw_stake")
            if grant.cap is not None:
                assert before["wallets"][signer] - after["wallets"][signer] <= grant.left_at(self.box.now)
        if op == "set_block":
            (self.blocks.add if fields["blocked"] else self.blocks.discard)((signer, fields["worker"]))
        for id, job in after["jobs"].items():
            if job["worker"] and job["worker"] != before["jobs"].get(id, {}).get("worker"):
                work = after["tasks"].get(job["task"], job)
                assert signer in (work["workers"] or [signer]) and signer not in work["exclude"]
                assert (job["creator"], signer) not in self.blocks and job["creator"] not in fields.get("avoid", ())
                assert signer != job["rejected_by"] and not before["accounts"][signer]["removed"]
                assert not work["needs"] or fields["offers"]["gb"] >= work["needs"]["gb"]
        assert after["supply"] - before["supply"] == {"mint": 1, "burn": -1}.get(op, 0) * fields.get("amount", 0)
        for address, wallet in before["wallets"].items():
            assert address == signer or after["wallets"][address] >= wallet, "only its owner takes from a wallet"
        for name, queue in before["queues"].items():
            assert after["queues"][name]["terms"] == queue["terms"]
        for key, was in before["workers"].items():
            worker = after["workers"][key]
            if worker["active"] > was["active"]:
                assert worker["address"] == signer and worker["active"] <= worker["max_active"]
            if worker["stake"] < was["stake"] and worker["address"] != signer:
                assert op in ("reclaim_expired", "resolve_dispute") or before["jobs"][fields["job"]]["heartbeats"]
                assert op in ("reclaim_expired", "resolve_dispute", "reclaim_silent", "release_job")
                assert was["stake"] - worker["stake"] <= before["jobs"][fields["job"]]["slash"]

    def teardown(self):
        with self.box:
            if self.random is not None:
                self.leave_a_rejected_job()
                self.box.advance(ms=DAY)
                for name in self.random.sample(EVERYONE, len(EVERYONE)):
                    self.leave_alone(name)
                assert not any(self.state["vaults"].values())
                for address in map(self.addresses.get, EVERYONE):
                    self.check_history(address)
                self.check_closed()
                self.check_replay()
                self.replace_the_operator()

    def leave_a_rejected_job(self):
        """In random play somebody nearly always claims a rejected job before it is due to be ended."""
        creator, rejecter, other = self.random.sample(TRADERS, 3)
        self.send(other, "claim_job", {"queue": QUEUES[0], "kinds": ["last"]})
        self.send(creator, "create_job", {"queue": QUEUES[0], "kind": "last", "reward": 3})
        for id in [id for id, job in self.state["jobs"].items() if job["kind"] == "last"]:
            self.send(rejecter, "claim_job", {"job": id})
            self.send(rejecter, "fail_job", {"job": id, "final": True})

    def replace_the_operator(self):
        """This comes last, because the snapshots are read with the operator's first key."""
        send_as(self.box, "operator", "rotate_key", {"role": "operator", "key": self.box.key("successor").address})
        self.reached.add("rotate_key")
        self.box.restart()
        pause = {"queue": QUEUES[0], "paused": True}
        send_as(self.box, "successor", "pause_queue", pause)
        with pytest.raises(piecework.Refused, match="was replaced"):
            send_as(self.box, "operator", "pause_queue", pause)

    def leave_alone(self, name):
        """Nobody else signs anything, and only what this key is a party to is touched."""
        me = self.addresses[name]
        for schedule in self.state["schedules"].values():
            if schedule.creator == me:
                self.send(name, "remove_schedule", {"name": schedule.name})
        for _ in range(4):
            for id, task in self.state["tasks"].items():
                if task["state"] == "accepting_bids" and me in (task["creator"], *(bid.worker for bid in task["bids"])):
                    self.send(name, "cancel_bid" if me == task["creator"] else "withdraw_bid", {"task": id})
            for id, job in self.state["jobs"].items():
                op = _WAY_OUT_OF_JOB.get(job["state"], "close_job")
                if job["state"] == "open" and job["due_ms"] and me == job["creator"]:
                    self.send(name, "end_job", {"job": id})
                if me in (job["creator"], job["worker"]):
                    self.send(name, op, {"job": id})
        for id, task in self.state["tasks"].items():
            if task["creator"] == me:
                for op in ("mark_as_submitted", "mark_as_failed", "complete_task", "close_task"):
                    self.send(name, op, {"task": id})
        for queue in QUEUES:
            self.send(name, "deregister_worker", {"queue": queue})
        assert not self.state["accounts"].get(me, {}).get("escrowed")
        assert not any(me in stakes for stakes in self.state["stakes"].values())

    def check_replay(self):
        """The market has restarted many times, and the audit never does."""
        operator = self.box.client("operator")
        sources.audit(sources.served_source(operator.genesis, operator.read), Auditor(), [], lambda _: None)

    def check_history(self, address):
        wallet, after, moved = 0, 0, Counter()
        while after is not None:
            page = self.box.client("operator").read(GetHistory(address=address, after=after))
            for event in (event for moment in page.moments for event in moment.events):
                wallet += event.wallet_change
                assert event.wallet == wallet
                moved[event.what] += event.amount
            after = page.next
        assert wallet == self.state["wallets"].get(address, 0)
        self.check_report(address, moved)

    def check_report(self, address, moved):
        """`moved` has the sums of the account's statement. Nothing of its money is in escrow any more."""
        read = self.box.client("operator").read
        worked, created = (read(GetReport(**{part: address})).total for part in ("worker", "creator"))
        assert (worked.earned, worked.slashed) == (moved["paid"], moved["slashed"])
        put_in = sum(moved[what] for what in ("posted", "disputed", "task_created", "bidding_opened"))
        returned = ("cancelled", "expired", "dispute_split", "closed", "escrow_returned", "task_closed", "bond_award")
        assert put_in - sum(moved[what] for what in returned) == created.spent + created.bonds - worked.bonds
        if address == self.addresses["operator"]:
            assert read(GetReport()).total.fees == moved["fee"]
        else:
            assert created.compensation == moved["slash_award"]

    def check_closed(self):
        read = self.box.client("operator").read
        total, jobs = read(GetReport()).total, read(ListJobs(closed=True, limit=1000)).jobs
        assert total.posted == total.completed + total.expired + total.cancelled
        assert total.completed == sum(job.state == "completed" for job in jobs)
        for name, queue in self.state["queues"].items():
            assert queue["closed_jobs"] == Counter(job.state for job in jobs if job.queue == name)


_WAY_OUT_OF_JOB = {
    "open": "cancel_job",
    "claimed": "reclaim_expired",
    "submitted": "approve_result",
    "disputed": "expire_dispute",
}


def test_the_promises_hold_over_random_play():
    reached = set()
    # A failure is not shrunk: that takes minutes, and the moves all come from one seed.
    budget = settings(
        max_examples=12,
        stateful_step_count=40,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(7420)(lambda: Play(reached)), settings=budget)

    everything = {
        *INSTRUCTIONS.keys() - {"credit_deposit", "withdraw", "mark_root"},
        *RULE_CODES,
        *(("jobs", state) for state in get_args(JobState)),
        *(("tasks", state) for state in get_args(TaskState)),
    }
    assert everything - reached == set()
