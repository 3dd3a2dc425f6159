"""How many results may wait for the link before no more jobs are started."""

from typing import Final

from piecework.protocol.costs import releases_left
from piecework.protocol.limits import MIB, SECOND
from piecework.protocol.records import Job
from piecework.worker.answers import Answers
from piecework.worker.context import give_up_ms
from piecework.worker.link import SMALL_BYTES, Link
from piecework.worker.prefetch import Prefetch

# How long results may wait for the link, unless a job takes longer than this.
BACKLOG_S: Final = 2.0
_MOST_UNSENT_BYTES: Final = 32 * MIB
# The link's rate is an estimate, so a result has to fit this share of its job's remaining time.
_SHARE_OF_TIME: Final = 0.5


class Backlog:
    """A job that has not started goes back for free. So none is started whose result would wait past its deadline."""

    def __init__(self, link: Link, answers: Answers, prefetch: Prefetch) -> None:
        self._link, self._answers, self._prefetch = link, answers, prefetch

    def seconds(self) -> float:
        """How long the link needs for the results that it has yet to carry."""
        return (self._answers.unsent_bytes + self._bytes_under_way()) / self._link.up.bytes_per_s

    def most_unsent_bytes(self, next_job: Job | None, running_ms: int) -> float:
        link = self._link
        most = link.up.carries(max(BACKLOG_S, self._prefetch.shortest_job_s())) - link.file_bytes_left
        if next_job is not None:
            room = self._spare_bytes(next_job, running_ms) - self._bytes_under_way()
            # A small result passes the large ones, and one that cannot do better by waiting may as well try.
            most = min(most, room if self._had_better_wait(next_job, running_ms) else max(room, SMALL_BYTES))
        return min(most, _MOST_UNSENT_BYTES)

    def is_too_late_for(self, job: Job, running_ms: int) -> bool:
        """Whether a job has waited until even an idle link might not carry its result in time."""
        return self._had_better_wait(job, running_ms) and self._spare_bytes(job, running_ms) <= 0

    def _had_better_wait(self, job: Job, running_ms: int) -> bool:
        """Whether its result is probably large, and a new claim would give it noticeably more time."""
        is_large = self._prefetch.result_bytes > SMALL_BYTES
        has_waited = running_ms - job.claimed_ms > job.timeout_ms / 8
        return is_large and has_waited and not job.task and releases_left(job, job.worker or "") > 0

    def _spare_bytes(self, job: Job, running_ms: int) -> float:
        """What the link can carry ahead of this job's result."""
        left_s = (give_up_ms(job) - running_ms) / SECOND
        return self._link.up.bytes_per_s * left_s * _SHARE_OF_TIME - self._prefetch.result_bytes

    def _bytes_under_way(self) -> int:
        return self._answers.bytes_in_flight + self._link.file_bytes_left
