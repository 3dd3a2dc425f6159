"""The lanes, and the watch that is kept on every deadline."""

import asyncio
import time
from functools import partial
from typing import Final

from piecework.protocol.limits import MAX_PAGE, SECOND
from piecework.protocol.queries import ListJobs
from piecework.protocol.records import Job
from piecework.protocol.units import show_duration
from piecework.worker.context import LONGEST_MARGIN_MS, give_up_ms, margin_ms
from piecework.worker.desk import Desk
from piecework.worker.lane import Lane

# How long jobs that were claimed ahead may wait for work that has turned slow.
_HOARDING_S: Final = 2.0
_TOO_SLOW: Final = "the jobs before it took longer than expected"


class Crew:
    def __init__(
        self, desk: Desk, code: bytes | None, running: "memoryview[int]", *, giving_back_is_free: bool
    ) -> None:
        self._desk = desk
        self._new_lane = partial(Lane, desk, code, running)
        self._giving_back_is_free = giving_back_is_free
        self._lanes: list[Lane] = []
        self._retired: list[Lane] = []
        self._is_checking = False
        self._within_capacity_at = time.monotonic()

    def start(self) -> None:
        self._lanes = [self._new_lane() for _ in range(self._desk.plan.concurrency)]

    @property
    def is_up(self) -> bool:
        return bool(self._lanes) and all(lane.is_up for lane in self._lanes)

    @property
    def is_down(self) -> bool:
        """Whether every lane is waiting for a new process to be set up."""
        return not any(lane.is_up and not lane.is_retired for lane in self._lanes)

    def look(self) -> None:
        for lane in self._lanes:
            lane.look()
            if lane.task.done() and not lane.is_retired and (job := lane.retire()):
                self._desk.fail(job, "the handler's task was cancelled.")
        self._replace_retired()
        self._retired = [lane for lane in self._retired if lane.child and lane.child.process.poll() is None]
        self._shed_surplus()
        if not self._is_checking and (late := self._late(self._desk.running_ms())):
            self._is_checking = True
            self._desk.spawn(self._give_up(late[:MAX_PAGE]))

    def _replace_retired(self) -> None:
        for at, lane in enumerate(self._lanes):
            if lane.is_retired:
                self._retired.append(lane)
                self._lanes[at] = self._new_lane()

    def _shed_surplus(self) -> None:
        """Let other workers have what this one will not get to soon, where that costs no money and no last attempt."""
        desk, now = self._desk, time.monotonic()
        # Estimates wobble, so only what is beyond twice the claims ahead counts.
        allowed = 2 * desk.pace.capacity(desk.pace.fresh_kinds()) - desk.plan.concurrency
        surplus = desk.held - (0 if desk.breaker.is_paused else allowed)
        if surplus <= 0 or not self.is_up:
            self._within_capacity_at = now
        elif now - self._within_capacity_at > _HOARDING_S and self._giving_back_is_free:
            spare = [job for job in desk.waiting() if job.retry_count < job.max_retries]
            desk.give_back_waiting(spare[-surplus:], _TOO_SLOW)
            self._within_capacity_at = now

    def _late(self, running_ms: int) -> list[Job]:
        """Running jobs whose time is up, and waiting ones that could not finish if they started now.

        Jobs that were claimed together share a deadline. Those stuck behind one that hangs get half of the margin,
        so that they can still run once it has been stopped.
        """
        meters, now = self._desk.pace.meters, time.monotonic()

        def is_late(job: Job, ran_ms: float, needs_ms: float) -> bool:
            half_ms = margin_ms(job) / 2
            return running_ms + needs_ms >= give_up_ms(job) + (half_ms if ran_ms < half_ms else 0)

        late = [
            job for lane in self._lanes for job in lane.jobs()[:1] if is_late(job, (now - lane.started_at) * SECOND, 0)
        ]
        horizon_ms = running_ms + LONGEST_MARGIN_MS + max(meter.job_s for meter in meters.values()) * SECOND
        return late + [
            job
            for job in self._desk.waiting()
            if job.due_ms <= horizon_ms and is_late(job, 0, min(meters[job.kind].job_s * SECOND, job.timeout_ms / 4))
        ]

    async def _give_up(self, suspects: list[Job]) -> None:
        """An outage or the creator may have moved a deadline, so the market is asked first."""
        desk = self._desk
        while suspects:
            page = await desk.connection.read(ListJobs(ids=tuple(job.id for job in suspects)))
            current = {(job.id, job.attempt): job for job in desk.ours(page.jobs)}
            for job in suspects:
                job.due_ms = current.get((job.id, job.attempt), job).due_ms
            checked = {job.id for job in suspects}
            late = self._late(desk.running_ms())
            self._stop({job.id for job in late} & checked)
            suspects = [job for job in late if job.id not in checked][:MAX_PAGE]
        self._is_checking = False

    def _stop(self, ids: set[int]) -> None:
        desk = self._desk
        for lane in self._lanes:
            if not any(job.id in ids for job in lane.jobs()[:1]) or (job := lane.retire()) is None:
                continue
            ran_ms = int((time.monotonic() - lane.started_at) * 10) * 100
            reason = f"the handler was still running after {show_duration(ran_ms)}, as the deadline neared."
            # A job that started late says nothing about this machine.
            if ran_ms < job.timeout_ms // 4:
                desk.give_back([job], reason)
            else:
                desk.fail(job, reason)
        desk.give_back_waiting([job for job in desk.waiting() if job.id in ids], _TOO_SLOW)
        self._replace_retired()

    def dismiss(self) -> None:
        """Stop every lane, and give back what they were running."""
        lanes, self._lanes = self._lanes, []
        self._retired += lanes
        if running := [job for lane in lanes if (job := lane.retire())]:
            self._desk.give_back(running, "the worker was shut down while the handler was running.")

    async def close(self) -> None:
        self.dismiss()
        for lane in self._retired:
            if lane.child is not None:
                await asyncio.to_thread(lane.child.process.wait)
