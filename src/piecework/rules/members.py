"""Members' names, their removal, and what they publish."""

from msgspec.structs import asdict

from piecework.protocol.delta import owned_key, worker_key
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import NameMember, PublishKind, RemoveMember, UnpublishKind
from piecework.protocol.limits import MAX_PUBLISHED_KINDS
from piecework.protocol.records import PublishedKind
from piecework.rules.guards import require_member, require_operator, require_own_key
from piecework.rules.market import Market
from piecework.rules.schedules import delete_schedule


def name_member(market: Market, operator: str, order: NameMember) -> None:
    require_operator(market, operator)
    _require_known(market, order.member)
    taken = {"operator": market.genesis.operator, "node": market.genesis.node}
    holder = order.name and (taken.get(order.name) or market.names.get(order.name))
    if holder and holder != order.member:
        raise Refused("already_exists", f"{order.name} is the name of {holder}. Choose another.")

    account = market.account(order.member)
    market.index_name(account, order.name)
    account.name = order.name


def remove_member(market: Market, operator: str, order: RemoveMember) -> None:
    require_operator(market, operator)
    _require_known(market, order.member)
    if order.member in (market.genesis.operator, market.genesis.node):
        raise Refused("not_allowed", "the operator and the node cannot be removed. See: piecework rotate")

    set_removed(market, order.member, removed=True)
    for schedule in market.schedules.of(order.member):
        delete_schedule(market, schedule)
    for published in market.kinds.of(order.member):
        market.put("kinds", owned_key(order.member, published.kind), None)


def set_removed(market: Market, member: str, *, removed: bool) -> None:
    market.account(member).removed = removed
    for queue in market.queues:
        worker = market.workers.get(key := worker_key(queue, member))
        if worker is not None and worker.removed != removed:
            worker.removed = removed
            market.changed.workers[key] = worker


def _require_known(market: Market, member: str) -> None:
    require_own_key(market, member)
    if not market.is_member(member):
        raise Refused("not_found", f"{member} is not a member, so nothing was changed. See: piecework member list")


def publish_kind(market: Market, signer: str, order: PublishKind) -> None:
    require_member(market, signer)
    key = owned_key(signer, order.kind)
    if key not in market.kinds and market.kinds.count(signer) >= MAX_PUBLISHED_KINDS:
        raise Refused("at_capacity", f"a member can publish {MAX_PUBLISHED_KINDS} kinds. Unpublish one first.")

    market.put("kinds", key, PublishedKind(signer, **asdict(order), published_ms=market.now_ms))


def unpublish_kind(market: Market, signer: str, order: UnpublishKind) -> None:
    key = owned_key(signer, order.kind)
    if key not in market.kinds:
        raise Refused("not_found", f"{market.who(signer)} has not published {order.kind}. See: piecework kinds")

    market.put("kinds", key, None)
