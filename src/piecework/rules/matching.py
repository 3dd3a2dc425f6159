"""Who may take which work."""

from piecework.protocol.errors import Refused
from piecework.protocol.instructions import SetBlock
from piecework.protocol.keys import short
from piecework.protocol.limits import MAX_BLOCKED
from piecework.rules.guards import require_member
from piecework.rules.market import Market


def set_block(market: Market, creator: str, order: SetBlock) -> None:
    require_member(market, creator)
    if not market.is_member(order.worker):
        raise Refused("not_found", f"{order.worker} is not a member, so nothing was changed. Check the address.")
    blocked = market.blocked.get(creator, ())
    if order.blocked == (order.worker in blocked):
        return
    if order.blocked and len(blocked) >= MAX_BLOCKED:
        raise Refused("at_capacity", f"{short(creator)} has blocked {MAX_BLOCKED:,} accounts. Unblock one first.")

    relation = market.relation(creator, order.worker)
    relation.blocked = order.blocked
    market.index_block(relation)
