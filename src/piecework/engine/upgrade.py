"""Giving the records of an earlier release what it did not store."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from piecework import rules
from piecework.engine.writer import Writer
from piecework.protocol.delta import Delta
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.records import Genesis
from piecework.protocol.transactions import read_message
from piecework.rules.market import Market
from piecework.rules.versions import read_logged, with_history_of
from piecework.store.database import Write, chunks
from piecework.store.log import RARE_EVENTS, decode_entry, event_subjects, index_subjects
from piecework.store.schema import CLOSED_JOBS, CLOSED_TASKS
from piecework.store.store import Store
from piecework.store.tallies import Timed

log = logging.getLogger("piecework.engine")


def upgrade_records(store: Store, market: Market, writer: Writer) -> None:
    """Closed jobs are only in the log, so it is run again. After a crash this can be repeated.

    The tables have to be up to date.
    """
    log.info("upgrading the market: reading the %d entries of its log once", writer.position)
    replayed = _replay(store, market.genesis)
    store.raise_format()
    for ids in chunks([id for id, job in replayed.jobs.items() if job.failed_by]):
        jobs = {job.id: with_history_of(replayed.jobs[job.id], job) for job in writer.loader.jobs(ids)}
        market.jobs.update({id: job for id, job in jobs.items() if id in market.jobs})
        store.checkpoint(writer.position, Delta(market.totals, jobs={**jobs}), [], Write())
    _complete(market.accounts, replayed.accounts)
    _complete(market.queues, replayed.queues)
    _complete(market.workers, replayed.workers)
    store.checkpoint(writer.position, market.standing_records(), [], Write())
    store.database.flush()
    market.book.rebuild(market.now_ms)


def _complete(records: dict[str, Any], replayed: Mapping[str, Any]) -> None:
    records.update({name: with_history_of(replayed.get(name), record) for name, record in records.items()})


def _replay(store: Store, genesis: Genesis) -> Market:
    """Also stores what reports, the lists of closed work, and those of losses and rulings are read from."""
    market, position, write = Market(genesis), 0, Write()
    store.tallies.clear(write)
    for table in (CLOSED_JOBS, CLOSED_TASKS):
        write.execute(f"DELETE FROM {table.name}")
    for about in dict.fromkeys(RARE_EVENTS.values()):
        write.execute("DELETE FROM subjects WHERE subject > ? AND subject < ?", f"{about} ", f"{about} ~")
    store.database.write(write)
    while page := store.log.page(position, MAX_PAGE):
        write, tallies, subjects = Write(), list[Timed](), defaultdict[str, list[int]](list)
        for stored in page:
            entry, position = decode_entry(stored.body), stored.position
            market.advance(entry.time_ms)
            for logged in entry.transactions:
                message = read_message(logged.message)
                rules.apply(market, message.signer, read_logged(entry.rules, logged.message, message))
            effects = market.take_effects()
            market.take_openings()
            store.keep_closed(write, effects.closed_jobs, effects.closed_tasks, entry.time_ms)
            if effects.tallies:
                tallies.append((entry.time_ms, effects.tallies))
            for subject in event_subjects(effects.events):
                subjects[subject].append(position)
        store.tallies.append(write, tallies)
        index_subjects(write, subjects)
        store.database.write(write)
    return market
