"""What a running job's handler reports: its progress and its log."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from piecework.client.connection import Connection
from piecework.protocol.errors import Refused
from piecework.protocol.queries import GetNews


class Progress(NamedTuple):
    """`fraction` is from 0 to 1, or None if the handler gave only a note. It is the worker's word, and no proof."""

    fraction: float | None
    note: str


async def read_progress(connection: Connection, job: int) -> Progress | None:
    """None also for a key that may see the job's record and not its progress."""
    try:
        news = await connection.read(GetNews(job))
    except Refused as refusal:
        if refusal.code != "not_allowed":
            raise
        return None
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
