"""Workers and their stakes."""

from piecework.protocol.delta import worker_key
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import AddStake, DeregisterWorker, RegisterWorker, UpdateWorker, WithdrawStake
from piecework.protocol.records import Queue, Worker
from piecework.rules import caps
from piecework.rules.guards import no_access, require_party
from piecework.rules.market import Market


def register_worker(market: Market, signer: str, order: RegisterWorker) -> None:
    queue = market.queue(order.queue)
    require_party(market, queue, signer)
    known = market.workers.get(worker_key(queue.name, signer))
    require_access(market, queue, known or Worker(queue.name, signer))
    if known is not None and known.registered:
        raise Refused("already_exists", f"{market.who(signer)} is registered in queue {queue.name} already.")
    if order.stake < queue.terms.min_stake:
        least = market.show(queue.terms.min_stake)
        raise Refused("stake_too_low", f"queue {queue.name} asks a stake of {least}, not {market.show(order.stake)}.")
    market.require_funds(signer, order.stake, "the stake")

    worker = worker_record(market, queue, signer)
    worker.registered = True
    worker.max_active = order.max_active
    _stake(market, queue, worker, order.stake)


def update_worker(market: Market, signer: str, order: UpdateWorker) -> None:
    worker = registered_worker(market, market.queue(order.queue), signer)

    worker.max_active = max(worker.max_active, order.max_active) if order.only_raise else order.max_active


def add_stake(market: Market, signer: str, order: AddStake) -> None:
    queue = market.queue(order.queue)
    worker = registered_worker(market, queue, signer)
    market.require_funds(signer, order.amount, "the stake")

    _stake(market, queue, worker, order.amount)


def withdraw_stake(market: Market, signer: str, order: WithdrawStake) -> None:
    queue = market.queue(order.queue)
    worker = registered_worker(market, queue, signer)
    if order.amount > worker.stake:
        raise Refused("insufficient_funds", f"the stake is {market.show(worker.stake)}, which is less than that.")
    if worker.stake - order.amount < worker.unsettled_slash:
        spare = market.show(max(0, worker.stake - worker.unsettled_slash))
        raise Refused(
            "stake_in_use", f"{worker.unsettled} unsettled jobs need part of the stake. You can withdraw {spare} now."
        )

    _unstake(market, queue, worker, order.amount)


def deregister_worker(market: Market, signer: str, order: DeregisterWorker) -> None:
    queue = market.queue(order.queue)
    worker = registered_worker(market, queue, signer)
    if worker.unsettled:
        raise Refused(
            "stake_in_use",
            f"{worker.unsettled} jobs or bids are unsettled. Leave once they are paid, given back or ruled on.",
        )

    worker.registered = False
    _unstake(market, queue, worker, worker.stake)


def worker_record(market: Market, queue: Queue, address: str) -> Worker:
    """The record of `address` in `queue`, which is made if it has none: for effects, not for guards."""
    key = worker_key(queue.name, address)
    worker = market.workers.get(key)
    if worker is None:
        worker = market.workers[key] = Worker(queue.name, address)
    market.changed.workers[key] = worker
    return worker


def registered_worker(market: Market, queue: Queue, address: str) -> Worker:
    known = market.workers.get(worker_key(queue.name, address))
    if known is None or not known.registered:
        raise Refused(
            "not_registered",
            f"{market.who(address)} has no stake in queue {queue.name}. `piecework worker` registers by itself.",
        )
    return worker_record(market, queue, address)


def has_access(queue: Queue, worker: Worker) -> bool:
    return not worker.removed and (not queue.terms.invite_only if worker.allowed is None else worker.allowed)


def may_work(queue: Queue, worker: Worker) -> bool:
    return worker.registered and has_access(queue, worker)


def require_access(market: Market, queue: Queue, worker: Worker) -> None:
    if not has_access(queue, worker):
        raise no_access(market, queue, worker.address)


def room(queue: Queue, worker: Worker) -> tuple[int, int]:
    """The worker's free slots, and its free stake less `min_stake`. A job needs a slot, and that to be 0 or more."""
    return worker.max_active - worker.active, worker.free_stake - queue.terms.min_stake


def require_room(market: Market, queue: Queue, worker: Worker) -> None:
    slots, spare_stake = room(queue, worker)
    if slots <= 0:
        raise Refused(
            "at_capacity",
            f"{market.who(worker.address)} holds {worker.active} jobs and its limit is {worker.max_active}. "
            "Finish one, or raise max_active.",
        )
    if spare_stake >= 0:
        return
    missing = market.genesis.token.to_text(-spare_stake)
    raise Refused(
        "stake_too_low",
        f"{market.who(worker.address)} has a free stake of {market.show(max(0, worker.free_stake))}, "
        f"and queue {queue.name} asks {market.show(queue.terms.min_stake)}. Finish a job, or run: "
        f"piecework stake add {missing} --queue {queue.name}",
    )


def _stake(market: Market, queue: Queue, worker: Worker, amount: int) -> None:
    market.debit("staked", market.account(worker.address), amount, detail=queue.name)
    caps.charge(market, amount)
    worker.stake += amount
    queue.stakes += amount
    queue.vault += amount


def _unstake(market: Market, queue: Queue, worker: Worker, amount: int) -> None:
    worker.stake -= amount
    queue.stakes -= amount
    queue.vault -= amount
    market.credit("unstaked", market.account(worker.address), amount, detail=queue.name)
