"""Sending the same instruction for many jobs or tasks, and finding those that are ready for it."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING, Any, Final

from msgspec.structs import replace

from piecework.client.copies import upload_files
from piecework.protocol import instructions as do
from piecework.protocol.attachments import digest
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import ListJobs, ListQueues, ListTasks
from piecework.protocol.records import CLOSABLE, LIVE, TERMINAL, Job, Task
from piecework.protocol.transactions import Outcome, build

if TYPE_CHECKING:
    from piecework.client.market import AsyncMarket

Outcomes = AsyncIterator[tuple[int, Outcome]]

# For each instruction: what this key has to be to a job or task, and the states in which it can be sent.
READY: Final[dict[str, tuple[str, tuple[Any, ...]]]] = {
    "approve_result": ("creator", ("submitted",)),
    "dispute_result": ("creator", ("submitted",)),
    "cancel_job": ("creator", ("open",)),
    "extend_deadline": ("creator", ("claimed",)),
    "close_job": ("creator", TERMINAL),
    "fail_job": ("worker", ("claimed",)),
    "resolve_dispute": ("arbiter", ("disputed",)),
    "cancel_bid": ("creator", ("accepting_bids",)),
    "close_task": ("creator", CLOSABLE),
}
# A task's results have to be compared before any is paid, so these are never sent for its jobs wholesale.
_NOT_FOR_JOBS_OF_TASKS: Final = ("approve_result", "dispute_result", "cancel_job", "close_job")


def subject_of(op: str) -> str:
    return "task" if issubclass(do.INSTRUCTIONS[op], do.OnTask) else "job"


async def _judged_queues(market: "AsyncMarket") -> set[str]:
    """The queues of which this key is an arbiter. Raises if there are none."""
    queues = (await market.read(ListQueues())).queues
    if not (judged := {queue.name for queue in queues if market.account in queue.terms.arbiters}):
        raise Refused("not_allowed", "this key is no queue's arbiter. Name one that is, as in: --key operator")
    return judged


class ReadyIds:
    """Pages of the ids for which this key can send `op` now.

    With `running`, jobs that a worker holds are ready to be cancelled too. Of the jobs that it left out, `in_tasks`
    counts those of tasks, and `needed` those that cannot be closed because a live job comes after them.
    """

    def __init__(self, market: "AsyncMarket", op: str, queue: str | None, kind: str | None, running: bool) -> None:
        self._also = ("claimed",) if running and op == "cancel_job" else ()
        self._market, self._op, self._queue, self._kind = market, op, queue, kind
        self._judged: set[str] = set()
        self._inputs: set[int] = set()
        self.in_tasks = self.needed = 0

    async def __aiter__(self) -> AsyncIterator[list[int]]:
        market, (role, states) = self._market, READY[self._op]
        states += self._also
        filters: dict[str, Any] = {"queue": self._queue, "kind": self._kind, "states": states, "limit": MAX_PAGE}
        if self._queue:
            await market.session.terms(self._queue)
        if role == "arbiter":
            self._judged = await _judged_queues(market)
        else:
            filters[role] = market.account
        if self._op == "close_job":
            # A later stage can be in any queue, and of any kind.
            async for page in market.pages(ListJobs(creator=market.account, states=LIVE, limit=MAX_PAGE)):
                self._inputs.update(id for job in page.jobs for id in job.after)
        async for page in market.pages((ListTasks if subject_of(self._op) == "task" else ListJobs)(**filters)):
            if ids := [record.id for record in page.jobs or page.tasks if self._is_ready(record)]:
                yield ids

    def _is_ready(self, record: Job | Task) -> bool:
        if isinstance(record, Task):
            return self._op != "close_task" or record.at_rest
        if self._op == "resolve_dispute":
            return record.queue in self._judged and all(vote.arbiter != self._market.account for vote in record.votes)
        if record.id in self._inputs:
            self.needed += 1
            return False
        is_left_out = bool(record.task) and self._op in _NOT_FOR_JOBS_OF_TASKS
        self.in_tasks += is_left_out
        return not is_left_out


async def in_pages(ids: Sequence[int], size: int = MAX_PAGE) -> AsyncIterator[list[int]]:
    unique = list(dict.fromkeys(ids))
    for start in range(0, len(unique), size):
        yield unique[start : start + size]


async def send_for_each(
    market: "AsyncMarket", op: str, pages: AsyncIterable[list[int]], attachment: bytes | None, **fields: Any
) -> Outcomes:
    """Each id with its outcome. A refusal stops none of the others."""
    subject = subject_of(op)
    if op == "resolve_dispute":
        await _judged_queues(market)
    if attachment:
        fields[str(do.INSTRUCTIONS[op].attaches)] = digest(attachment).hex()
    checked = build(op, {subject: 1, **fields})
    await upload_files(market.session.connection, [attachment] if attachment else [])
    async for outcome in _send(market, pages, lambda id: replace(checked, **{subject: id}), attachment):
        yield outcome


async def send_for_ids(
    market: "AsyncMarket", op: str, ids: Sequence[int], attachment: bytes | None, **fields: Any
) -> Outcomes:
    """The same for given ids, with the outcomes in their order."""
    # Cancelling a job also cancels those that come after it, which are newer, and they would then be refused.
    in_turn = sorted(ids, reverse=True) if op == "cancel_job" else ids
    unreported, outcomes = deque(dict.fromkeys(ids)), dict[int, Outcome]()
    try:
        async for id, outcome in send_for_each(market, op, in_pages(in_turn), attachment, **fields):
            outcomes[id] = outcome
            while unreported and unreported[0] in outcomes:
                yield unreported[0], outcomes.pop(unreported.popleft())
    except (PieceworkError, asyncio.CancelledError):
        # What was done before the break stays done, so the caller has to hear of it.
        for pair in outcomes.items():
            yield pair
        raise


async def reset_tasks(market: "AsyncMarket", ids: Sequence[int]) -> Outcomes:
    """A task that is taking bids is reset by another instruction than one that has ended."""
    bidding: set[int] = set()
    async for some in in_pages(ids, MAX_PAGE // 2):
        page = await market.read(ListTasks(ids=tuple(some), states=("accepting_bids",)))
        bidding.update(task.id for task in page.tasks)

    def instruction(id: int) -> do.Instruction:
        return do.ResetAcceptingBidsToCreated(id) if id in bidding else do.ResetFailedBidsToCreated(id)

    async for outcome in _send(market, in_pages(ids), instruction):
        yield outcome


async def _send(
    market: "AsyncMarket",
    pages: AsyncIterable[list[int]],
    instruction: Callable[[int], do.Instruction],
    attachment: bytes | None = None,
) -> Outcomes:
    async for ids in pages:
        sent = await market.session.outbox.send(
            [instruction(id) for id in ids], [bytes(attachment)] if attachment else []
        )
        for pair in zip(ids, sent.outcomes, strict=True):
            yield pair
