"""What a run buys for each item. Outside its loop, this is all that the engine knows of jobs and of tasks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from piecework.client.agreement import Same
from piecework.client.options import Check, creation
from piecework.client.session import Session
from piecework.client.task import require_rounds
from piecework.protocol import instructions as op
from piecework.protocol.costs import Cost, most_for_job, most_for_task
from piecework.protocol.queries import ListJobs, ListTasks
from piecework.protocol.records import LIVE, Job, Task, Terms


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

    @abstractmethod
    def most(self, terms: Terms) -> Cost:
        """The most that an item can cost."""

    def is_outdated(self, record: Job | Task) -> bool:
        """Whether an earlier start posted it on other terms, and no worker has taken it on those."""
        return False

    @abstractmethod
    def _closing(self, id: int, jobs: Sequence[Job]) -> Sequence[op.Instruction]: ...

    async def close(self, session: Session, finished: Sequence[tuple[int, Sequence[Job]]]) -> set[int]:
        """Close by id and jobs, and return the ids that are gone. No result is approved on the way."""
        steps = [self._closing(id, jobs) for id, jobs in finished]
        outcomes = await session.outbox.send_all([step for each in steps for step in each])
        closed, last = set(), -1
        for (id, _), each in zip(finished, steps, strict=True):
            if outcomes[last := last + len(each)].code in (None, "not_found"):
                closed.add(id)
        return closed


@dataclass
class JobOrder(Order):
    noun, listing, cancel = "job", ListJobs, op.CancelJob

    template: op.CreateJob
    check: Check | None

    def most(self, terms: Terms) -> Cost:
        return most_for_job(self.template.reward, terms)

    def is_outdated(self, record: Job | Task) -> bool:
        wanted = (self.template.reward, self.template.timeout_ms)
        return isinstance(record, Job) and record.state == "open" and (record.reward, record.timeout_ms) != wanted

    def _closing(self, id: int, jobs: Sequence[Job]) -> Sequence[op.Instruction]:
        return (op.CloseJob(id),)


@dataclass
class TaskOrder(Order):
    noun, listing, cancel = "task", ListTasks, op.CancelBid

    template: op.CreateTask
    same: Same | None
    rounds: int

    def most(self, terms: Terms) -> Cost:
        return most_for_task(self.template.price, self.template.seats, self.rounds, terms)

    def _closing(self, id: int, jobs: Sequence[Job]) -> Sequence[op.Instruction]:
        if any(job.state in LIVE for job in jobs):
            return (op.CloseTask(id),)
        # Every result has been judged, so the crank would send these a moment later.
        return op.MarkAsSubmitted(id), op.CompleteTask(id), op.CloseTask(id)


def new_order(session: Session, kind: str, options: dict[str, Any]) -> Order:
    """`options` has either `reward` or `price`, and the options that go with it."""
    if ("reward" in options) == ("price" in options):
        raise TypeError("map takes either reward=, for jobs, or price=, for auctions.")
    options, to_units = dict(options), session.token.to_units
    if "reward" in options:
        check, reward = options.pop("check", None), to_units(options.pop("reward"))
        return JobOrder(creation(session, op.CreateJob, options, kind=kind, reward=reward), check)
    same, price = options.pop("same", None), to_units(options.pop("price"))
    require_rounds(rounds := options.pop("rounds", 1))
    return TaskOrder(creation(session, op.CreateTask, options, kind=kind, price=price), same, rounds)
