"""The worker's registration: its stake, its `max_active`, and what to do when the market says that it has no room."""

import time
from typing import Final

from piecework.client.session import Session
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import Instruction, RegisterWorker, UpdateWorker
from piecework.protocol.limits import MAX_ACTIVE
from piecework.protocol.queries import ListQueues, ListWorkers
from piecework.protocol.records import Job, Queue, Terms, Worker
from piecework.protocol.transactions import Outcome
from piecework.protocol.units import Token
from piecework.protocol.wording import describe_disputes, describe_terms
from piecework.worker.logs import log
from piecework.worker.plan import Plan

NO_ROOM: Final = ("at_capacity", "stake_too_low", "paused", "not_allowed", "not_registered")
# Why a granted key may fail to register where its owner would not: it has no cap, or too small a one.
_OWNER_CAN_HELP: Final = ("not_allowed", "insufficient_funds")
_FIRST_WAIT_S: Final = 0.05
_LONGEST_WAIT_S: Final = 3.0


def describe(queue: Queue, token: Token) -> str:
    rows = [f"  {name:<16}{value}" for name, value in describe_terms(queue.terms, token).items()]
    return "\n".join([f"Terms of queue {queue.name}:", *rows, f"Its arbiters' record: {describe_disputes(queue)}."])


class Stake:
    """Registers the key, raises its `max_active` as needed, and backs off when the market refuses it work."""

    terms: Terms

    def __init__(self, plan: Plan, session: Session) -> None:
        self._plan = plan
        self._session = session
        self._amount = self._slashed = 0
        # The key's `max_active` as last known, and how much of it the key's other processes use.
        self._max_active = self._used_elsewhere = 0
        self._wait_s = self._wait_until = 0.0
        self._said: set[str] = set()

    async def enrol(self) -> None:
        plan, token = self._plan, self._session.token
        self.terms = await self._session.terms(plan.queue)
        (queue,) = (await self._session.connection.read(ListQueues(plan.queue))).queues
        log.info("%s", describe(queue, token))
        wanted = 2 * self.terms.min_stake if plan.stake is None else token.to_units(plan.stake)
        limit = plan.max_active or plan.concurrency
        (registered, updated), _ = await self._session.outbox.send(
            [RegisterWorker(plan.queue, wanted, limit), UpdateWorker(plan.queue, limit, plan.max_active is None)]
        )
        me, grant = self._session.names.full(self._session.account), self._session.connection.identity.grant
        if updated.code == "not_registered" and grant is not None and registered.code in _OWNER_CAN_HELP:
            raise Refused(
                "not_registered",
                f"{me} has no stake in queue {plan.queue}, and this key cannot put one up. "
                f"With the owner's own key, run: {self._command('register', wanted)}",
            )
        if updated.code is not None:
            registered.accepted()
        self._slashed = (await self._read()).slashed
        if grant is not None:
            log.info("This key works for %s, which puts up the stake and gets the pay.", me)
        if registered.code is None:
            log.info("Registered %s with a stake of %s.", me, token.show(wanted))
            return
        log.info("%s is registered already, with a stake of %s.", me, token.show(self._amount))
        if plan.stake is not None and wanted > self._amount:
            log.info("A worker never tops up by itself. To stake more: %s", self._top_up(wanted - self._amount))

    def _command(self, verb: str, amount: int | None) -> str:
        queue = "" if self._plan.queue == "default" else f" --queue {self._plan.queue}"
        return f"piecework stake {verb} {self._session.token.to_text(amount) if amount else 'AMOUNT'}{queue}"

    def _top_up(self, amount: int | None = None) -> str:
        is_granted = self._session.connection.identity.grant is not None
        return self._command("add", amount) + (", with the owner's own key" if is_granted else "")

    async def _read(self) -> Worker:
        page = await self._session.connection.read(ListWorkers(self._plan.queue, self._session.account))
        record = page.workers[0]
        self._amount, self._max_active = record.stake, record.max_active
        return record

    def say_if_slashed(self, record: Worker) -> None:
        if (lost := record.slashed - self._slashed) > 0:
            self._slashed, show = record.slashed, self._session.token.show
            log.warning(
                "The stake was slashed by %s, and is now %s. For which jobs, see: piecework statement",
                *(show(lost), show(record.stake)),
            )

    async def has_access(self) -> bool:
        allowed = (await self._read()).allowed
        return not self.terms.invite_only if allowed is None else allowed

    @property
    def must_wait(self) -> bool:
        """Whether a refusal was so recent that asking again would only fill the log."""
        return time.monotonic() < self._wait_until

    def is_short(self, active: int) -> bool:
        """Whether the key's `max_active` has to be raised for this process to hold `active` jobs."""
        return self._plan.max_active is None and min(active + self._used_elsewhere, MAX_ACTIVE) > self._max_active

    def make_room(self, active: int) -> list[Instruction]:
        """What has to go before a claim or a bid that may bring this process to `active` jobs."""
        if not self.is_short(active):
            return []
        # The jobs ahead count twice, so that the limit need not be raised again as they grow.
        self._max_active = min(active + self._used_elsewhere + max(0, active - self._plan.concurrency), MAX_ACTIVE)
        return [UpdateWorker(self._plan.queue, self._max_active, only_raise=True)]

    def freed(self) -> None:
        """The market has shown room, or this worker has made some."""
        self._wait_s = self._wait_until = 0.0

    def note_short_claim(self, last: Job, active: int) -> None:
        if self._amount - active * last.slash < self.terms.min_stake:
            self._wait()
            self._say_stake_binds(active)

    def _wait(self) -> None:
        self._wait_s = min(2 * self._wait_s or _FIRST_WAIT_S, _LONGEST_WAIT_S)
        self._wait_until = time.monotonic() + self._wait_s

    async def refused(self, outcome: Outcome, active: int) -> None:
        assert outcome.code is not None
        if outcome.code not in NO_ROOM or outcome.code == "not_registered":
            raise Refused(outcome.code, f"{outcome.message}")
        self._wait()
        if outcome.code not in ("at_capacity", "stake_too_low"):
            self._say_once(outcome.code, f"Waiting: {outcome.message}")
            return
        record = await self._read()
        if record.stake < self.terms.min_stake:
            show, missing = self._session.token.show, self.terms.min_stake - record.stake
            self._say_once(
                "below",
                f"The stake is {show(record.stake)}, below the queue's minimum of {show(self.terms.min_stake)}, so "
                f"this worker can take no job. To go on: {self._top_up(missing)}",
            )
        elif outcome.code == "stake_too_low":
            self._say_stake_binds(max(record.active, active))
        elif self._plan.max_active is None and record.max_active < MAX_ACTIVE:
            self._used_elsewhere = max(record.active, record.max_active) - active
            self._wait_until = 0.0

    def _say_stake_binds(self, active: int) -> None:
        if "binds" in self._said:
            return
        show = self._session.token.show
        self._say_once(
            "binds",
            f"Free stake is what holds this worker back: {show(self._amount)}, less the minimum of "
            f"{show(self.terms.min_stake)}, covers {active} jobs at a time. To hold more: {self._top_up()}",
        )

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning("%s", message)
