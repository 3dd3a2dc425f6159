"""What a run buys for each item. Outside its loop, this is all that the engine knows of jobs and of tasks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from operator import attrgetter
from typing import Any, ClassVar, Final

from msgspec.structs import replace

from piecework.client.agreement import Same, equal
from piecework.client.job import AsyncJob
from piecework.client.map.judging import ANSWERS_TO_CONVICT
from piecework.client.map.sampling import checks_needed, lot_size_for
from piecework.client.options import Check, creation
from piecework.client.session import Session
from piecework.client.task import AsyncTask, require_rounds
from piecework.protocol import instructions as op
from piecework.protocol.attachments import needs_for_parts
from piecework.protocol.costs import Cost, dispute_bond, most_for_task, slash_for
from piecework.protocol.errors import Refused
from piecework.protocol.limits import MAX_SEATS
from piecework.protocol.queries import ListJobs, ListTasks
from piecework.protocol.records import LIVE, Job, Task, Terms, Worker

# How many results an account can have waiting for a run's checks, beyond those that it has been paid for.
NEWCOMER_LIMIT: Final = 32


class Order(ABC):
    noun: ClassVar[str]
    listing: ClassVar[type[ListJobs | ListTasks]]
    cancel: ClassVar[type[op.CancelJob | op.CancelBid]]
    # What makes an item's job or task, but for its key and its payload.
    template: op.CreateJob | op.CreateTask

    @property
    def kind(self) -> str:
        return self.template.kind

    @property
    def queue(self) -> str:
        return self.template.queue

    @property
    def template_for_parts(self) -> Any:
        return replace(self.template, needs=needs_for_parts(self.template.needs))

    @abstractmethod
    def price(self, terms: Terms) -> Cost:
        """What an item counts for from the moment that it is posted."""

    def most(self, items: int, terms: Terms) -> int:
        """The most that so many items can cost, without rent."""
        return items * self.price(terms).work

    def expected_checks(self, items: int, terms: Terms, workers: Sequence[Worker], creator: str) -> int:
        """About what checking so many items costs, if these workers share them and are honest."""
        return 0

    def is_outdated(self, record: Job | Task) -> bool:
        """Whether an earlier start posted it on other terms, and no worker has taken it on those."""
        return False

    def ids_in_market(self, finished: Sequence[AsyncJob | AsyncTask]) -> list[int]:
        """The ids of what has to be closed for these."""
        return [work.id for work in finished]

    @abstractmethod
    async def close(self, session: Session, ids: Sequence[int], jobs: Sequence[Job]) -> set[int]:
        """Close these, which stand for `jobs`, and return the ids that are gone. No result is approved on the way."""


async def _send_closings(session: Session, ids: Sequence[int], closing: type[op.CloseJob | op.CloseTask]) -> set[int]:
    outcomes = await session.outbox.send_all(list(map(closing, ids)))
    return {id for id, outcome in zip(ids, outcomes, strict=True) if outcome.code in (None, "not_found")}


@dataclass
class JobOrder(Order):
    noun, listing, cancel = "job", ListJobs, op.CancelJob

    template: op.CreateJob
    check: Check | None
    # False, True for a share that follows from the slash, or the share of results to check on another account.
    verify: bool | float
    same: Same

    def price(self, terms: Terms) -> Cost:
        return Cost(self.template.reward, terms.job_rent)

    def most(self, items: int, terms: Terms) -> int:
        """Every result disputed, bought again and checked, and the answers that prove the first lies."""
        reward = self.template.reward
        extra_jobs = 2 * items + ANSWERS_TO_CONVICT * min(items, NEWCOMER_LIMIT) if self.verify else 0
        return items * (reward + dispute_bond(reward, terms)) + extra_jobs * reward

    def expected_checks(self, items: int, terms: Terms, workers: Sequence[Worker], creator: str) -> int:
        if not self.verify or len(workers) == 1:
            return 0
        # Where nobody has staked yet, the guess is a few workers with the usual stake.
        stakes = [worker.stake for worker in workers if worker.address != creator] or [2 * terms.min_stake] * 3
        reward, each = self.template.reward, ceil(items / (len(workers) or len(stakes)))
        sizes = [lot_size_for(self.verify, slash_for(stake, reward, terms), reward) for stake in stakes]
        return min(items, sum(checks_needed(each, size) for size in sizes)) * reward

    def is_outdated(self, record: Job | Task) -> bool:
        if not isinstance(record, Job) or record.state != "open":
            return False
        if needs_for_parts(record.needs) != needs_for_parts(self.template.needs):
            return True
        terms = attrgetter("reward", "timeout_ms", "workers")
        return terms(record) != terms(self.template) or bool(set(self.template.exclude).difference(record.exclude))

    def ids_in_market(self, finished: Sequence[AsyncJob | AsyncTask]) -> list[int]:
        """An item's checks are jobs of their own."""
        return [job.id for work in finished for job in work._billed]

    async def close(self, session: Session, ids: Sequence[int], jobs: Sequence[Job]) -> set[int]:
        return await _send_closings(session, ids, op.CloseJob)


@dataclass
class TaskOrder(Order):
    noun, listing, cancel = "task", ListTasks, op.CancelBid

    template: op.CreateTask
    same: Same | None
    rounds: int

    def price(self, terms: Terms) -> Cost:
        return most_for_task(self.template.price, self.template.seats, self.rounds, terms)

    def most(self, items: int, terms: Terms) -> int:
        """Where three seats differ, a further worker is asked."""
        return super().most(items, terms) + items * self.template.price * (self.template.seats == MAX_SEATS)

    async def close(self, session: Session, ids: Sequence[int], jobs: Sequence[Job]) -> set[int]:
        # Where every result has been judged, the crank would send these a moment later.
        judged = set(ids).difference(job.task for job in jobs if job.state in LIVE)
        await session.outbox.send_all([step(id) for id in judged for step in (op.MarkAsSubmitted, op.CompleteTask)])
        return await _send_closings(session, ids, op.CloseTask)


def new_order(session: Session, kind: str, options: dict[str, Any]) -> Order:
    """`options` has either `reward` or `price`, and the options that go with it."""
    if ("reward" in options) == ("price" in options):
        raise TypeError("map takes either reward=, for jobs, or price=, for auctions.")
    options, to_units = dict(options), session.token.to_units
    if "reward" in options:
        check, same, verify = options.pop("check", None), options.pop("same", None), options.pop("verify", True)
        if not (isinstance(verify, int | float) and 0 <= verify <= 1):
            raise Refused("invalid", f"verify is True, False or a share from 0 to 1, not {verify!r}.")
        verify = verify if check is None else False
        fields = {"reward": to_units(options.pop("reward")), "newcomer_limit": NEWCOMER_LIMIT if verify else None}
        return JobOrder(creation(session, op.CreateJob, options, kind=kind, **fields), check, verify, same or equal)
    same, price = options.pop("same", None), to_units(options.pop("price"))
    require_rounds(rounds := options.pop("rounds", 1))
    return TaskOrder(creation(session, op.CreateTask, options, kind=kind, price=price), same, rounds)
