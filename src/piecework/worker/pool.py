"""The slots, and the watch that is kept on every deadline."""

import time
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Final

from piecework.protocol.costs import releases_left
from piecework.protocol.limits import FREE_RELEASE_MS, MAX_PAGE, SECOND
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job
from piecework.protocol.units import show_duration
from piecework.worker.capacity import Capacity
from piecework.worker.context import LONGEST_MARGIN_MS, give_up_ms, margin_ms
from piecework.worker.failures import Failure
from piecework.worker.held_jobs import HeldJobs
from piecework.worker.logs import log
from piecework.worker.processes.handler_process import let_end
from piecework.worker.processes.launcher import Launcher
from piecework.worker.slot import Slot
from piecework.worker.watchdog.watchdog import Watchdog

# How long jobs that were claimed ahead may wait for work that has turned slow.
_SURPLUS_S: Final = 1.0
# A slot that was added for a waiting handler is kept this long for the next, since it may have loaded a model.
_SPARE_SLOT_S: Final = 5.0
_STILL_RUNNING: Final = "the handler was still running"
_TOO_SLOW: Final = "the jobs before it took longer than expected"


def say_stopped(jobs: list[Job], cancelled: set[int]) -> None:
    for job in jobs:
        if job.id in cancelled:
            log.info("Stopped job %d: its creator has cancelled it.", job.id)
        else:
            log.warning("Stopped job %d: the market had not heard from this worker in time, and took it back.", job.id)


class Pool:
    """Keeps `concurrency` slots at work, and gives a job back before its deadline can cost a slash.

    A handler that waits for other jobs lends its place: one more slot is started, if there is a job for it.
    """

    def __init__(
        self,
        held: HeldJobs,
        capacity: Capacity,
        launcher: Launcher | None,
        watchdog: Watchdog,
        *,
        failing_is_free: bool,
    ) -> None:
        self._held, self._capacity, self._failing_is_free = held, capacity, failing_is_free
        self._new_slot: Callable[..., Slot] = partial(Slot, held, launcher, watchdog, self._note_waits)
        self._slots: list[Slot] = []
        self._retired: list[Slot] = []
        held.running = self.running
        self._is_checking = False
        self._within_capacity_at = self._all_needed_at = time.monotonic()

    def start(self, context: Context) -> None:
        """Every slot's jobs start from `context`, which has what the setups put in context variables."""
        self._new_slot = partial(context.run, self._new_slot)
        self._slots = [self._new_slot() for _ in range(self._held.plan.concurrency)]

    @property
    def is_up(self) -> bool:
        return bool(self._slots) and all(slot.is_up for slot in self._slots)

    @property
    def is_down(self) -> bool:
        """Whether every slot is waiting for a new process to be set up."""
        return not any(slot.is_up and not slot.is_retired for slot in self._slots)

    def look(self) -> None:
        for slot in self._slots:
            slot.look()
            if slot.task.done() and not slot.is_retired and (job := slot.retire()):
                self._held.fail(job, Failure("the handler's task was cancelled."))
        self._replace_retired()
        self._retired = [slot for slot in self._retired if slot.process and slot.process.ending is None]
        self._note_waits()
        self._remove_spare_slot()
        self._shed_surplus()
        self._held.link.look(is_a_slot_waiting=any(slot.is_downloading or not slot.running for slot in self._slots))
        if not self._is_checking and (jobs := self._late() + self._asked_about()):
            self._is_checking = True
            self._held.background.start(self._check_deadlines(jobs[:MAX_PAGE]))

    def _note_waits(self) -> None:
        self._held.waiters = [job for slot in self._slots if slot.is_waiting and (job := slot.running)]
        self._held.kinds_that_wait |= {job.kind for job in self._held.waiters}
        self._held.changed()

    def add_slot_if_lent(self) -> None:
        held = self._held
        has_place = len(self._slots) < held.plan.concurrency + len(held.waiters)
        if has_place and len(held.ready) > sum(not slot.running for slot in self._slots):
            self._slots.append(self._new_slot())

    def _remove_spare_slot(self) -> None:
        now = time.monotonic()
        if len(self._slots) <= self._held.plan.concurrency + len(self._held.waiters):
            self._all_needed_at = now
        elif now - self._all_needed_at > _SPARE_SLOT_S and (idle := [s for s in self._slots if not s.running]):
            self._slots.remove(idle[-1])
            self._retired.append(idle[-1])
            idle[-1].retire()

    def running(self) -> list[Job]:
        return [job for slot in self._slots for job in slot.started]

    def drop(self, lost: list[Job]) -> list[Job]:
        """Stop those of these jobs that are running, with no answer, and return them."""
        stopped = [job for slot in self._slots for job in slot.drop(lost)]
        for job in stopped:
            self._held.forget(job)
        self._replace_retired()
        return stopped

    def _replace_retired(self) -> None:
        for at, slot in enumerate(self._slots):
            if slot.is_retired:
                self._retired.append(slot)
                self._slots[at] = self._new_slot()

    def _shed_surplus(self) -> None:
        """Let other workers have what this one will not get to soon, where that costs no money and no last attempt."""
        held, now, surplus = self._held, time.monotonic(), self._capacity.surplus()
        if (surplus <= 0 and not held.avoided.paused) or not self.is_up:
            self._within_capacity_at = now
        elif now - self._within_capacity_at > _SURPLUS_S:
            spare = [job for job in held.waiting() if self._is_free_to_release(job)]
            unwanted = [job for job in spare if held.avoided.covers(job)]
            held.release(unwanted, "the worker has paused such jobs")
            if spare and surplus > 0 and not unwanted:
                held.release(spare[-surplus * held.batches.sizes.get(spare[-1].kind, 1) :], _TOO_SLOW)
            self._within_capacity_at = now

    def _is_free_to_release(self, job: Job) -> bool:
        """A task's job cannot go to another worker."""
        is_in_time = self._failing_is_free or self._held.running_ms() < job.claimed_ms + FREE_RELEASE_MS / 2
        return is_in_time and not job.task and releases_left(job, self._held.session.account) > 0

    def _asked_about(self) -> list[Job]:
        """Running jobs whose handlers have looked at their deadlines."""
        slots = [slot for slot in self._slots if slot.wants_deadline]
        for slot in slots:
            slot.wants_deadline = False
        return [job for slot in slots for job in slot.started]

    def _late(self) -> list[Job]:
        """Running jobs whose time is up, waiting ones that could not finish if they started now, and unsent results.

        Jobs that were claimed together share a deadline. Those stuck behind one that hangs get half of the margin,
        so that they can still run once it has been stopped.
        """
        held, now = self._held, time.monotonic()
        call_s, link = {kind: held.prefetch.call_s(kind) for kind in held.plan.handlers}, held.link
        # Asking the market and giving back take a round trip each, which a short margin does not cover on a slow link.
        running_ms = held.running_ms() + min(3 * link.delay_s * SECOND, LONGEST_MARGIN_MS)

        def is_late(job: Job, ran_ms: float, needs_ms: float) -> bool:
            half_ms = margin_ms(job) / 2
            return running_ms + needs_ms >= give_up_ms(job) + (half_ms if ran_ms < half_ms else 0)

        late = [
            job for slot in self._slots for job in slot.started if is_late(job, (now - slot.started_at) * SECOND, 0)
        ]
        sending_s = held.backlog.seconds() + held.prefetch.result_bytes / link.up.bytes_per_s
        horizon_ms = running_ms + LONGEST_MARGIN_MS + (max(call_s.values()) + 2 * sending_s) * SECOND
        late += [
            job
            for job in held.waiting()
            if job.due_ms <= horizon_ms
            and (
                is_late(job, 0, min((call_s[job.kind] + sending_s) * SECOND, job.timeout_ms / 4))
                or held.backlog.is_too_late_for(job, int(running_ms))
            )
        ]
        owed = (*held.answers.results_owed(), *held.delayed())
        return late + [job for job in owed if job.due_ms <= horizon_ms and is_late(job, 0, margin_ms(job) / 4)]

    async def _check_deadlines(self, jobs: list[Job]) -> None:
        """An outage or the creator may have moved a deadline, so the market is asked before a job is stopped."""
        held = self._held
        while jobs:
            checked = {job.id for job in jobs}
            page = await held.link.hurry(held.connection.read(ListJobs(ids=tuple(checked))))
            current = {(job.id, job.attempt): job for job in held.ours(page.jobs)}
            for job in jobs:
                job.due_ms = current.get((job.id, job.attempt), job).due_ms
            cancelled = {job.id for job in page.jobs if job.state == "cancelled"}
            say_stopped(self.drop([job for job in jobs if (job.id, job.attempt) not in current]), cancelled)
            for slot in self._slots:
                for job in slot.started:
                    if job.id in checked:
                        slot.tell_deadline(job)
            late = self._late()
            self._stop({job.id for job in late} & checked)
            jobs = [job for job in late if job.id not in checked][:MAX_PAGE]
        self._is_checking = False

    def _stop(self, ids: set[int]) -> None:
        held, stopped = self._held, {job.id for job in self.running()}
        for slot in self._slots:
            if not (late := [job for job in slot.started if job.id in ids]):
                continue
            ran_ms = int((time.monotonic() - slot.started_at) * 10) * 100
            doing = "the worker was still downloading the input" if slot.is_downloading else _STILL_RUNNING
            reason = f"{doing} after {show_duration(ran_ms)}, as the deadline neared."
            # A batch goes on without the jobs whose deadlines come before that of its first.
            for job in filter(None, [slot.retire()] if late[0] is slot.running else slot.drop(late)):
                # A job that started late says nothing about this machine.
                if ran_ms < job.timeout_ms // 4:
                    held.give_back([job], reason)
                else:
                    held.fail(job, Failure(reason))
        held.release([job for job in held.waiting() if job.id in ids], _TOO_SLOW)
        held.give_back_unsent(ids - stopped)
        self._replace_retired()

    def dismiss(self) -> None:
        """Stop every slot, and give back what they were running."""
        slots, self._slots, self._held.waiters = self._slots, [], []
        self._retired += slots
        if running := [job for slot in slots if (job := slot.retire())]:
            self._held.give_back(running, "the worker was shut down while the handler was running.")

    async def close(self, may_wait: Callable[[], bool]) -> None:
        self.dismiss()
        await let_end([slot.process for slot in self._retired if slot.process], may_wait)
