"""Logging the whole state when the rules have changed."""

from collections.abc import Iterator

from piecework import rules
from piecework.engine.clock import Clock
from piecework.engine.upgrade import upgrade_records
from piecework.engine.writer import Writer
from piecework.protocol.delta import Delta
from piecework.protocol.log import Snapshot
from piecework.rules.market import Market
from piecework.rules.versions import EARLIER_VERSIONS
from piecework.store.store import Store


def log_snapshot_if_rules_changed(store: Store, market: Market, writer: Writer, clock: Clock) -> None:
    """A snapshot that a crash cut short is logged again from its start."""
    last = store.log.entry(writer.position)
    if last is None or (last.rules == rules.VERSION and (last.snapshot is None or last.snapshot.is_last)):
        return
    # If it kept the time of the entry before it, witnesses would reject it as backdated.
    market.advance(clock.now_ms())
    writer.checkpointer.write_all()
    if last.rules in EARLIER_VERSIONS:
        upgrade_records(store, market, writer)
    part = 0
    for records in _numbered_records(store, market):
        writer.commit(Snapshot(part, False, records))
        part += 1
    writer.commit(Snapshot(part, True, market.standing_records()))


def _numbered_records(store: Store, market: Market) -> Iterator[Delta]:
    for jobs in store.jobs.scan():
        yield Delta(market.totals, jobs={job.id: job for job in jobs})
    for tasks in store.tasks.scan():
        yield Delta(market.totals, tasks={task.id: task for task in tasks})
