"""The queues' running totals over time, for charts.

Each span is a ring of rows that later intervals overwrite, so the table never outgrows about 230 rows a queue. An
interval is written when the first commit of a later one arrives. A crash loses nothing: what was not written is the
difference between the records and the last totals that were, and it belongs to the time of the last entry.
"""

from collections.abc import Iterable
from typing import Final, NamedTuple

import msgspec
from msgspec import Struct

from piecework.engine.commit import Commit
from piecework.protocol.limits import HOUR, MAX_INTEGER, MINUTE, SECOND
from piecework.protocol.records import Queue
from piecework.rules.market import Market
from piecework.store import schema
from piecework.store.database import Write
from piecework.store.encoding import encode
from piecework.store.store import Store

# In place of a queue's name, which is never empty.
WHOLE_MARKET: Final = ""


class Span(NamedTuple):
    step_ms: int
    steps: int


SPANS: Final = {
    "10m": Span(10 * SECOND, 60),
    "1h": Span(MINUTE, 60),
    "24h": Span(30 * MINUTE, 48),
    "30d": Span(12 * HOUR, 60),
}
_FINEST_MS: Final = min(span.step_ms for span in SPANS.values())


class Reading(NamedTuple):
    """A queue's running totals, and what its vault holds."""

    claims: int = 0
    waited_ms: int = 0
    payments: int = 0
    paid: int = 0
    slashed: int = 0
    vault: int = 0


class Interval(Struct, array_like=True):
    start_ms: int
    opening: Reading
    closing: Reading

    def growth(self, total: str) -> int:
        return int(getattr(self.closing, total) - getattr(self.opening, total))


_decode = msgspec.msgpack.Decoder(Interval).decode


def _read(queue: Queue) -> Reading:
    return Reading(queue.claims, queue.waited_ms, queue.payments, queue.paid, queue.slashed, queue.vault)


def _slot(queue: str, span: Span, time_ms: int) -> str:
    return f"{queue} {span.step_ms} {time_ms // span.step_ms % span.steps}"


def _last_slot(queue: str) -> str:
    return f"{queue} last"


class Samples:
    """Records each queue's totals as commits arrive, and gives them back as a series."""

    def __init__(self, store: Store, market: Market) -> None:
        self._database = store.database
        last = store.log.last()
        self._time_ms = last[1] if last else market.now_ms
        self._latest = {name: _read(queue) for name, queue in market.queues.items()}
        self._unwritten = set(self._latest)

    def note(self, commit: Commit) -> None:
        if self._unwritten and commit.time_ms // _FINEST_MS != self._time_ms // _FINEST_MS:
            self._write()
        self._time_ms = commit.time_ms
        for name, queue in commit.delta.queues.items():
            self._latest[name] = _read(queue)
            self._unwritten.add(name)

    def series(self, queue: str, span: Span, now_ms: int) -> list[Interval]:
        """Every interval of the span that ends now, oldest first."""
        current_ms = now_ms - now_ms % span.step_ms
        starts = [current_ms - back * span.step_ms for back in range(span.steps)]
        rows = self._load(_slot(queue, span, start) for start in starts) | self._pending([queue])
        series, reading = [], self._reading(queue)
        for start in starts:
            interval = rows.get(_slot(queue, span, start))
            if interval is None or interval.start_ms != start:
                interval = Interval(start, reading, reading)
            series.append(interval)
            reading = interval.opening
        return series[::-1]

    def _reading(self, queue: str) -> Reading:
        if queue != WHOLE_MARKET:
            return self._latest.get(queue, Reading())
        return Reading(*(min(sum(column), MAX_INTEGER) for column in zip(*self._latest.values(), strict=True)))

    def _load(self, slots: Iterable[str]) -> dict[str, Interval]:
        return {slot: _decode(interval) for slot, interval in self._database.find(schema.SAMPLES, list(slots))}

    def _pending(self, queues: list[str]) -> dict[str, Interval]:
        """The rows that differ from the table's."""
        time_ms, spans = self._time_ms, SPANS.values()
        stored = self._load([*map(_last_slot, queues), *(_slot(q, span, time_ms) for q in queues for span in spans)])
        rows = {}
        for queue in queues:
            last = stored.get(_last_slot(queue))
            opening, closing = last.closing if last else Reading(), self._reading(queue)
            if opening == closing:
                continue
            rows[_last_slot(queue)] = Interval(time_ms, opening, closing)
            for span in spans:
                slot, start_ms = _slot(queue, span, time_ms), time_ms - time_ms % span.step_ms
                begun = stored.get(slot)
                since = begun.opening if begun and begun.start_ms == start_ms else opening
                rows[slot] = Interval(start_ms, since, closing)
        return rows

    def _write(self) -> None:
        if rows := self._pending([WHOLE_MARKET, *self._unwritten]):
            write = Write()
            write.insert(schema.SAMPLES, [(slot, encode(interval)) for slot, interval in rows.items()])
            self._database.write(write)
        self._unwritten.clear()
