"""Telling a worker that spoils jobs from jobs that nobody can do."""

from collections import Counter
from collections.abc import Sequence
from typing import Final

from piecework.protocol.records import Job

# An honest worker gives jobs back too, when it is stopped or has claimed too far ahead.
_SPARE_FAILURES: Final = 20


class Failures:
    def __init__(self, creator: str) -> None:
        self._creator = creator
        self._delivered: Counter[str | None] = Counter()
        # How many jobs each account has failed that another then delivered.
        self._failed: Counter[str] = Counter()
        self._blocked = {creator}
        self.has_any = False

    def note(self, jobs: Sequence[Job]) -> list[str]:
        """Take in answered jobs. Returns the accounts that are now to be blocked."""
        self._delivered.update([job.worker for job in jobs if job.result_hash])
        for job in [job for job in jobs if job.failed_by]:
            self.has_any = True
            self._failed.update(worker for worker in job.failed_by if job.result_hash and worker != job.worker)
        found = [
            worker
            for worker, failed in self._failed.items()
            if failed >= _SPARE_FAILURES + self._delivered[worker] and worker not in self._blocked
        ]
        self._blocked.update(found)
        return found

    def sole_cause_of(self, job: Job) -> str | None:
        """The one other account that used up every attempt. A job with no retries is not to be run twice."""
        is_used_up = job.state == "expired" and job.max_retries and not job.contested and len(job.failed_by) == 1
        return job.failed_by[0] if is_used_up and job.failed_by[0] != self._creator else None
