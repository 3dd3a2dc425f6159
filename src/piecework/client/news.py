"""What a running job's handler reports: its progress and its log."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from piecework.client.connection import Connection
from piecework.protocol.queries import GetNews
from piecework.protocol.replies import News


class Progress(NamedTuple):
    """`fraction` is from 0 to 1, or None if the handler gave only a note. It is the worker's word, and no proof."""

    fraction: float | None
    note: str


def progress_in(news: News) -> Progress | None:
    return Progress(news.fraction, news.note) if news.fraction is not None or news.note else None


async def log_lines(connection: Connection, job: int, *, follow: bool) -> AsyncGenerator[str, None]:
    """The lines that the market still has. With `follow`, also those to come, until the job has an answer."""
    after, wait_ms = 0, connection.longest_wait_ms if follow else 0
    while True:
        news = await connection.read(GetNews(job, after, wait_ms))
        if news.first_line > after:
            yield f"[{news.first_line - after:,} lines were dropped]"
        for line in news.lines:
            yield line
        if news.ended or not (follow or news.lines):
            return
        after = news.next_line
