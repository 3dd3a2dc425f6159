"""The jobs that an agent has claimed, and keeping it from being slashed for them.

An agent may think for minutes, be interrupted, or never come back. So its claims promise heartbeats, and those report
no job as started. If this process is killed or its machine sleeps, the market then releases the jobs, with no slash.
"""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from msgspec.structs import replace

from piecework.client.session import Session
from piecework.mcp.tool import Declined
from piecework.protocol.attachments import digest, pack_reason
from piecework.protocol.errors import PieceworkError
from piecework.protocol.instructions import ClaimJob, FailJob, ReleaseJob, UpdateWorker
from piecework.protocol.limits import MAX_ACTIVE, SECOND
from piecework.protocol.queries import ListJobs, ListWorkers, SendHeartbeat
from piecework.protocol.records import Job

MOST_HELD: Final = 10
_LOOK_S: Final = 1.0
_LEAST_MARGIN_MS, _MOST_MARGIN_MS = 2 * SECOND, 15 * SECOND
# An MCP client kills its server a few seconds after it has closed the pipe.
_LAST_RELEASE_S: Final = 3.0


def give_back_ms(job: Job) -> int:
    """When a job is given back, on the clock of its `due_ms`: early enough for that to arrive in time."""
    return job.due_ms - min(max(job.timeout_ms // 10, _LEAST_MARGIN_MS), _MOST_MARGIN_MS)


class HeldJobs:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.holder = f"agent-{os.urandom(6).hex()}"
        self.jobs: dict[int, Job] = {}
        self._claiming = asyncio.Lock()
        self._is_ending = False

    async def claim(self, claim: ClaimJob) -> Job | None:
        # A claim commits even if its call is cancelled, and the job still has to be given back.
        return await asyncio.shield(self._claim(replace(claim, holder=self.holder, heartbeats=True)))

    async def _claim(self, claim: ClaimJob) -> Job | None:
        assert claim.queue is not None
        async with self._claiming:
            if self._is_ending:
                return None
            if len(self.jobs) >= MOST_HELD:
                raise Declined(f"You hold {MOST_HELD} jobs, which is the most. Deliver one, or give one back.")
            (outcome,), receipt = await self._session.outbox.send([claim])
            if outcome.code == "at_capacity":
                # The limit is shared with the account's other workers, which raise it in the same way.
                workers = (
                    await self._session.connection.read(ListWorkers(claim.queue, self._session.connection.account))
                ).workers
                room = UpdateWorker(claim.queue, min(workers[0].active + 1, MAX_ACTIVE), only_raise=True)
                (_, outcome), receipt = await self._session.outbox.send([room, claim])
            if not (ids := outcome.accepted().jobs):
                return None
            job: Job = receipt.by_id["job"][ids[0]]
            self.jobs[job.id] = job
            return job

    def require(self, id: int) -> Job:
        """The market would also let the key answer for a job that another machine of the account holds."""
        if id not in self.jobs:
            raise Declined(
                f"You do not hold job {id}. It may have been delivered, cancelled, or given back when its time ran "
                "out. Call wait to see its state."
            )
        return self.jobs[id]

    def forget(self, job: Job) -> None:
        self.jobs.pop(job.id, None)

    async def give_back(self, job: Job, reason: str, *, final: bool = False) -> None:
        attachment = pack_reason(reason)
        await self._session.do(FailJob(job.id, job.attempt, digest(attachment), final), attachment)
        self.forget(job)

    async def keep(self) -> None:
        """Runs for as long as the server does."""
        while True:
            await asyncio.sleep(_LOOK_S)
            # If the market cannot be reached, it releases the jobs by itself.
            with suppress(PieceworkError):
                if self.jobs:
                    await self._look(list(self.jobs.values()))

    async def _look(self, jobs: Sequence[Job]) -> None:
        connection = self._session.connection
        for queue in {job.queue for job in jobs}:
            # It lists no kinds, since nobody should count on an agent to take the next job.
            await connection.read(SendHeartbeat(queue, (self.holder,), kinds=(), slots=0))
        # A creator can cancel a job, or extend its deadline.
        page = await connection.read(ListJobs(ids=tuple(job.id for job in jobs)))
        still_held = {job.id: job for job in page.jobs if job.state == "claimed" and job.holder == self.holder}
        for job in jobs:
            if self.jobs.get(job.id) is not job:
                continue
            if job.id not in still_held:
                self.forget(job)
                continue
            self.jobs[job.id] = current = still_held[job.id]
            if connection.now_ms() >= give_back_ms(current) + connection.outage_ms:
                await self.give_back(current, "The agent that held this job had no answer by the deadline.")

    async def release_all(self) -> None:
        """A release costs the creator no retry."""
        self._is_ending = True
        with suppress(PieceworkError, TimeoutError):
            async with asyncio.timeout(_LAST_RELEASE_S), self._claiming:
                releases = [ReleaseJob(job.id, job.attempt, self.holder) for job in self.jobs.values()]
                await self._session.outbox.send_all(releases)
