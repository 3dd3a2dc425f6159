"""A crank outside the server: it follows the market's changes, and sends what falls due."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Final

from piecework.protocol.due import due_for_job, due_for_task
from piecework.protocol.instructions import Instruction
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import GetChanges, GetMarket, ListJobs, ListTasks
from piecework.protocol.records import Job, JobState, Task, TaskState
from piecework.protocol.replies import Changes, Records

if TYPE_CHECKING:
    from piecework.client.blocking import Market

_TIMED: Final[tuple[JobState, ...]] = ("claimed", "submitted", "disputed")
_MOVING: Final[tuple[TaskState, ...]] = ("accepting_bids", "bidding_closed", "submitted")
# Short enough for a node that has frozen to be noticed.
_LONGEST_WAIT_MS: Final = 3000


class _Deadlines:
    """The jobs and tasks that time can move on. `next_ms` is no later than the first moment at which one is due."""

    def __init__(self) -> None:
        self._jobs: dict[int, Job] = {}
        self._tasks: dict[int, Task] = {}
        self.next_ms = float("inf")

    def note(self, page: Records) -> None:
        for job in page.jobs:
            if job.due_ms:
                self._jobs[job.id] = job
                self.next_ms = min(self.next_ms, job.due_ms + 1)
            else:
                self._jobs.pop(job.id, None)
        for task in page.tasks:
            if task.state in _MOVING:
                self._tasks[task.id] = task
                self.next_ms = min(self.next_ms, 0 if due_for_task(task, 0) else _due_from(task))
            else:
                self._tasks.pop(task.id, None)
        if isinstance(page, Changes):
            for id in page.gone_jobs:
                self._jobs.pop(id, None)
            for id in page.gone_tasks:
                self._tasks.pop(id, None)

    def due(self, running_ms: int) -> list[Instruction]:
        if running_ms < self.next_ms:
            return []
        # Tasks go first, because a job's instruction can change what its task needs.
        found = [due_for_task(task, running_ms) for task in self._tasks.values()]
        found += [due_for_job(job, running_ms) for job in self._jobs.values()]
        if not any(found):
            self.next_ms = min(
                [float("inf"), *map(_due_from, self._jobs.values()), *map(_due_from, self._tasks.values())]
            )
        return [instruction for instruction in found if instruction]


def _due_from(record: Job | Task) -> float:
    return record.due_ms + 1 if record.due_ms else float("inf")


def send_due(market: "Market", *, follow: bool) -> Iterator[Instruction]:
    """The instructions that were accepted. A refusal only means that another crank was first."""
    deadlines, after, wait_ms = _Deadlines(), market.read(GetMarket()).position, 0
    for query in (ListJobs(states=_TIMED, limit=MAX_PAGE), ListTasks(states=_MOVING, limit=MAX_PAGE)):
        for page in market.pages(query):
            deadlines.note(page)
    while True:
        changes = market.read(GetChanges(after, wait_ms=wait_ms))
        deadlines.note(changes)
        after, wait_ms, running_ms = changes.through, 0, changes.now_ms - changes.outage_ms
        if after < changes.position:
            continue
        due = deadlines.due(running_ms)
        accepted = [sent for sent, outcome in zip(due, market.send_all(due), strict=True) if outcome.code is None]
        yield from accepted
        if not accepted:
            if not follow:
                return
            wait_ms = int(min(deadlines.next_ms - running_ms, _LONGEST_WAIT_MS)) if not due else _LONGEST_WAIT_MS
