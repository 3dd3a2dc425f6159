"""A round of bidding, from its opening to its close or its unwinding."""

from piecework.protocol.errors import Refused
from piecework.protocol.events import Event, Note
from piecework.protocol.instructions import (
    CancelBid,
    CloseBidding,
    FailedBids,
    OpenBidding,
    PlaceBid,
    ResetAcceptingBidsToCreated,
    WithdrawBid,
)
from piecework.protocol.limits import MAX_ROUNDS
from piecework.protocol.records import Bid, Job, Queue, Task, TaskState, Worker
from piecework.protocol.transactions import Outcome
from piecework.rules.guards import (
    require_creator,
    require_creator_until_due,
    require_in_time,
    require_passed,
    require_poster,
    require_unpaused,
    wrong_state,
)
from piecework.rules.market import Market
from piecework.rules.matching import require_match
from piecework.rules.settlement import bind, start, unbind, worker_of
from piecework.rules.workers import registered_worker, require_access, require_room


def open_bidding(market: Market, signer: str, order: OpenBidding) -> None:
    task = market.task(order.task)
    require_creator(market, task, signer)
    if task.state != "created":
        raise wrong_state(task, "created")
    queue = market.queue(task.queue)
    require_poster(market, queue, signer)
    require_unpaused(queue)
    if task.round == MAX_ROUNDS:
        raise Refused("wrong_state", f"task {task.id} has had its {MAX_ROUNDS} rounds. Close it and create another.")
    price, seats = order.price or task.price, order.seats or task.seats
    if seats < task.needed:
        raise Refused("invalid", f"task {task.id} needs {task.needed} more results, so at least that many seats.")
    escrow = seats * (price + queue.terms.job_rent)
    market.require_funds(signer, escrow, "the escrow for every seat's price and rent")

    if task.posted_by != market.acting_key:
        # Two keys have now paid for it, so its refunds can free the cap of neither.
        task.posted_by = None
    task.price = task.ceiling = price
    task.seats = seats
    task.round += 1
    task.called_off = False
    task.bids = ()
    task.escrow = escrow
    queue.bidding += escrow
    market.escrow("bidding_opened", queue, market.account(signer), escrow, 0, task.id)
    market.move_task(queue, task, "accepting_bids", signer, market.due_in(task.bidding_ms))


def place_bid(market: Market, signer: str, order: PlaceBid) -> Outcome:
    task = _bidding_task(market, order.task)
    queue = market.queue(task.queue)
    require_unpaused(queue)
    require_in_time(market, task, "bidding window")
    worker = registered_worker(market, queue, signer)
    require_access(market, queue, worker)
    require_match(market, task, signer, order.offers)
    if signer in task.delivered:
        raise Refused("already_delivered", f"{market.who(signer)} has submitted a result for task {task.id} already.")

    seated = _seat_of(task, signer)
    if seated is not None:
        _require_at_most(market, task, order.price, seated.price - 1)
        job = market.jobs[seated.job]
        job.reward = order.price
        market.rewrite(job)
        task.bids = tuple(bid for bid in task.bids if bid is not seated)
    else:
        job = _take_seat(market, queue, task, worker, order)
    task.bids += (Bid(worker.address, order.price, job.id),)
    market.changed.tasks[task.id] = task
    market.record(Event("bid", signer, job.id, order.price, 0, task.id))
    return Outcome(job.id)


def _take_seat(market: Market, queue: Queue, task: Task, worker: Worker, order: PlaceBid) -> Job:
    highest = max(reversed(task.bids), key=lambda bid: bid.price) if len(task.bids) == task.seats else None
    _require_at_most(market, task, order.price, task.ceiling if highest is None else highest.price - 1)
    require_room(market, queue, worker)

    if highest is not None:
        task.ceiling = highest.price
        _unseat(market, queue, task, highest, "outbid")
    job = Job(
        id=market.totals.last_job + 1,
        queue=queue.name,
        kind=task.kind,
        creator=task.creator,
        reward=order.price,
        timeout_ms=task.timeout_ms,
        review_ms=queue.terms.review_ms,
        max_retries=0,
        priority=0,
        not_before=0,
        created_ms=market.now_ms,
        payload_hash=task.payload_hash,
        task=task.id,
        heartbeat_ms=task.heartbeat_ms,
        needs=task.needs,
    )
    market.add_jobs(queue, [job])
    task.jobs += (job.id,)
    bind(queue, worker, [job], order)
    # While bidding lasts, the rent of a seat's job is counted with the other rents.
    queue.bidding -= queue.terms.job_rent
    return job


def withdraw_bid(market: Market, signer: str, order: WithdrawBid) -> None:
    task = _bidding_task(market, order.task)
    seated = _seat_of(task, signer)
    if seated is None:
        raise Refused("not_found", f"{market.who(signer)} has no seat in task {task.id}.")

    _unseat(market, market.queue(task.queue), task, seated, "bid_withdrawn")


def close_bidding(market: Market, signer: str, order: CloseBidding) -> None:
    task = _bidding_task(market, order.task)
    require_creator_until_due(market, task, signer, "bidding window")
    if len(task.bids) < task.needed:
        raise Refused(
            "too_few_bids", f"task {task.id} has {len(task.bids)} bids and needs {task.needed}. Wait, or cancel it."
        )

    queue = market.queue(task.queue)
    start(market, queue, jobs := [market.jobs[bid.job] for bid in task.bids])
    for job in jobs:
        market.tally(job).posted += 1
    _end_round(market, queue, task, sum([bid.price for bid in task.bids]))
    market.move_task(queue, task, "bidding_closed", signer)


def failed_bids(market: Market, signer: str, order: FailedBids) -> None:
    task = _bidding_task(market, order.task)
    require_passed(market, task, "bidding window")
    if len(task.bids) >= task.needed:
        raise Refused("wrong_state", f"task {task.id} has the {task.needed} bids that it needs. Close its bidding.")

    _unwind(market, task, "cancelled", signer)


def cancel_bid(market: Market, signer: str, order: CancelBid) -> None:
    task = _bidding_task(market, order.task)
    require_creator(market, task, signer)

    task.called_off = True
    _unwind(market, task, "cancelled", signer)


def reset_accepting_bids_to_created(market: Market, signer: str, order: ResetAcceptingBidsToCreated) -> None:
    task = _bidding_task(market, order.task)
    require_creator(market, task, signer)

    _unwind(market, task, "created", signer)


def _bidding_task(market: Market, id: int) -> Task:
    task = market.task(id)
    if task.state != "accepting_bids":
        raise wrong_state(task, "accepting_bids")
    return task


def _seat_of(task: Task, address: str) -> Bid | None:
    for bid in task.bids:
        if bid.worker == address:
            return bid
    return None


def _require_at_most(market: Market, task: Task, price: int, most: int) -> None:
    if price > most:
        raise Refused("bid_too_high", f"task {task.id} takes a bid of up to {market.show(most)} from you now.")


def _unseat(market: Market, queue: Queue, task: Task, bid: Bid, why: Note) -> None:
    job = market.jobs[bid.job]
    unbind(worker_of(market, queue, job), job)
    market.remove_job(queue, job)
    task.bids = tuple(other for other in task.bids if other is not bid)
    task.jobs = tuple(id for id in task.jobs if id != job.id)
    queue.bidding += queue.terms.job_rent
    market.record(Event(why, bid.worker, job.id, task=task.id))


def _unwind(market: Market, task: Task, state: TaskState, signer: str) -> None:
    queue = market.queue(task.queue)
    for bid in task.bids:
        job = market.jobs[bid.job]
        unbind(worker_of(market, queue, job), job)
        market.move_job(queue, job, "cancelled")
        market.record(Event("bid_cancelled", bid.worker, job.id, task=task.id))
    _end_round(market, queue, task, 0)
    task.bids = ()
    market.move_task(queue, task, state, signer)


def _end_round(market: Market, queue: Queue, task: Task, rewards: int) -> None:
    """Return the escrow, less `rewards` and the rent of the seats' jobs."""
    beyond_rent = task.escrow - len(task.bids) * queue.terms.job_rent
    queue.bidding -= beyond_rent
    task.escrow = 0
    market.refund("escrow_returned", queue, task, beyond_rent - rewards)
