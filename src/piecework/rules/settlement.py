"""How a job binds a worker's stake, and how it ends in a payment, a slash or a refund."""

from piecework.protocol.delta import worker_key
from piecework.protocol.events import Event
from piecework.protocol.limits import MAX_INTEGER
from piecework.protocol.records import Job, Queue, Worker
from piecework.rules.market import Market


def share(amount: int, bps: int) -> int:
    return amount * bps // 10_000


def _tally(total: int, amount: int) -> int:
    """The same money can be earned over and over, so a running total stops at the largest integer."""
    total += amount
    return total if total < MAX_INTEGER else MAX_INTEGER


def worker_of(market: Market, queue: Queue, job: Job) -> Worker:
    key = worker_key(queue.name, job.worker or "")
    worker = market.changed.workers[key] = market.workers[key]
    return worker


def bind(queue: Queue, worker: Worker, job: Job, holder: str | None) -> None:
    """Fix the job's slash, and count it as active and unsettled."""
    terms = queue.terms
    slash = worker.stake * terms.slash_rate_bps // 10_000
    if terms.slash_cap_bps is not None and (cap := job.reward * terms.slash_cap_bps // 10_000) < slash:
        slash = cap
    # Submitted jobs pile up without limit, and the sum of their slashes has to stay an integer that can be stored.
    if worker.unsettled_slash + slash > MAX_INTEGER:
        slash = MAX_INTEGER - worker.unsettled_slash
    job.worker = worker.address
    job.holder = holder
    job.slash = slash
    worker.active += 1
    worker.active_slash += slash
    worker.unsettled += 1
    worker.unsettled_slash += slash


def start(market: Market, queue: Queue, worker: Worker, job: Job) -> None:
    """Start the clock on a job that is bound to its worker."""
    market.move_job(queue, job, "claimed", market.due_in(job.timeout_ms))
    market.record(Event("claimed", worker.address, job.id, 0, 0, job.task))
    queue.claims += 1
    queue.waited_ms += market.now_ms - (job.not_before if job.not_before > job.created_ms else job.created_ms)


def deactivate(worker: Worker, job: Job) -> None:
    worker.active -= 1
    worker.active_slash -= job.slash


def settle(worker: Worker, job: Job) -> None:
    worker.unsettled -= 1
    worker.unsettled_slash -= job.slash


def unbind(worker: Worker, job: Job) -> None:
    deactivate(worker, job)
    settle(worker, job)


def pay(market: Market, queue: Queue, worker: Worker, job: Job, amount: int) -> None:
    """Pay `amount` of the creator's escrow to the worker, less the operator's fee."""
    fee = amount * queue.terms.fee_bps // 10_000
    market.account(job.creator).escrowed -= amount
    queue.vault -= amount - fee
    market.credit("paid", market.account(worker.address), amount - fee, job.id, job.task)
    if fee:
        market.release("fee", queue, market.genesis.operator, fee, job.id, job.task)
    worker.earned = _tally(worker.earned, amount - fee)
    queue.paid = _tally(queue.paid, amount)
    queue.payments += 1


def complete(market: Market, queue: Queue, job: Job) -> None:
    worker = worker_of(market, queue, job)
    settle(worker, job)
    pay(market, queue, worker, job, job.reward)
    if job.worker != job.creator:
        worker.completed += 1
    market.move_job(queue, job, "completed")


def take_slash(market: Market, queue: Queue, worker: Worker, job: Job, amount: int) -> int:
    """Take up to `amount` from the stake. It stays in the vault for the caller to release."""
    taken = min(amount, worker.stake)
    if taken:
        worker.stake -= taken
        queue.stakes -= taken
        worker.slashed = _tally(worker.slashed, taken)
        queue.slashed = _tally(queue.slashed, taken)
        queue.slashes += 1
        wallet = market.account(worker.address).wallet
        market.record(Event("slashed", worker.address, job.id, taken, wallet, job.task))
    return taken


def expire(market: Market, queue: Queue, job: Job) -> None:
    market.refund("expired", queue, job.creator, job.reward, job.id, job.task)
    market.move_job(queue, job, "expired")
