"""What work is wanted and offered, by kind."""

import asyncio
import time
from collections import defaultdict
from heapq import nsmallest
from typing import Final

from msgspec.structs import replace

from piecework.engine.presence import Presence
from piecework.protocol.queries import ListKinds
from piecework.protocol.records import Job, PublishedKind, Task
from piecework.protocol.replies import Description, Kind, Kinds
from piecework.rules.market import Market
from piecework.rules.workers import may_work

_JOBS_PER_SLICE: Final = 10_000
# A count is used again for this many times as long as it took, which bounds the share of the server that it gets.
_REUSE_FACTOR: Final = 20
_MOST_DESCRIPTIONS: Final = 10

_Rows = dict[tuple[str | None, str], Kind]


class Catalogue:
    """Counts the open work only when somebody asks, so that a commit pays nothing for it."""

    def __init__(self, market: Market, presence: Presence) -> None:
        self._market, self._presence = market, presence
        self._wanted: _Rows = {}
        self._counting = asyncio.Lock()
        self._good_until = 0.0

    async def listed(self, query: ListKinds, now_ms: int) -> Kinds:
        async with self._counting:
            if time.monotonic() >= self._good_until:
                await self._count(now_ms)
        rows = {key: replace(row) for key, row in self._wanted.items() if _is_asked_for(query, *key)}
        self._add_workers(rows, query, now_ms)
        published: dict[str, list[PublishedKind]] = defaultdict(list)
        for one in self._market.kinds.values():
            if query.kind in (None, one.kind):
                published[one.kind].append(one)
        for kind in published.keys() - {kind for _, kind in rows}:
            rows[None, kind] = Kind(kind=kind, queue=None)
        page = nsmallest(query.limit, rows.values(), _order)
        for row in page:
            # The oldest first, so that a newcomer cannot push out the description that people rely on.
            first = nsmallest(_MOST_DESCRIPTIONS, published.get(row.kind, ()), lambda one: one.published_ms)
            row.published = [self._described(one, in_full=query.kind is not None) for one in first]
        return Kinds(kinds=page, more=len(rows) - len(page))

    async def _count(self, now_ms: int) -> None:
        rows: _Rows = {}
        live: list[Job | Task] = [*self._market.jobs.values(), *self._market.tasks.values()]
        took_s = 0.0
        for start in range(0, len(live), _JOBS_PER_SLICE):
            began = time.monotonic()
            for work in live[start : start + _JOBS_PER_SLICE]:
                _add_work(rows, work, now_ms)
            # A count of one slice is cheap enough to be always fresh.
            took_s += time.monotonic() - began if start else 0
            await asyncio.sleep(0)
        self._wanted, self._good_until = rows, time.monotonic() + _REUSE_FACTOR * took_s

    def _add_workers(self, rows: _Rows, query: ListKinds, now_ms: int) -> None:
        for_any_kind: dict[str | None, int] = defaultdict(int)
        for worker in self._market.workers.values():
            if not may_work(self._market.queues[worker.queue], worker):
                continue
            for process in (one for one in self._presence.processes_of(worker) if one.is_online(now_ms)):
                takes = process.as_claim()
                for_any_kind[worker.queue] += takes.kinds is None
                for kind in set(takes.kinds or ()):
                    if _is_asked_for(query, worker.queue, kind):
                        row = _row(rows, worker.queue, kind)
                        row.online += 1
                        ask = process.min_reward_for(kind)
                        row.lowest_ask = ask if row.lowest_ask is None else min(ask, row.lowest_ask)
        for row in rows.values():
            row.online += for_any_kind[row.queue]

    def _described(self, published: PublishedKind, *, in_full: bool) -> Description:
        if not in_full:
            published = replace(published, payload_schema=None, result_schema=None, example=None)
        return Description(self._market.accounts[published.publisher].name, published)


def _is_asked_for(query: ListKinds, queue: str | None, kind: str) -> bool:
    return query.queue in (None, queue) and query.kind in (None, kind)


def _order(row: Kind) -> tuple[int, int, str, str]:
    return -row.open - row.auctions, -row.online, row.kind, row.queue or ""


def _row(rows: _Rows, queue: str, kind: str) -> Kind:
    return rows.get((queue, kind)) or rows.setdefault((queue, kind), Kind(kind=kind, queue=queue))


def _add_work(rows: _Rows, work: Job | Task, now_ms: int) -> None:
    if isinstance(work, Task):
        if work.state != "accepting_bids":
            return
        row, pay = _row(rows, work.queue, work.kind), work.ceiling
        row.auctions += 1
    elif work.state == "claimed":
        row, pay = _row(rows, work.queue, work.kind), work.reward
        row.running += 1
    elif work.state == "open" and not (work.task or work.waiting_for or work.not_before > now_ms):
        row, pay = _row(rows, work.queue, work.kind), work.reward
        row.open += 1
        row.waited_ms = max(row.waited_ms, now_ms - max(work.created_ms, work.not_before))
    else:
        return
    if row.lowest_pay is None or pay < row.lowest_pay:
        row.lowest_pay = pay
    if row.highest_pay is None or pay > row.highest_pay:
        row.highest_pay = pay
