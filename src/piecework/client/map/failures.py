"""Telling a worker that spoils jobs from jobs that nobody can do."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Final

from piecework.protocol.records import Job

# An honest worker fails jobs too: bad payloads that a liar then "answers", and all that it holds when it is stopped.
_SPARE_FAILURES: Final = 40
_FAILURES_PER_RESULT: Final = 3
_LEAST_OCCASIONS: Final = 3


class Failures:
    """Counts, for each account, the jobs that it failed and another account then delivered."""

    def __init__(self, creator: str) -> None:
        self._delivered: Counter[str | None] = Counter()
        self._failed: Counter[str] = Counter()
        self._occasions = defaultdict[str, set[int]](set)
        self._blocked = {creator}

    def note(self, jobs: Sequence[Job], done_by: str | None = None) -> list[str]:
        """Take in answered jobs, whose payload `done_by` may have done instead. Returns the accounts to block now."""
        self._delivered.update([job.worker for job in jobs if job.result_hash])
        found = []
        for job in [job for job in jobs if job.failed_by and (job.result_hash or done_by)]:
            for worker in set(job.failed_by) - self._blocked - {job.worker if job.result_hash else done_by}:
                self._failed[worker] += 1
                if len(self._occasions[worker]) < _LEAST_OCCASIONS:
                    # Jobs that were given back together reopen together.
                    self._occasions[worker].add(job.not_before)
                elif self._failed[worker] >= _SPARE_FAILURES + _FAILURES_PER_RESULT * self._delivered[worker]:
                    self._blocked.add(worker)
                    found.append(worker)
        return found


def sole_cause_of(job: Job) -> str | None:
    """The one account that used up every attempt. A job with no retries is not to be run twice."""
    is_used_up = job.state == "expired" and job.max_retries and not job.contested and len(job.failed_by) == 1
    # The rules have already offered a rejected job to the other accounts.
    return job.failed_by[0] if is_used_up and not job.rejected else None
