"""How a job binds a worker's stake, and how it ends in a payment, a slash or a refund.

A `lot` is a list of jobs with one queue, creator, worker and state, whose totals move once for all of them.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice

from piecework.protocol.costs import share, slash_for
from piecework.protocol.delta import worker_key
from piecework.protocol.events import Event
from piecework.protocol.instructions import ClaimJob, PlaceBid
from piecework.protocol.limits import MAX_INTEGER
from piecework.protocol.records import Job, Queue, Worker
from piecework.rules.market import Market, by_kind
from piecework.rules.pipelines import end_unfinished, note_completed
from piecework.rules.workers import room


def _parties(job: Job) -> tuple[str, str, str | None]:
    return job.queue, job.creator, job.worker


def plus(total: int, amount: int) -> int:
    """The same money can be earned over and over, so a running total stops at the largest integer."""
    total += amount
    return total if total < MAX_INTEGER else MAX_INTEGER


def worker_of(market: Market, queue: Queue, job: Job) -> Worker:
    key = worker_key(queue.name, job.worker or "")
    worker = market.changed.workers[key] = market.workers[key]
    return worker


def lots(market: Market, jobs: Iterable[Job]) -> Iterator[tuple[Queue, Worker, list[Job]]]:
    """Divide `jobs`, which are all in one state, into lots, keeping their order."""
    for (name, _, _), alike in groupby(jobs, _parties):
        queue, lot = market.queue(name), list(alike)
        yield queue, worker_of(market, queue, lot[0]), lot


def bind(queue: Queue, worker: Worker, jobs: Iterable[Job], order: ClaimJob | PlaceBid) -> list[Job]:
    """Take jobs while the worker has room: fix each one's slash, and count it as active and unsettled."""
    slots, spare_stake = room(queue, worker)
    address, holder, heartbeats = worker.address, order.holder, order.heartbeats
    # Submitted jobs pile up without limit, and the sum of their slashes has to stay an integer that can be stored.
    storable = MAX_INTEGER - worker.unsettled_slash
    bound, slashes, reward, slash = [], 0, 0, 0
    for job in islice(jobs, slots):
        if job.reward != reward:
            reward = job.reward
            slash = slash_for(worker.stake, reward, queue.terms)
        if slashes + slash > storable:
            slash = storable - slashes
        job.worker = address
        job.holder = holder
        job.heartbeats = heartbeats
        job.slash = slash
        bound.append(job)
        slashes += slash
        if slashes > spare_stake:
            break
    worker.active += len(bound)
    worker.active_slash += slashes
    worker.unsettled += len(bound)
    worker.unsettled_slash += slashes
    return bound


def start(market: Market, queue: Queue, jobs: list[Job]) -> None:
    """Start the clock on jobs that are bound to their workers."""
    market.transition(queue, jobs, "claimed")
    record, running_ms, now_ms, waited_ms = market.record, market.due_in(0), market.now_ms, 0
    for job in jobs:
        job.due_ms = running_ms + job.timeout_ms
        record(Event("claimed", job.worker or "", job.id, 0, 0, job.task))
        waited_ms += now_ms - (job.not_before if job.not_before > job.created_ms else job.created_ms)
    queue.claims += len(jobs)
    queue.waited_ms += waited_ms


def deactivate(worker: Worker, lot: list[Job]) -> None:
    worker.active -= len(lot)
    worker.active_slash -= sum([job.slash for job in lot])


def settle(worker: Worker, lot: list[Job]) -> None:
    worker.unsettled -= len(lot)
    worker.unsettled_slash -= sum([job.slash for job in lot])


def unbind(worker: Worker, job: Job) -> None:
    deactivate(worker, [job])
    settle(worker, [job])
    job.heartbeats = False
    job.extended_ms = 0


def _limited(lot: list[Job]) -> int:
    """How many of the jobs count towards a `newcomer_limit`."""
    return 0 if lot[0].worker == lot[0].creator else len([job for job in lot if job.newcomer_limit])


def count_undecided(market: Market, lot: list[Job]) -> None:
    if count := _limited(lot):
        market.relation(lot[0].creator, lot[0].worker or "").undecided += count


def decide(market: Market, worker: Worker, lot: list[Job], *, completed: bool) -> None:
    """Settle jobs that were submitted or disputed, which makes room under a `newcomer_limit`."""
    settle(worker, lot)
    if count := _limited(lot):
        relation = market.relation(lot[0].creator, worker.address)
        relation.undecided -= count
        relation.completed += count * completed
        market.admitted.add(worker.address)


def pay(market: Market, queue: Queue, worker: Worker, lot: list[Job], amounts: list[int]) -> None:
    """Pay each job's amount of the creator's escrow to the worker, less the operator's fee."""
    start = 0
    for alike in by_kind(lot):
        _pay_for_one_kind(market, queue, worker, alike, amounts[start : start + len(alike)])
        start += len(alike)


def _pay_for_one_kind(market: Market, queue: Queue, worker: Worker, lot: list[Job], amounts: list[int]) -> None:
    payee, fee_bps, fees = market.account(worker.address), queue.terms.fee_bps, 0
    for job, amount in zip(lot, amounts, strict=True):
        fee = fee_bps and share(amount, fee_bps)
        market.credit("paid", payee, amount - fee, job.id, job.task)
        if fee:
            market.release("fee", queue, market.genesis.operator, fee, job.id, job.task)
            fees += fee
    total = sum(amounts)
    market.account(lot[0].creator).escrowed -= total
    queue.vault -= total - fees
    worker.earned = plus(worker.earned, total - fees)
    queue.paid = plus(queue.paid, total)
    queue.payments += len(lot)
    tally = market.tally(lot[0])
    tally.spent = plus(tally.spent, total)
    tally.earned = plus(tally.earned, total - fees)
    tally.fees = plus(tally.fees, fees)


def complete(market: Market, queue: Queue, worker: Worker, lot: list[Job]) -> None:
    decide(market, worker, lot, completed=True)
    rewards = [job.reward for job in lot]
    pay(market, queue, worker, lot, rewards)
    if worker.address != lot[0].creator:
        worker.completed += len(lot)
        worker.lapse_pay = worker.lapse_pay and max(0, worker.lapse_pay - sum(rewards))
    market.transition(queue, lot, "completed")
    if market.book.dependents:
        note_completed(market, lot)


def take_slash(market: Market, queue: Queue, worker: Worker, job: Job, amount: int) -> int:
    """Take up to `amount` from the stake. It stays in the vault for the caller to release."""
    taken = min(amount, worker.stake)
    if taken:
        worker.stake -= taken
        queue.stakes -= taken
        worker.slashed = plus(worker.slashed, taken)
        queue.slashed = plus(queue.slashed, taken)
        queue.slashes += 1
        tally = market.tally(job)
        tally.slashes += 1
        tally.slashed = plus(tally.slashed, taken)
        wallet = market.account(worker.address).wallet
        market.record(Event("slashed", worker.address, job.id, taken, wallet, job.task))
    return taken


def compensate(market: Market, queue: Queue, job: Job, amount: int) -> None:
    """Give the job's creator its part of a slash."""
    if amount:
        market.release("slash_award", queue, job.creator, amount, job.id, job.task)
        tally = market.tally(job)
        tally.compensation = plus(tally.compensation, amount)


def expire(market: Market, queue: Queue, job: Job) -> None:
    market.refund("expired", queue, job, job.reward)
    end_unfinished(market, queue, job, "expired")
