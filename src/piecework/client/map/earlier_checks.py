"""What the earlier starts of a named run found out about its workers, read from the jobs that they left."""

import asyncio
from collections.abc import Iterable
from typing import Final

from piecework.client.agreement import Same
from piecework.client.job import AsyncJob
from piecework.client.map.inquiry import result_of
from piecework.client.map.items import EXTRA_MARK
from piecework.client.map.recovery import Leftover, blocked_among
from piecework.client.session import Session
from piecework.protocol.records import Job

_ITEMS_AT_ONCE: Final = 32


class EarlierChecks:
    def __init__(self, session: Session) -> None:
        self._session = session
        # For each item that has extra jobs, by its key: all of its jobs.
        self.jobs: dict[str | None, list[Job]] = {}
        self._disputed: set[str] = set()
        self._newest = 0
        self._trusted: set[str] = set()

    def add(self, leftovers: Iterable[Leftover]) -> None:
        """Call this with newer jobs first, so that an item's extra jobs come before its own."""
        for leftover in sorted(leftovers, key=lambda leftover: -leftover.id):
            (job,), (key, is_extra, _) = leftover.jobs, (leftover.key or "").partition(EXTRA_MARK)
            if is_extra or key in self.jobs:
                self.jobs.setdefault(key, []).append(job)
            if job.contested:
                self._disputed.add(job.worker or "")
            self._newest = max(self._newest, job.id)

    async def compare(self, same: Same) -> set[str]:
        """Compare the earlier checks again. Returns the liars: blocked accounts that were disputed or contradicted."""
        groups, pairs = list(self.jobs.values()), list[tuple[str, str, bool]]()

        async def compare_with_first(jobs: list[Job]) -> None:
            standing = [
                AsyncJob(self._session, job, 0, None) for job in jobs if job.state in ("submitted", "completed")
            ]
            for job in standing[1:]:
                is_same = same(await result_of(standing[0]), await result_of(job))
                pairs.append((standing[0].worker or "", job.worker or "", is_same))

        for start in range(0, len(groups), _ITEMS_AT_ONCE):
            await asyncio.gather(*map(compare_with_first, groups[start : start + _ITEMS_AT_ONCE]))
        differing = [{one, other} for one, other, is_same in pairs if not is_same]
        liars = await blocked_among(self._session, self._disputed.union(*differing))
        agreeing = {worker for one, other, is_same in pairs if is_same for worker in (one, other)}
        self._trusted = agreeing.difference(liars, *[pair for pair in differing if not pair & liars])
        return liars

    def has_released(self, job: Job) -> bool:
        """Whether an earlier start paid for it. If its worker passed no check, the review may just have ended."""
        return job.id <= self._newest and job.state == "completed" and job.worker in self._trusted
