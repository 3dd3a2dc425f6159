"""What a granted key may still spend, and counting its spending and its refunds against that."""

from typing import TYPE_CHECKING

from piecework.protocol.errors import Refused
from piecework.protocol.keys import short
from piecework.protocol.limits import MAX_INTEGER
from piecework.protocol.records import Job, Task
from piecework.protocol.units import show_duration

if TYPE_CHECKING:
    from piecework.rules.market import Market


def cap_left(market: "Market") -> int | None:
    """What the signing key may still spend, or None for no limit."""
    return None if market.acting is None else market.acting.left_at(market.now_ms)


def require_cap(market: "Market", amount: int, purpose: str, pending: int = 0) -> None:
    """`pending` has been spent and not yet charged."""
    grant, left = market.acting, cap_left(market)
    if grant is None or left is None or amount <= left - pending:
        return
    way_out = f"Ask {market.who(grant.account)} to raise it."
    if grant.per_ms is not None:
        wait_ms = grant.period_at(market.now_ms) + grant.per_ms - market.now_ms
        way_out += f" It starts afresh in {show_duration(wait_ms)}."
    raise Refused(
        "insufficient_funds",
        f"{purpose} needs {market.show(amount)}, but key {short(grant.key)} has {market.show(left - pending)} left of "
        f"its cap of {market.show(grant.cap or 0)}.\n{way_out}",
    )


def charge(market: "Market", amount: int) -> None:
    """Count spending against the cap of the signing key, if it is a granted one."""
    if amount and (grant := market.acting) is not None:
        grant.spent = min(MAX_INTEGER, grant.spent_at(market.now_ms) + amount)
        grant.period_ms = grant.period_at(market.now_ms)
        market.changed.grants[grant.key] = grant


def free_cap(market: "Market", work: Job | Task, amount: int) -> None:
    """Give a refund back to the key that was charged for it, if that was in the key's present period."""
    if isinstance(work, Job):
        if work.schedule is not None:
            return
        work = market.tasks[work.task] if work.task else work
    grant = market.grants.get(work.posted_by or "")
    if grant is not None and grant.account == work.creator and work.created_ms >= grant.period_ms:
        grant.spent = max(0, grant.spent - amount)
        market.changed.grants[grant.key] = grant
