"""The market's clock, its queues and who may work in them."""

from typing import get_args

from piecework.protocol.errors import Refused
from piecework.protocol.instructions import CreateQueue, PauseQueue, Resume, SetAccess
from piecework.protocol.records import JobState, Queue, TaskState, Terms
from piecework.rules.guards import require_accounts, require_node, require_operator, require_own_key
from piecework.rules.market import Market
from piecework.rules.members import set_removed
from piecework.rules.workers import worker_record


def resume(market: Market, node: str, order: Resume) -> None:
    require_node(market, node)
    longest = market.now_ms - market.totals.resumed_ms
    if order.down_ms > longest:
        raise Refused("invalid", f"the market cannot have been down for over {longest} ms since it last resumed.")

    market.totals.outage_ms += order.down_ms
    market.totals.resumed_ms = market.now_ms


def create_queue(market: Market, operator: str, order: CreateQueue) -> None:
    require_operator(market, operator)
    if order.queue in market.queues:
        raise Refused("already_exists", f"queue {order.queue} exists, and its terms cannot change. Use another name.")
    require_accounts(market, *order.arbiters)
    for arbiter in order.arbiters:
        require_own_key(market, arbiter)

    one_token = 10**market.genesis.token.decimals
    terms = {name: getattr(order, name) for name in Terms.__struct_fields__}
    defaults = {
        "arbiter_threshold": len(order.arbiters) // 2 + 1,
        "min_stake": 10 * one_token,
        "job_rent": 2 * one_token // 1000,
    }
    terms |= {name: default for name, default in defaults.items() if terms[name] is None}
    market.queues[order.queue] = market.changed.queues[order.queue] = Queue(
        order.queue, Terms(**terms), dict.fromkeys(get_args(JobState), 0), dict.fromkeys(get_args(TaskState), 0)
    )
    for arbiter in order.arbiters:
        market.account(arbiter).member = True


def pause_queue(market: Market, operator: str, order: PauseQueue) -> None:
    require_operator(market, operator)

    market.queue(order.queue).paused = order.paused


def set_access(market: Market, operator: str, order: SetAccess) -> None:
    require_operator(market, operator)
    queue = market.queue(order.queue)
    require_own_key(market, order.worker)
    if order.allowed:
        require_accounts(market, order.worker)

    worker = worker_record(market, queue, order.worker)
    worker.allowed, worker.barred = order.allowed, order.posting and not order.allowed
    if order.allowed:
        market.account(order.worker).member = True
        set_removed(market, order.worker, removed=False)
