"""A small market to work examples in. Every instruction is followed by a check of the books."""

from contextlib import contextmanager
from copy import copy

import msgspec
import pytest
from msgspec.structs import replace

import piecework
from piecework.protocol.transactions import build
from tests.rules.books import check_books

HASH = "ab" * 32
SECOND, HOUR, DAY = 1000, 3_600_000, 86_400_000
RENT, STAKE, FUNDS = 7, 2000, 100_000
TIMEOUT, REVIEW, ARBITRATION, BIDDING = 60_000, 100_000, 200_000, 10_000
TERMS = {"min_stake": 1000, "job_rent": RENT, "review_ms": REVIEW, "arbitration_ms": ARBITRATION, "dispute_bond_bps": 0}


def snapshot_of(box):
    """The sandbox's snapshot with the records that it leaves out."""
    market = box._market.node.service().engine.market
    owned = {
        field: {key: copy(record) for key, record in getattr(market, field).items()}
        for field in ("grants", "kinds", "schedules")
    }
    return box.snapshot() | owned | {"names": dict(market.names), "rotations": market.rotations}


def send_as(box, name, op, fields):
    """Send an instruction with no client, which would refuse to connect with a key whose grant has ended."""
    [outcome] = box.send_once(name, [build(op, fields)])
    return msgspec.to_builtins(replace(outcome.accepted(), existing=None))


class Person:
    """`person.cancel_job(job=1)` sends that instruction."""

    def __init__(self, table, name):
        self._table, self._name = table, name
        self.address = table.box.key(name).address

    def __getattr__(self, op):
        def send(**fields):
            outcome = send_as(self._table.box, self._name, op, fields)
            check_books(snapshot_of(self._table.box))
            return outcome

        return send


class Table:
    """`cora` creates; `wes`, `wyn`, `wil` and `wan` work; `ada`, `abe` and `ash` arbitrate; `sam` is a stranger."""

    def __init__(self, box):
        self.box = box
        self._names = {}

    def __getattr__(self, name):
        person = Person(self, name)
        self._names[person.address] = name
        setattr(self, name, person)
        return person

    def open(self, *workers, max_active=1, **terms):
        """The queue `q`, with credit for `cora`, and `workers` staked in it."""
        self.operator.create_queue(**{"queue": "q", "arbiters": [self.ada.address]} | TERMS | terms)
        for person in (self.cora, *workers):
            self.operator.mint(to=person.address, amount=FUNDS)
        for worker in workers:
            worker.register_worker(queue="q", stake=STAKE, max_active=max_active)

    def post(self, reward=500, **fields):
        return self.cora.create_job(**{"queue": "q", "kind": "k", "reward": reward, "timeout_ms": TIMEOUT} | fields)[
            "job"
        ]

    def claimed(self, reward=500, **fields):
        job = self.post(reward, **fields)
        self.wes.claim_job(job=job)
        return job

    def submitted(self, reward=500, **fields):
        job = self.claimed(reward, **fields)
        self.wes.submit_result(job=job, hash=HASH)
        return job

    def disputed(self, reward=500):
        job = self.submitted(reward)
        self.cora.dispute_result(job=job)
        return job

    def created(self, **fields):
        return self.cora.create_task(**{"queue": "q", "kind": "k", "price": 100, "timeout_ms": TIMEOUT} | fields)[
            "task"
        ]

    def bidding(self, **fields):
        task = self.created(**fields)
        self.cora.open_bidding(task=task)
        return task

    def awarded(self, *workers, **fields):
        """A task and its jobs, each won for 80."""
        task = self.bidding(**fields)
        jobs = [worker.place_bid(task=task, price=80)["job"] for worker in workers]
        self.cora.close_bidding(task=task)
        return task, jobs

    def wait(self, ms):
        self.box.advance(ms=ms)

    def job(self, id, *fields):
        return _pick(self.box.snapshot()["jobs"][id], fields or ["state"])

    def task(self, id, *fields):
        return _pick(self.box.snapshot()["tasks"][id], fields or ["state"])

    def worker(self, person, *fields):
        return _pick(self.box.snapshot()["workers"]["q", person.address], fields)

    @contextmanager
    def moves(self, **expected):
        """Within the block, exactly these wallets change, by exactly this much."""
        before = self.box.snapshot()["wallets"]
        yield
        changes = {
            self._names[address]: wallet - before.get(address, 0)
            for address, wallet in self.box.snapshot()["wallets"].items()
            if wallet != before.get(address, 0)
        }
        assert changes == expected

    def refuses(self, code, send, **fields):
        before = snapshot_of(self.box)
        with pytest.raises(piecework.Refused) as refusal:
            send(**fields)
        assert refusal.value.code == code, refusal.value
        assert snapshot_of(self.box) == before
        return str(refusal.value)


def _pick(record, fields):
    return record[fields[0]] if len(fields) == 1 else tuple(record[field] for field in fields)
