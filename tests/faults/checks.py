"""Holds the log against what the market's users were told. A broken promise is an AssertionError."""

from collections import Counter
from hashlib import sha256

import msgspec

from piecework.protocol.transactions import transaction_id
from piecework.store.log import decode_entry, decode_events


def fingerprint(outcomes):
    return sha256(msgspec.msgpack.encode(outcomes)).hexdigest()[:16]


class Checker:
    """Give it the log's entries in order, and then whatever was acknowledged before they were read."""

    def __init__(self, live_workers, timeout_ms, far_worker=None):
        self._live_workers = live_workers
        # Its jobs have a longer timeout.
        self._far_worker = far_worker
        self._timeout_ms = timeout_ms
        self._transactions = {}
        self._burns = set()
        self._claimed_ms = {}
        self._paid = set()
        self._slashed = set()
        self._cancelled = set()
        self._acknowledged_jobs = set()
        self._acknowledged_numbers = set()
        self.position = 0
        self.posted = Counter()
        self.tally = Counter()

    def entry(self, stored):
        self.position = stored.position
        for logged in decode_entry(stored.body).transactions:
            id = transaction_id(logged.message).hex()
            assert id not in self._transactions, f"transaction {id} was committed twice"
            self._transactions[id] = (stored.position, fingerprint(logged.outcomes), len(logged.outcomes))
        for event in decode_events(stored.history):
            self._event(event, stored.time_ms)

    def _event(self, event, time_ms):
        what, job = event.what, event.job
        if what == "posted":
            self.posted[event.address] += 1
        elif what == "claimed":
            self._claimed_ms[job] = time_ms
        elif what == "submitted":
            is_late = time_ms - self._claimed_ms.pop(job) > self._timeout_ms and event.address != self._far_worker
            self.tally["saved"] += is_late and event.address in self._live_workers
        elif what == "paid":
            assert job not in self._paid, f"job {job} was paid twice"
            assert job not in self._slashed, f"job {job} was slashed and then paid"
            self._paid.add(job)
            self.tally["races paid"] += event.address not in self._live_workers
        elif what == "slashed":
            assert event.address not in self._live_workers, f"a live worker was slashed for job {job}"
            assert job not in self._paid, f"job {job} was paid and then slashed"
            self._slashed.add(job)
            self.tally["races slashed"] += 1
        elif what == "cancelled":
            assert job not in self._cancelled, f"job {job} was refunded twice"
            self._cancelled.add(job)
        elif what == "gave_back":
            self.tally["given back"] += 1
        elif what == "burned":
            assert event.detail not in self._burns, f"burn {event.detail} was applied twice"
            self._burns.add(event.detail)

    def receipt(self, line):
        id, position, outcomes = line.split()
        logged = self._transactions.get(id)
        assert logged, f"transaction {id} was acknowledged at entry {position}, and is not in the log"
        assert logged[:2] == (int(position), outcomes), f"transaction {id} was acknowledged otherwise than it is logged"
        self.tally["transactions"] += 1
        self.tally["instructions"] += logged[2]

    def result(self, line):
        job, number = map(int, line.split())
        assert job in self._paid, f"the approval of job {job} was acknowledged, and the log has no payment"
        assert job not in self._acknowledged_jobs, f"job {job} was handed back twice"
        assert number not in self._acknowledged_numbers, f"item {number} was handed back twice"
        self._acknowledged_jobs.add(job)
        self._acknowledged_numbers.add(number)
        self.tally["jobs"] += 1

    def file(self, line):
        assert int(line) in self._paid, f"the approval of job {line} was acknowledged, and the log has no payment"
        self.tally["files"] += 1

    def cancel(self, line):
        assert int(line) in self._cancelled, f"the cancel of job {line} was acknowledged, and the log has no refund"
        self.tally["cancels"] += 1
        self.tally["cancels paid"] += int(line) in self._paid
