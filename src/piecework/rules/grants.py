"""Which keys sign for an account: granting, revoking, and replacing the operator's or the node's."""

from piecework.protocol.errors import Refused
from piecework.protocol.instructions import Grant, Revoke, RotateKey
from piecework.protocol.keys import short
from piecework.protocol.limits import MAX_GRANTS, MAX_ROTATIONS
from piecework.protocol.records import KeyGrant, Rotation
from piecework.rules.guards import require_member, require_operator
from piecework.rules.market import Market
from piecework.rules.schedules import delete_schedule


def grant(market: Market, signer: str, order: Grant) -> None:
    require_member(market, signer)
    now_ms, known = market.now_ms, market.grants.get(order.key)
    if known is None or known.account != signer:
        _require_unused(market, order.key)
    if order.expires_ms is not None and order.expires_ms < now_ms:
        raise Refused("too_late", f"expires_ms is a time on the market's clock, which is at {now_ms} already.")
    # A dashboard's browser always gets `review`. Its command learns of the vault from the server, which could deny it.
    if market.genesis.vault is not None and {"review", "rule"} <= set(order.can):
        raise Refused("not_allowed", "in a market backed by a chain, no key gets both review and rule. Grant two keys.")
    forgotten = None
    if known is None and market.grants.count(signer) >= MAX_GRANTS:
        forgotten = next((one for one in market.grants.of(signer) if not one.is_live(now_ms)), None)
        if forgotten is None:
            raise Refused("at_capacity", f"{market.who(signer)} has granted {MAX_GRANTS:,} keys. Revoke one first.")

    if forgotten is not None:
        end_grant(market, forgotten)
        market.put("grants", forgotten.key, None)
    can = tuple(dict.fromkeys(order.can))
    granted = KeyGrant(order.key, signer, can, order.cap, order.per_ms, order.expires_ms, 0, now_ms, order.secret)
    if known is not None:
        # What the key has spent still counts, or a script that grants at each start would lift the cap each time.
        granted.spent = known.spent_at(now_ms)
        granted.period_ms = known.period_at(now_ms)
    market.put("grants", order.key, granted)


def revoke(market: Market, signer: str, order: Revoke) -> None:
    known = market.grants.get(order.key)
    if known is None or known.account != signer:
        raise Refused("not_found", f"{market.who(signer)} has not granted {short(order.key)}. See: piecework grants")

    end_grant(market, known)


def end_grant(market: Market, ended: KeyGrant) -> None:
    """The key's jobs and claims are the account's, and go on. Its schedules would go on spending, so they end."""
    ended.revoked, ended.secret = True, None
    market.put("grants", ended.key, ended)
    for schedule in market.schedules.of(ended.account):
        if schedule.posted_by == ended.key:
            delete_schedule(market, schedule)


def rotate_key(market: Market, operator: str, order: RotateKey) -> None:
    require_operator(market, operator)
    _require_unused(market, order.key)
    if len(market.rotations) >= MAX_ROTATIONS:
        raise Refused("at_capacity", f"this market's keys have been replaced {MAX_ROTATIONS} times, which is the most.")

    market.totals.rotations += (Rotation(order.role, order.key, market.now_ms),)
    # Whoever had the old key may have granted others with it.
    for known in market.grants.of(getattr(market.genesis, order.role)):
        end_grant(market, known)


def _require_unused(market: Market, key: str) -> None:
    if key in market.accounts or key in market.grants or any(one.key == key for one in market.rotations):
        raise Refused(
            "already_exists",
            f"{short(key)} has an account, or has signed for one. Make a new key with: piecework keygen",
        )
