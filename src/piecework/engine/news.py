"""Jobs' progress and log lines. They are kept in memory, within bounds, and are gone after a restart."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Hashable
from contextlib import suppress
from itertools import islice
from sys import getsizeof
from typing import Final

from piecework.engine.commit import Commit
from piecework.engine.silence import claim_number
from piecework.protocol.http import MAX_LINE_CHARS, MAX_NOTE_CHARS
from piecework.protocol.limits import MIB
from piecework.protocol.queries import JobNews
from piecework.protocol.records import Job
from piecework.protocol.replies import News

MOST_LINES: Final = 10_000
MOST_BYTES_FOR_A_JOB: Final = MIB
MOST_BYTES_FOR_A_WORKER: Final = 16 * MIB
MOST_BYTES_IN_ALL: Final = 64 * MIB
_BYTES_WITHOUT_LINES: Final = 1500
_PAGE_LINES: Final = 1000


class Report:
    """What has been said of one job. Its lines are numbered on from one attempt to the next."""

    __slots__ = (
        "claim",
        "claim_line",
        "creator",
        "fraction",
        "lines",
        "next_line",
        "note",
        "posted_by",
        "size",
        "worker",
    )

    def __init__(self, job: Job) -> None:
        self.creator, self.posted_by = job.creator, job.posted_by
        self.worker = ""
        self.claim: Hashable = None
        # The number of the first line of that claim.
        self.claim_line = self.next_line = 0
        self.fraction: float | None = None
        self.note = ""
        self.lines: deque[str] = deque()
        self.size = _BYTES_WITHOUT_LINES

    def add(self, job: Job, news: JobNews) -> bool:
        """Whether any of it was new."""
        before = self.fraction, self.note, self.next_line
        if self.claim != claim_number(job):
            self.worker, self.claim, self.claim_line = job.worker or "", claim_number(job), self.next_line
            self.fraction, self.note = None, ""
        if news.fraction is not None or news.note:
            self.fraction, self.note = news.fraction, news.note[:MAX_NOTE_CHARS]
        if news.lines:
            self._add_lines(self.claim_line + news.first_line, news.lines)
        return before != (self.fraction, self.note, self.next_line)

    def _add_lines(self, first: int, lines: tuple[str, ...]) -> None:
        start = max(first, self.next_line, first + len(lines) - MOST_LINES)
        if start > self.next_line:
            # Lines were dropped on the way. A reader can be told of a gap only before the lines that it gets.
            self.lines.clear()
            self.size = _BYTES_WITHOUT_LINES
        new = [line[:MAX_LINE_CHARS] for line in lines[start - first :]]
        self.lines += new
        self.size += sum(map(getsizeof, new))
        self.next_line = start + len(new)
        while len(self.lines) > MOST_LINES or self.size > MOST_BYTES_FOR_A_JOB:
            self.size -= getsizeof(self.lines.popleft())

    def page(self, after: int) -> tuple[int, list[str]]:
        """Lines from `after` on, and the number of the first."""
        oldest = self.next_line - len(self.lines)
        # A reader is ahead only if the numbering began again, after a restart.
        first = oldest if after > self.next_line else max(after, oldest)
        return first, list(islice(self.lines, first - oldest, first - oldest + _PAGE_LINES))


class NewsBoard:
    """Every job's report. When there is too much, the worker that has most loses the one that it left longest ago."""

    def __init__(self) -> None:
        self._reports: dict[int, Report] = {}
        self._by_worker: dict[str, OrderedDict[int, Report]] = {}
        self._bytes: dict[str, int] = {}
        self.total_bytes = 0
        self._waiters: dict[int, set[asyncio.Event]] = {}

    def report_of(self, job: int) -> Report | None:
        return self._reports.get(job)

    def add(self, job: Job, news: JobNews) -> None:
        report = self._take_out(job.id) if job.id in self._reports else Report(job)
        if report.add(job, news):
            self._wake(job.id)
        worker = report.worker
        self._reports[job.id] = self._by_worker.setdefault(worker, OrderedDict())[job.id] = report
        self._bytes[worker] = self._bytes.get(worker, 0) + report.size
        self.total_bytes += report.size
        while self._bytes[worker] > MOST_BYTES_FOR_A_WORKER:
            self._take_out(next(iter(self._by_worker[worker])))
        while self.total_bytes > MOST_BYTES_IN_ALL:
            self._take_out(next(iter(self._by_worker[max(self._bytes, key=self._bytes.__getitem__)])))

    def _take_out(self, job: int) -> Report:
        report = self._reports.pop(job)
        del self._by_worker[report.worker][job]
        self._bytes[report.worker] -= report.size
        self.total_bytes -= report.size
        return report

    def read(self, id: int, job: Job | None, after: int, *, only_of: str | None) -> News:
        """`job` is None once it is closed. `only_of` keeps to that worker's own claim."""
        is_under_way = job is not None and job.state in ("open", "claimed")
        news = News(first_line=after, next_line=after, attempt=job.attempt if job else 1, ended=not is_under_way)
        report = self._reports.get(id)
        if report is None or only_of not in (None, report.worker):
            return news
        if job is None or not is_under_way or (job.state == "claimed" and report.claim == claim_number(job)):
            news.fraction, news.note = report.fraction, report.note
        if only_of is not None:
            after = min(max(after, report.claim_line), report.next_line)
        news.first_line, news.lines = report.page(after)
        news.next_line = news.first_line + len(news.lines)
        news.ended &= news.next_line == report.next_line
        return news

    async def wait(self, job: int, timeout_s: float) -> None:
        """Until there is news of the job, or it changes."""
        waiter = asyncio.Event()
        self._waiters.setdefault(job, set()).add(waiter)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(waiter.wait(), timeout_s)
        finally:
            self._waiters[job].remove(waiter)
            if not self._waiters[job]:
                del self._waiters[job]

    def note(self, commit: Commit) -> None:
        for job in self._waiters.keys() & commit.delta.jobs.keys() if self._waiters else ():
            self._wake(job)

    def close(self) -> None:
        for job in self._waiters:
            self._wake(job)

    def _wake(self, job: int) -> None:
        for waiter in self._waiters.get(job, ()):
            waiter.set()
