"""`piecework crank`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Final

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.output import counted, json_text, say
from piecework.cli.views import pages
from piecework.protocol.due import due_for_job, due_for_task
from piecework.protocol.instructions import Instruction, OnJob, OnTask
from piecework.protocol.queries import GetChanges, GetMarket, ListJobs, ListTasks
from piecework.protocol.records import Job, Task, TaskState
from piecework.protocol.replies import Changes, Records

if TYPE_CHECKING:
    from piecework.client.blocking import Market

_MOVING: Final[tuple[TaskState, ...]] = ("accepting_bids", "bidding_closed", "submitted")
# Short enough for a node that has frozen to be noticed.
_LONGEST_WAIT_MS: Final = 3000


def crank(*, follow: bool = False, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Send whatever has fallen due, and print a line for each.

    That is missed deadlines, reviews and arbitrations that have passed, and tasks that can move on. The server does the
    same by itself, so this is for those who would rather not rely on it.

    Parameters
    ----------
    follow
        Keep going until Ctrl-C.
    """
    sent = 0
    with client.connect() as market, suppress(*[KeyboardInterrupt] * follow):
        for instruction in turn(market, follow=follow):
            assert isinstance(instruction, OnJob | OnTask)
            noun, id = ("job", instruction.job) if isinstance(instruction, OnJob) else ("task", instruction.task)
            line = json_text({"op": instruction.op(), noun: id}) if json else f"{instruction.op()} {noun} {id}"
            print(line, flush=True)
            sent += 1
    say(f"Sent {counted(sent, 'instruction')}." if sent else "Nothing was due.")


class _Agenda:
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


def turn(market: "Market", *, follow: bool) -> Iterator[Instruction]:
    """The instructions that were accepted. A refusal only means that another crank was first."""
    agenda, after, wait_ms = _Agenda(), market.read(GetMarket()).position, 0
    for query in (ListJobs(states=("claimed", "submitted", "disputed")), ListTasks(states=_MOVING)):
        for page in pages(market, query):
            agenda.note(page)
    while True:
        changes = market.read(GetChanges(after, wait_ms=wait_ms))
        agenda.note(changes)
        after, wait_ms, running_ms = changes.through, 0, changes.now_ms - changes.outage_ms
        if after < changes.position:
            continue
        due = agenda.due(running_ms)
        accepted = [sent for sent, outcome in zip(due, market.send_all(due), strict=True) if outcome.code is None]
        yield from accepted
        if not accepted:
            if not follow:
                return
            wait_ms = int(min(agenda.next_ms - running_ms, _LONGEST_WAIT_MS)) if not due else _LONGEST_WAIT_MS
