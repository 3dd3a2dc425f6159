"""Answering a worker's heartbeat, and those who follow its jobs."""

import time

from piecework.engine.access import has_right
from piecework.engine.engine import Engine
from piecework.engine.requests import STRANGERS
from piecework.engine.visibility import Viewer
from piecework.protocol.errors import Refused
from piecework.protocol.limits import SECOND
from piecework.protocol.queries import GetNews, SendHeartbeat
from piecework.protocol.records import Job
from piecework.protocol.replies import HeartbeatReply, News


def take_heartbeat(engine: Engine, beat: SendHeartbeat, key: str, address: str, now_ms: int) -> HeartbeatReply:
    holders = set(beat.holders)
    engine.market.queue(beat.queue)

    def held(id: int) -> Job | None:
        job = engine.market.jobs.get(id)
        is_held = job is not None and job.state == "claimed" and job.worker == address and job.holder in holders
        return job if is_held else None

    started, stop = dict.fromkeys(beat.started), []
    for id in started:
        if (job := held(id)) is None:
            stop.append(id)
        elif job.heartbeats:
            engine.silence.watch(job).is_started = True
    for name in holders:
        engine.silence.hear(address, name, key)
    for news in beat.news:
        if job := held(news.job):
            engine.news.add(job, news)
    if engine.presence.note_heartbeat(address, key, beat, len(started) - len(stop), now_ms):
        engine.retry_waiting_claims(address, beat.holders[0])
    return HeartbeatReply(
        stop=stop, cancelled=[job.id for job in engine.writer.loader.jobs(stop) if job.state == "cancelled"]
    )


async def read_news(engine: Engine, query: GetNews, reader: str | None) -> News:
    if reader is None:
        raise Refused("unauthenticated", "a job's news needs the token of its creator or worker.")
    until, first = time.monotonic() + query.wait_ms / SECOND, None
    while True:
        with engine.serving() as now_ms:
            news = _news_now(engine, query, reader, engine.market.account_of(reader, now_ms))
        first = first or news
        left_s = until - time.monotonic()
        if news.lines or news.ended or news != first or left_s <= 0:
            return news
        await engine.news.wait(query.job, left_s)


def _news_now(engine: Engine, query: GetNews, key: str, account: str) -> News:
    market, loader = engine.market, engine.writer.loader
    if not 0 < query.job <= market.totals.last_job:
        raise Refused("not_found", f"there is no job {query.job}.")
    job = next(iter(loader.jobs([query.job])), None)
    report = engine.news.report_of(query.job)
    if job is None:
        # It is closed, and its log stays only for its creator.
        may_read = (
            report is not None
            and report.creator == account
            and (key == report.posted_by or has_right(market, key, "read", "review"))
        )
        return engine.news.read(query.job, None, query.after, only_of=None if may_read else STRANGERS)
    if not Viewer(market, loader, key).sees_result(job):
        raise Refused("not_allowed", f"only job {job.id}'s creator and worker may see its progress and log.")
    # The log of an earlier attempt may give most of the result away, so a worker reads only its own.
    is_only_its_worker = account == job.worker != job.creator
    return engine.news.read(job.id, job, query.after, only_of=account if is_only_its_worker else None)
