"""What the commands say about a job that waits or runs. All that a handler reports is a stranger's text."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Final

from piecework.cli.output import quoted, safe, say
from piecework.cli.waiting import alongside
from piecework.protocol.queries import ExplainWait
from piecework.protocol.replies import Waiting

if TYPE_CHECKING:
    from piecework.client.job import AsyncJob
    from piecework.client.market import AsyncMarket
    from piecework.client.news import Progress

# An idle worker claims within milliseconds, and one that is between two jobs within this.
LOOK_S: Final = 1.5
_PROGRESS_S: Final = 5.0
_LAST_LINES_S: Final = 2.0


def progress_text(progress: "Progress | None") -> str | None:
    if progress is None:
        return None
    share = "" if progress.fraction is None else f"{progress.fraction:.0%}"
    return f"{share} {safe(progress.note)}".strip()


class Reasons:
    """Says why work waits, once for each reason."""

    def __init__(self, way_out: str, subject: str = "") -> None:
        self._way_out, self._subject = way_out, subject
        self._said = {"not_waiting", "starting"}

    def tell(self, waiting: Waiting) -> None:
        if waiting.reason not in self._said:
            self._said.add(waiting.reason)
            say(f"{self._subject}{waiting.message}\nStill waiting. {self._way_out}")


@asynccontextmanager
async def commentary(market: "AsyncMarket", job: "AsyncJob") -> AsyncIterator[None]:
    """While the block waits for the job: why it has not started, and then its progress and its log."""
    async with alongside(_say_state(market, job)), alongside(_say_log(job)) as log:
        try:
            yield
        finally:
            # A job's last lines often say why it failed.
            if job.state not in ("open", "claimed"):
                await asyncio.wait([log], timeout=_LAST_LINES_S)


async def _say_log(job: "AsyncJob") -> None:
    async for line in job.logs(follow=True):
        say(quoted(line))


async def _say_state(market: "AsyncMarket", job: "AsyncJob") -> None:
    reasons, said, next_at = Reasons("Ctrl-C cancels the job."), None, 0.0
    while True:
        await asyncio.sleep(LOOK_S)
        if (await job.refresh()).state == "open":
            reasons.tell(await market.read(ExplainWait(job=job.id)))
        elif (progress := progress_text(job.progress)) and progress != said and time.monotonic() >= next_at:
            say(f"Job {job.id} reports: {progress}")
            said, next_at = progress, time.monotonic() + _PROGRESS_S
