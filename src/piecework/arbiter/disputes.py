"""The disputes that wait for this key's vote."""

import asyncio
from typing import Final, NamedTuple

from piecework.client.connection import Connection
from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.paging import pages
from piecework.protocol.queries import ListJobs, ListQueues
from piecework.protocol.records import Job, Queue

_LOOK_S: Final = 0.5
_FIRST_TURN_S: Final = 10.0
_TURN_GROWTH: Final = 4


class Case(NamedTuple):
    """A disputed job, with the attachments of its payload and its result. The creator's reason is never read.

    `turn_s` is how long its handler may run while other disputes wait.
    """

    job: Job
    payload: bytes | None
    result: bytes | None
    turn_s: float


class Disputes:
    """Hands out each dispute once: the oldest first, and those that were put off last.

    It watches the queues' counters, since the stream of changes would carry every job of a busy market.
    """

    def __init__(self, connection: Connection, only_queue: str | None) -> None:
        self._connection, self._only_queue = connection, only_queue
        # By queue, how many disputes it has ever had, and those that were open at the last listing.
        self._totals: dict[str, int] = {}
        self._listed: dict[str, set[int]] = {}
        self._waiting: asyncio.PriorityQueue[tuple[float, int]] = asyncio.PriorityQueue()

    @property
    def has_waiting(self) -> bool:
        return not self._waiting.empty()

    def put_off(self, case: Case) -> None:
        """Hand it out again with a longer turn, so that a job that never ends cannot make the others lapse."""
        self._waiting.put_nowait((case.turn_s * _TURN_GROWTH, case.job.id))

    async def queues(self) -> list[Queue]:
        """Those in which this key is an arbiter."""
        me, found = self._connection.account, await self._connection.read(ListQueues(self._only_queue))
        if mine := [queue for queue in found.queues if me in queue.terms.arbiters]:
            return mine
        where = "any queue" if self._only_queue is None else f"a queue named {self._only_queue}"
        raise PieceworkError(
            f"{me} is not an arbiter of {where}. Give an arbiter's key with --key. See: piecework queue show"
        )

    async def follow(self) -> None:
        while True:
            for queue in await self.queues():
                total = queue.jobs.get("disputed", 0) + queue.disputes_ruled + queue.disputes_lapsed
                if total != self._totals.get(queue.name, 0):
                    self._totals[queue.name] = total
                    await self._list(queue.name)
            await asyncio.sleep(_LOOK_S)

    async def _list(self, queue: str) -> None:
        listing = ListJobs(queue=queue, states=("disputed",), limit=MAX_PAGE)
        ids = {job.id async for page in pages(self._connection.read, listing) for job in page.jobs if self._waits(job)}
        for id in sorted(ids - self._listed.get(queue, set())):
            self._waiting.put_nowait((_FIRST_TURN_S, id))
        self._listed[queue] = ids

    def _waits(self, job: Job) -> bool:
        return job.state == "disputed" and all(vote.arbiter != self._connection.account for vote in job.votes)

    async def next_case(self) -> Case | None:
        """Wait for a dispute. None if it no longer needs this key's vote."""
        turn_s, id = await self._waiting.get()
        # A large payload leaves no room for the result in the same reply.
        asked = await self._connection.read(ListJobs(ids=(id,), include=("payloads", "task_payloads")))
        answered = await self._connection.read(ListJobs(ids=(id,), include=("results",)))
        if not answered.jobs or not self._waits(job := answered.jobs[0]):
            return None
        payload = asked.task_payloads.get(job.task) if job.task else asked.payloads.get(id)
        return Case(job, payload, answered.results.get(id), turn_s)
