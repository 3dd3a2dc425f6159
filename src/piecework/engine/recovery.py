"""Loading a market from its checkpoint and the `pending` table. No rule is run."""

from typing import Any

from piecework.engine.commit import Commit
from piecework.protocol.records import LIVE, Genesis
from piecework.rules.market import Market
from piecework.store.store import Store


def recover(store: Store, genesis: Genesis) -> tuple[Market, list[Commit]]:
    """The market, and the commits that its tables lack."""
    market = Market(genesis)
    if records := store.records():
        market.install(records)
    seen: dict[Any, Any] = {}
    shared = seen.setdefault
    for state in LIVE:
        for jobs in store.jobs.scan("state", state):
            for job in jobs:
                # Decoding gives every job its own copy of values that are nearly always the same.
                job.queue, job.kind = shared(job.queue, job.queue), shared(job.kind, job.kind)
                job.creator, job.reward = shared(job.creator, job.creator), shared(job.reward, job.reward)
                job.timeout_ms = shared(job.timeout_ms, job.timeout_ms)
                job.review_ms = shared(job.review_ms, job.review_ms)
                job.created_ms = shared(job.created_ms, job.created_ms)
                job.workers, job.exclude = shared(job.workers, job.workers), shared(job.exclude, job.exclude)
                market.jobs[job.id] = job
    for tasks in store.tasks.scan("activity", "live"):
        market.tasks.update((task.id, task) for task in tasks)

    unwritten = []
    for position, pending in store.pending():
        market.install(pending.delta)
        moment = store.log.moment(position)
        unwritten.append(
            Commit(position, moment.time_ms, pending.delta, moment.events, pending.transactions, pending.tallies)
        )
    if last := store.log.last():
        market.now_ms = last[1]
    market.book.rebuild(market.now_ms)
    return market, unwritten
