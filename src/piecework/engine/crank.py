"""Knowing what has fallen due, without looking at every job."""

from collections import deque
from heapq import heapify, heappop, heappush
from math import inf
from typing import Final

from piecework.engine.commit import Commit
from piecework.engine.silence import Silence
from piecework.protocol.due import due_for_job, due_for_task
from piecework.protocol.instructions import Instruction
from piecework.protocol.limits import MAX_INSTRUCTIONS
from piecework.protocol.records import Job
from piecework.rules.market import Market

# Changed jobs are scheduled this much later. By then most have finished, and need no timer.
_SCHEDULE_DELAY_MS: Final = 250
_SWEEP_SLACK: Final = 10_000


class Crank:
    """Finds the instructions that the server has to send because a deadline has passed.

    It keeps heaps of (due_ms, id). A pair whose record has changed since stays in its heap until it comes to the top,
    or until there are so many that the heap is rebuilt.
    """

    def __init__(self, market: Market, silence: Silence) -> None:
        self._market, self._silence = market, silence
        self._jobs = [(job.due_ms, job.id) for job in market.jobs.values() if job.due_ms]
        heapify(self._jobs)
        self._sweep_at = 2 * len(self._jobs) + _SWEEP_SLACK
        self._unscheduled: deque[tuple[int, list[Job]]] = deque()
        self._windows: list[tuple[int, int]] = []
        self._changed_tasks = dict.fromkeys(market.tasks)
        self._window_of: dict[int, int] = {}

    def note(self, commit: Commit) -> None:
        if timed := [job for job in commit.delta.jobs.values() if job is not None and job.due_ms]:
            self._unscheduled.append((commit.time_ms + _SCHEDULE_DELAY_MS, timed))
        if dependents := self._market.book.dependents:
            # Otherwise each stage of a pipeline with no review would wait for that delay.
            for job in timed:
                if job.state == "submitted" and job.review_ms < _SCHEDULE_DELAY_MS and job.id in dependents:
                    heappush(self._jobs, (job.due_ms, job.id))
        self._changed_tasks.update(dict.fromkeys(commit.delta.tasks))

    def next_ms(self) -> float:
        """When to call `take` next, on the market's clock."""
        if self._changed_tasks:
            return 0
        next_due_ms = self._earliest_due_ms() + self._market.totals.outage_ms + 1
        return min(next_due_ms, self._unscheduled[0][0] if self._unscheduled else inf)

    def _earliest_due_ms(self) -> float:
        return min(self._jobs[0][0] if self._jobs else inf, self._windows[0][0] if self._windows else inf)

    def has_overdue_claim(self) -> bool:
        """Whether a claimed job is past its deadline. It walks only the part of the heap that is due."""
        self._schedule_jobs()
        running_ms, places = self._market.due_in(0), [0]
        while places:
            place = places.pop()
            if place < len(self._jobs) and self._jobs[place][0] < running_ms:
                job = self._market.jobs.get(self._jobs[place][1])
                if job is not None and job.state == "claimed" and job.due_ms < running_ms:
                    return True
                places += (2 * place + 1, 2 * place + 2)
        return False

    def take(self) -> tuple[list[Instruction], int | None]:
        """Up to one transaction of what is due, and how long ago the oldest of it fell due."""
        market = self._market
        self._schedule_jobs()
        running_ms = market.due_in(0)
        lag_ms = running_ms - self._earliest_due_ms()
        due: dict[Instruction, None] = {}
        while self._windows and self._windows[0][0] < running_ms:
            id = heappop(self._windows)[1]
            self._window_of.pop(id, None)
            self._changed_tasks[id] = None
        # Tasks go first, because a job's instruction can change what its task needs.
        while self._changed_tasks and len(due) < MAX_INSTRUCTIONS:
            task = market.tasks.get(self._changed_tasks.popitem()[0])
            if task is None:
                continue
            if instruction := due_for_task(task, running_ms):
                due[instruction] = None
            elif task.due_ms and self._window_of.get(task.id) != task.due_ms:
                self._window_of[task.id] = task.due_ms
                heappush(self._windows, (task.due_ms, task.id))
        while self._jobs and self._jobs[0][0] < running_ms and len(due) < MAX_INSTRUCTIONS:
            job = market.jobs.get(heappop(self._jobs)[1])
            if job is not None and (instruction := due_for_job(job, running_ms)):
                due[self._silence.at_deadline(job) or instruction] = None
        return list(due), int(lag_ms) if due and lag_ms > 0 else None

    def _schedule_jobs(self) -> None:
        market = self._market
        while self._unscheduled and self._unscheduled[0][0] <= market.now_ms:
            for changed in self._unscheduled.popleft()[1]:
                if changed.due_ms:
                    heappush(self._jobs, (changed.due_ms, changed.id))
                    if changed.heartbeats and changed.state == "claimed":
                        self._silence.watch(changed)
        if len(self._jobs) > self._sweep_at:
            self._jobs = sorted({at for at in self._jobs if (job := market.jobs.get(at[1])) and job.due_ms == at[0]})
            self._sweep_at = 2 * len(self._jobs) + _SWEEP_SLACK
