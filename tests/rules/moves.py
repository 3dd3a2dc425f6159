"""Random play. Most moves suit the state of what they name, or it would rarely get beyond refusals."""

from piecework.protocol.instructions import INSTRUCTIONS, OnJob, OnTask
from tests.rules.table import HASH

QUEUES = ("one", "two")
ARBITERS = ("ada", "abe", "ash")
TRADERS = ("pat", "quin", "rae", "sol", "tam")
# Keys that have no account, for the traders to grant.
KEYS = ("key1", "key2", "key3")
EVERYONE = ("operator", "node", "stranger", *ARBITERS, *TRADERS)

_NEXT_FOR_JOB = {
    "open": ["claim_job"] * 5 + ["cancel_job", "end_job"],
    "claimed": ["submit_result"] * 5
    + ["fail_job", "fail_job", "reclaim_expired", "reclaim_expired", "extend_deadline"]
    + ["release_job", "reclaim_silent", "cancel_job"],
    "submitted": ["approve_result", "dispute_result"],
    "disputed": ["resolve_dispute"] * 3 + ["expire_dispute"],
}
_NEXT_FOR_TASK = {
    "created": ["open_bidding"] * 6 + ["close_task"],
    "accepting_bids": ["place_bid"] * 14
    + ["close_bidding"] * 4
    + ["failed_bids"] * 3
    + ["withdraw_bid", "cancel_bid", "reset_accepting_bids_to_created"],
    "bidding_closed": ["mark_as_submitted", "mark_as_submitted", "mark_as_failed"],
    "submitted": ["complete_task", "complete_task", "mark_as_failed"],
    "completed": ["close_task"],
    "failed": ["reset_failed_bids_to_created"] * 3 + ["close_task"],
    "cancelled": ["reset_failed_bids_to_created", "close_task"],
}
_ON_JOB = ["claim_job", *(op for op, kind in INSTRUCTIONS.items() if issubclass(kind, OnJob))]
_ON_TASK = [op for op, kind in INSTRUCTIONS.items() if issubclass(kind, OnTask)]


class Player:
    def __init__(self, random, addresses):
        self._random, self._pick = random, random.choice
        self._addresses = addresses
        self._names = {address: name for name, address in addresses.items()}

    def move(self, snapshot, now):
        """A signer's name, an instruction and its fields."""
        jobs, tasks = list(snapshot["jobs"].values()), list(snapshot["tasks"].values())
        roll = self._random.random()
        if roll < 0.4 and jobs:
            signer, op, fields = self._on_job(self._pick([job for job in jobs if not _is_parked(job)] or jobs))
        elif 0.4 <= roll < 0.75 and tasks:
            signer, op, fields = self._on_task(self._pick(tasks))
        elif roll < 0.83 and len(jobs) < 12:
            signer, op, fields = self._creation(now, with_task=len(tasks) < 3)
            if op == "create_job" and self._pick([True, False]):
                own = [job["id"] for job in jobs if job["creator"] == self._addresses[signer]]
                fields["after"] = self._random.sample(own, min(len(own), self._pick([1, 2])))
        elif 0.83 <= roll < 0.89:
            signer, op, fields = self._on_account(snapshot, now)
        else:
            signer, op, fields = self._housekeeping()
        granted = [
            self._names[key] for key, grant in snapshot["grants"].items() if self._names[grant.account] == signer
        ]
        if granted and self._random.random() < 0.3:
            signer = self._pick(granted)
        return self._pick(EVERYONE) if self._now_and_then() else signer, op, fields

    def _on_account(self, snapshot, now):
        pick, trader = self._pick, self._pick(TRADERS)
        key, member = self._addresses[pick(KEYS)], {"member": self._addresses[trader]}
        owner = self._names[snapshot["grants"][key].account] if key in snapshot["grants"] else trader
        can = pick([["post"], ["work"], ["post", "review"], ["post", "review", "work"]])
        limits = pick([{}, {"cap": 400}, {"cap": 400, "per_ms": 2000}, {"expires_ms": now + 3000}])
        schedule = {"queue": pick(QUEUES), "name": "s", "kind": "a", "reward": 50, "budget": 120, "cron": "* * * * *"}
        moves = [
            *[(owner, "grant", {"key": key, "can": can, **limits})] * 3,
            (owner, "revoke", {"key": key}),
            ("operator", "name_member", member | {"name": pick(["ann", "bob", None])}),
            ("operator", "remove_member", member) if pick([True, False]) else (trader, "unpublish_kind", {"kind": "a"}),
            *[
                ("operator", "set_access", {"queue": pick(QUEUES), "worker": address, "allowed": True})
                for address, account in snapshot["accounts"].items()
                if account["removed"]
            ]
            * 4,
            (trader, "publish_kind", {"kind": "a", "description": pick("xy")}),
            (trader, "create_schedule", schedule | {"timeout_ms": 1000, "payload_hash": pick([None, HASH])}),
        ]
        for one in snapshot["schedules"].values():
            tick = {"creator": one.creator, "name": "s", "tick_ms": pick([now, now, now + 1])}
            moves += [("node", "fire_schedule", tick), (self._names[one.creator], "remove_schedule", {"name": "s"})]
        return pick(moves)

    def _now_and_then(self):
        return self._random.random() < 0.08

    def _amount(self):
        return self._pick([1, 3, 50, 101, 333, 999, 0, 2**64 - 1] if self._now_and_then() else [3, 50, 101, 333])

    def _machine(self):
        return {"heartbeats": self._pick([True, True, False]), "offers": self._pick([None, {"gb": 8}, {"gb": 80}])}

    def _on_job(self, job):
        op = self._pick(_ON_JOB if self._now_and_then() else _NEXT_FOR_JOB.get(job["state"], ["close_job"]))
        worker, attempt = self._names.get(job["worker"], "pat"), self._pick([None, 2, *[job["retry_count"] + 1] * 6])
        signer, fields = {
            "claim_job": (self._pick(TRADERS), self._machine()),
            "cancel_job": (None, {"running": not self._now_and_then()}),
            "release_job": (self._pick([worker, "node"]), {"attempt": attempt}),
            "reclaim_silent": ("node", {}),
            "close_job": (self._pick([None, None, "node"]), {}),
            "submit_result": (worker, {"hash": HASH, "attempt": attempt}),
            "fail_job": (
                worker,
                {"attempt": attempt, "reason_hash": self._pick([None, HASH])}
                | self._pick([{}, {"final": True}, {"retry_after_ms": 700}]),
            ),
            "extend_deadline": (None, {"by_ms": 500}),
            "resolve_dispute": (self._pick(ARBITERS), {"worker_wins": self._pick([True, False])}),
            "reclaim_expired": (self._pick(EVERYONE), {}),
        }.get(op, (None, {}))
        return signer or self._names[job["creator"]], op, {"job": job["id"], **fields}

    def _on_task(self, task):
        op = self._pick(_ON_TASK if self._now_and_then() else _NEXT_FOR_TASK[task["state"]])
        signer, fields = {
            "open_bidding": (None, {"price": self._pick([None, 40]), "seats": self._pick([None, None, 1, 2, 3])}),
            "place_bid": (
                self._pick([*TRADERS, *map(self._names.get, task["delivered"] * 3)]),
                {"price": self._random.randint(1, min(task["price"], 999) + 5)},
            ),
            "withdraw_bid": (self._pick([self._names[bid.worker] for bid in task["bids"]] or TRADERS), {}),
        }.get(op, (None, {}))
        fields |= self._machine() if op == "place_bid" else {}
        return signer or self._names[task["creator"]], op, {"task": task["id"], **fields}

    def _creation(self, now, *, with_task):
        pick = self._pick
        shared = {"queue": pick(QUEUES), "kind": pick("ab"), "timeout_ms": pick([1000, 3000])}
        shared |= {"idempotency_key": pick([None, "x"]), "payload_hash": pick([None, HASH])}
        shared |= {"workers": self._some_traders(3) or None, "exclude": self._some_traders(1)}
        shared |= {"heartbeat_ms": pick([0, 1000, 1000]), "needs": pick([None, None, None, {"gb": 40}])}
        if with_task and pick([True, False]):
            task = {
                "price": self._amount(),
                "seats": pick([2, 3]),
                "min_results": pick([1, 2]),
                "bidding_ms": pick([200, 2000, 2000]),
            }
            return pick(TRADERS), "create_task", shared | task
        job = {"reward": self._amount(), "max_retries": pick([0, 1, 2]), "not_before": pick([0, 0, now + 500])}
        return pick(TRADERS), "create_job", shared | job | {"newcomer_limit": pick([None, 1, 2])}

    def _some_traders(self, count):
        """Mostly none."""
        return [self._addresses[name] for name in self._random.sample(TRADERS, self._pick([0, 0, 0, count]))]

    def _housekeeping(self):
        pick, trader, queue, amount = self._pick, self._pick(TRADERS), {"queue": self._pick(QUEUES)}, self._amount()
        someone, mostly = self._addresses[pick([*TRADERS, *ARBITERS])], pick([True, True, True, False])
        claim = {"limit": 3, "kinds": pick([None, ["a"]]), "avoid": self._some_traders(1)} | self._machine()
        claim["avoid_kinds"] = [[address, "a"] for address in self._some_traders(2)]
        return pick(
            [
                ("operator", "mint", {"to": someone, "amount": amount if mostly else 2**64 - 1}),
                ("operator", "pause_queue", queue | {"paused": not mostly}),
                ("operator", "set_access", queue | {"worker": someone, "allowed": mostly}),
                ("operator", "create_queue", queue | {"arbiters": [someone]}),
                ("node", "resume", {"down_ms": pick([1, 400])}),
                (trader, "burn", {"amount": amount}),
                (trader, "transfer", {"to": self._addresses[pick([*EVERYONE, *KEYS])], "amount": amount}),
                *[(trader, "register_worker", queue | {"stake": pick([50, 1000, 1000]), "max_active": 2})] * 3,
                (trader, "update_worker", queue | {"max_active": pick([1, 2, 4]), "only_raise": mostly}),
                (trader, "add_stake", queue | {"amount": amount}),
                (trader, "withdraw_stake", queue | {"amount": pick([amount, 950])}),
                (trader, "deregister_worker", queue),
                (trader, "set_block", {"worker": self._addresses[pick(EVERYONE)], "blocked": not mostly}),
                *[(trader, "claim_job", queue | claim)] * 4,
            ]
        )


def _is_parked(job):
    """Only its task can move it."""
    return job["task"] and job["state"] in ("open", "completed", "expired", "cancelled")
