"""A real server under a memory cap, in which each test makes its own queue and members."""

import os
import resource
from functools import partial

from piecework.local.home import load_key
from piecework.protocol.keys import Key
from tests.server.client import Client, attachment

MEMORY_CAP = 640 * 2**20
CREDIT = 10**12


class Served:
    def __init__(self, site, *arguments):
        self.site = site
        cap = partial(resource.setrlimit, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        self._serve = partial(site.serve, *arguments, preexec_fn=cap)
        self.process = self._serve()
        self.port, self.url = self.process.port, self.process.url
        self._checked = 0

    def restart(self):
        self.process.destroy()
        self.check_health()
        self.process, self._checked = self._serve(port=self.port), 0

    def check_health(self):
        """No request may make a handler raise, let alone a step of the engine."""
        output = self.process.output
        news, self._checked = output[self._checked :], len(output)
        assert not any(sign in news for sign in ("no longer the writer", "Traceback", "MemoryError")), news


class Market:
    def __init__(self, served, **terms):
        self.served = served
        self.anonymous = Client(served.port)
        self.operator = Client(served.port, load_key(served.site.key("operator")))
        self.arbiter, self.creator = self.member(), self.member()
        self.queue = self.new_queue(**terms)

    def new_queue(self, **terms):
        name = f"q{os.urandom(6).hex()}"
        terms = {"min_timeout_ms": 1, "retry_backoff_ms": 0, "arbiters": [self.arbiter.address]} | terms
        self.operator.do("create_queue", queue=name, **terms)
        return name

    def member(self):
        client = Client(self.served.port, Key.generate())
        self.operator.do("mint", to=client.address, amount=str(CREDIT))
        return client

    def worker(self, max_active=10_000):
        worker = self.member()
        worker.do("register_worker", queue=self.queue, stake=str(CREDIT // 2), max_active=max_active)
        return worker

    def posting(self, **fields):
        return {"op": "create_job", "queue": self.queue, "kind": "k", "reward": "100"} | fields

    def claim(self, **fields):
        return {"op": "claim_job", "queue": self.queue} | fields

    def post(self, payload="payload", **fields):
        return self.creator.do(**self.posting(payload_hash=attachment(payload), **fields))["job"]

    def post_many(self, count, **fields):
        return [outcome["job"] for outcome in self.creator.commit(*[self.posting(**fields)] * count)["outcomes"]]

    def takers(self, kind="k", reward=100):
        return self.creator.read("takers", queue=self.queue, kind=kind, reward=reward)["waiting"]

    def position(self):
        return self.anonymous.read("market")["position"]

    def money(self):
        ledger = self.operator.read("ledger")
        return {name: ledger[name] for name in ("totals", "accounts", "queues", "workers")}
