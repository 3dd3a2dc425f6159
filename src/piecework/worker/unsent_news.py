"""The progress and log lines of running jobs, until a heartbeat has carried them."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Final

from piecework.protocol.http import MAX_LINE_CHARS, MAX_NOTE_CHARS
from piecework.protocol.queries import JobNews

# For each job. Past it the oldest lines are dropped, which the reader sees as a gap.
_MOST_BYTES: Final = 256 * 1024
_FRAMING_BYTES: Final = 64
_LINE_BYTES: Final = 16
_STALE_S: Final = 10.0


def _sendable(text: str, most_chars: int) -> str:
    return text[:most_chars].encode(errors="replace").decode()


def _size(text: str) -> int:
    return len(text.encode()) + _LINE_BYTES


class _OfJob:
    def __init__(self) -> None:
        self.progress: tuple[float | None, str] | None = None
        self.lines: deque[str] = deque()
        self.first_line = self.size = 0
        self.touched_at = 0.0
        self.is_on_its_way = False
        self.all_sent: asyncio.Event | None = None

    def pop_line(self) -> str:
        self.first_line += 1
        self.size -= _size(line := self.lines.popleft())
        return line


class UnsentNews:
    """Holds what handlers report, in bounded memory."""

    def __init__(self, on_wait: Callable[[], None]) -> None:
        # Empty unless a handler reports something, so that other jobs cost one look at it.
        self.by_job: dict[int, _OfJob] = {}
        self._on_wait = on_wait

    def _of(self, job_id: int) -> _OfJob:
        news = self.by_job.get(job_id) or self.by_job.setdefault(job_id, _OfJob())
        news.touched_at = time.monotonic()
        return news

    def progress(self, job_id: int, fraction: float | None, note: str = "") -> None:
        if fraction is not None:
            # In this order of arguments, NaN gives 0.
            fraction = min(1.0, max(0.0, float(fraction)))
        self._of(job_id).progress = fraction, _sendable(note, MAX_NOTE_CHARS)

    def log(self, job_id: int, line: str) -> None:
        news, line = self._of(job_id), _sendable(line, MAX_LINE_CHARS)
        news.lines.append(line)
        news.size += _size(line)
        while news.size > _MOST_BYTES:
            news.pop_line()

    @property
    def has_any(self) -> bool:
        return any(news.lines or news.progress for news in self.by_job.values())

    @property
    def is_awaited(self) -> bool:
        """Whether some job's answer waits for its lines."""
        return any(news.all_sent and news.lines for news in self.by_job.values())

    def end(self, job_id: int) -> bool:
        """The handler has ended. Returns whether lines are still to be sent, for `wait_until_sent`."""
        if (news := self.by_job.get(job_id)) and (news.lines or news.is_on_its_way):
            news.all_sent = asyncio.Event()
            self._on_wait()
            return True
        self.forget(job_id)
        return False

    def forget(self, job_id: int) -> None:
        self.by_job.pop(job_id, None)

    async def wait_until_sent(self, job_id: int, most_s: float) -> None:
        if (news := self.by_job.get(job_id)) and news.all_sent:
            with suppress(TimeoutError):
                await asyncio.wait_for(news.all_sent.wait(), most_s)
        self.forget(job_id)

    def take(self, most_bytes: float, started: Collection[int]) -> list[JobNews]:
        """What the next heartbeat carries. Call `arrived` when it has. Jobs take turns, and ended ones go first."""
        taken, stale_at = [], time.monotonic() - _STALE_S
        for id, news in sorted(self.by_job.items(), key=lambda item: item[1].all_sent is None):
            if id not in started and news.touched_at < stale_at:
                # A thread of the handler reported it after the job had ended.
                del self.by_job[id]
            elif most_bytes > 0 and (news.lines or news.progress):
                (fraction, note), first_line, lines = news.progress or (None, ""), news.first_line, []
                most_bytes -= _FRAMING_BYTES + _size(note)
                while news.lines and most_bytes > 0:
                    lines.append(news.pop_line())
                    most_bytes -= _size(lines[-1])
                taken.append(JobNews(id, fraction, note, first_line, tuple(lines)))
                news.progress, news.is_on_its_way = None, bool(lines)
                self.by_job[id] = self.by_job.pop(id)
        return taken

    def arrived(self) -> None:
        for news in self.by_job.values():
            news.is_on_its_way = False
            if news.all_sent and not news.lines:
                news.all_sent.set()
