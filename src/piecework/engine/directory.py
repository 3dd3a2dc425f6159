"""Answers about keys, members and their schedules."""

from heapq import nsmallest

from piecework.engine.schedules import Schedules
from piecework.protocol import queries as q
from piecework.protocol import replies as r
from piecework.protocol.errors import Refused
from piecework.rules.market import Market


def identity(market: Market, key: str, now_ms: int) -> r.Identity:
    """Also for a key that no longer acts, so that its client can say why."""
    grant = market.grants.get(key)
    try:
        account = market.account_of(key, now_ms)
    except Refused as refusal:
        return r.Identity(key=key, account=grant.account if grant else key, ended=refusal.message)
    known = market.accounts.get(account)
    name, is_removed = (known.name, known.removed) if known else (None, False)
    return r.Identity(
        key=key, account=account, name=name, grant=grant, member=market.is_member(account), removed=is_removed
    )


def members(market: Market, query: q.ListMembers) -> r.Members:
    if query.name is not None:
        addresses = [market.names[query.name]] if query.name in market.names else []
    else:
        addresses = list(market.names.values() if query.named else market.accounts)
    found = (one for one in addresses if one > query.after and query.address in (None, one) and market.is_member(one))
    page = [market.accounts[address] for address in nsmallest(query.limit + 1, found)]
    listed = [r.Member(one.address, one.name, one.removed) for one in page[: query.limit]]
    return r.Members(members=listed, next=listed[-1].address if len(page) > len(listed) else None)


def schedules(market: Market, ticks: Schedules, query: q.ListSchedules, now_ms: int) -> r.Schedules:
    found = (key for key, one in market.schedules.items() if key > query.after and query.creator in (None, one.creator))
    keys = nsmallest(query.limit + 1, found)
    listed = [ticks.described(key, now_ms) for key in keys[: query.limit]]
    return r.Schedules(schedules=listed, next=keys[query.limit - 1] if len(keys) > len(listed) else None)
