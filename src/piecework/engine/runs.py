"""What creators' clients have said of their runs. It stays out of the log, and is saved every few seconds."""

from heapq import nlargest
from typing import Final

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from piecework.protocol.limits import MINUTE, SECOND
from piecework.protocol.queries import ListRuns, ReportRun
from piecework.protocol.replies import Run
from piecework.store import schema
from piecework.store.database import Database, Write
from piecework.store.encoding import encode

MOST_PER_ACCOUNT: Final = 100
SILENT_MS: Final = 30 * SECOND
_SAVE_EVERY_MS: Final = 5 * SECOND
_OF_ONE_START: Final = ("checks_bought", "checks_passed", "lies", "first_id", "last_id")

_decode = msgspec.msgpack.Decoder(Run).decode


class _Pace(Struct):
    """Two earlier moments, each a time and a count of items. The pace is that since the older."""

    older: tuple[int, int]
    newer: tuple[int, int]

    def left_ms(self, report: ReportRun, now_ms: int) -> int | None:
        # Moving on only after progress keeps the pace known when items take hours.
        if now_ms - self.newer[0] >= MINUTE and report.done > self.newer[1]:
            self.older, self.newer = self.newer, (now_ms, report.done)
        since_ms, done_then = self.older
        if report.state != "running" or report.total is None or report.done <= done_then or now_ms <= since_ms:
            return None
        left_ms = max(0, report.total - report.done) * (now_ms - since_ms) // (report.done - done_then)
        return min(left_ms, 2**53)


class Runs:
    """Each account's latest runs. The one that was heard longest ago makes way for a new one."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._by_creator: dict[str, dict[str, Run]] = {}
        for (stored,) in database.query("SELECT run FROM runs"):
            run = _decode(stored)
            self._by_creator.setdefault(run.creator, {})[run.id] = run
        self._paces: dict[tuple[str, str], _Pace] = {}
        self._unsaved: set[str] = set()
        self._saved = {creator: dict(runs) for creator, runs in self._by_creator.items()}
        self._saved_ms = 0

    def note(self, creator: str, report: ReportRun, now_ms: int) -> None:
        runs, key = self._by_creator.setdefault(creator, {}), (creator, report.id)
        last = runs.get(report.id)
        if last is not None and report.at_ms < last.at_ms:
            return
        if last is not None and report.done and report.done == report.total and not report.last_id:
            # This start found everything done, so it has nothing to add to what the earlier ones have said.
            report = replace(report, **{field: getattr(last, field) for field in _OF_ONE_START})
        goes_on = last is not None and not _has_ended(last, now_ms) and last.done <= report.done
        if not goes_on or key not in self._paces:
            self._paces[key] = _Pace((now_ms, report.done), (now_ms, report.done))
        runs[report.id] = Run(
            **asdict(replace(report, at_ms=min(report.at_ms, now_ms))),
            creator=creator,
            started_ms=last.started_ms if last else now_ms,
            heard_ms=now_ms,
            left_ms=self._paces[key].left_ms(report, now_ms),
        )
        self._unsaved.add(creator)
        if len(runs) > MOST_PER_ACCOUNT:
            oldest = min(runs.values(), key=lambda run: run.heard_ms)
            del runs[oldest.id]
            self._paces.pop((creator, oldest.id), None)

    def listed(self, query: ListRuns, account: str | None, now_ms: int) -> list[Run]:
        runs = (
            run
            for creator, of_creator in self._by_creator.items()
            if query.creator in (None, creator)
            for run in of_creator.values()
            if query.queue in (None, run.queue) and query.id in (None, run.id)
        )
        return [_as_shown(run, account, now_ms) for run in nlargest(query.limit, runs, lambda run: run.started_ms)]

    def save_if_due(self, now_ms: int) -> None:
        if self._unsaved and now_ms - self._saved_ms >= _SAVE_EVERY_MS:
            self._saved_ms = now_ms
            self.save()

    def save(self) -> None:
        write = Write()
        for creator in self._unsaved:
            runs, saved = self._by_creator[creator], self._saved.get(creator, {})
            for id in saved.keys() - runs.keys():
                write.execute("DELETE FROM runs WHERE name = ?", f"{creator} {id}")
            write.insert(
                schema.RUNS, [(f"{creator} {id}", encode(run)) for id, run in runs.items() if run is not saved.get(id)]
            )
            self._saved[creator] = dict(runs)
        if self._unsaved:
            self._unsaved.clear()
            self._database.write(write)


def _has_ended(run: Run, now_ms: int) -> bool:
    return run.state != "running" or now_ms - run.heard_ms > SILENT_MS


def _as_shown(run: Run, account: str | None, now_ms: int) -> Run:
    if run.state == "running" and _has_ended(run, now_ms):
        run = replace(run, silent=True, left_ms=None)
    return run if run.creator == account else replace(run, name=None, why="", failures=())
