"""Which reads a key may make. Which attachments it sees in them is for `visibility` to say."""

from typing import Any, Final, TypeVar

from msgspec.structs import replace

from piecework.engine.requests import STRANGERS
from piecework.protocol import queries as q
from piecework.protocol.errors import Refused
from piecework.protocol.fields import Right
from piecework.protocol.keys import short
from piecework.rules.market import Market

Q = TypeVar("Q", bound=q.Query[Any])

# These say something in an account's name, so even in a public market they need a member, and a key with this right.
_NEEDS: Final[dict[type, Right]] = {q.SendHeartbeat: "work", q.ReportRun: "post"}
# What a removed member may still ask: as it stands, or with this field set to its own address.
_HARMLESS: Final = (q.GetFate, q.ListQueues, q.GetNews, q.GetChanges, q.SendHeartbeat, q.ReportRun, q.CountTakers)
_OWN_FIELD: Final[dict[type, str]] = {
    **dict.fromkeys((q.ListWorkers, q.ListPresence, q.ListMembers, q.GetHistory, q.ListEvents), "address"),
    **dict.fromkeys((q.ListJobs, q.ListTasks, q.ListSchedules, q.ListRuns), "creator"),
    q.ListGrants: "account",
    q.GetReport: "party",
}


def member_of(market: Market, key: str | None, now_ms: int | None = None) -> str:
    """The member that a key acts for, or `STRANGERS`."""
    try:
        account = STRANGERS if key is None else market.account_of(key, now_ms)
    except Refused:
        return STRANGERS
    return account if market.is_member(account) else STRANGERS


def has_right(market: Market, key: str, *rights: Right) -> bool:
    """Whether it is an account's own key, or was granted any of these."""
    grant = market.grants.get(key)
    return grant is None or any(right in grant.can for right in rights)


def is_cut_off(market: Market, key: str | None) -> bool:
    """Whether a key that a worker was heard with has since lost the right to work."""
    grant = market.grants.get(key or "")
    return grant is not None and not (grant.is_live(market.now_ms) and "work" in grant.can)


class Access:
    """What the key whose token came with a request may read. Raises if that key was revoked or replaced, or expired."""

    __slots__ = ("_is_public", "_market", "account", "is_removed", "key")

    def __init__(self, market: Market, key: str | None, now_ms: int, *, is_public: bool) -> None:
        self._market, self.key, self._is_public = market, key, is_public
        self.account = key and market.account_of(key, now_ms)
        known = market.accounts.get(self.account or "")
        # A public market hides nothing from a removed member, since it could ask without a token.
        self.is_removed = known is not None and known.removed and not is_public

    def permitted(self, query: Q) -> Q:
        """`query`, narrowed to its own records for a removed member. Raises if the key may not ask it."""
        if isinstance(query, q.GetBalance) and query.address == self.account:
            return query
        right = _NEEDS.get(type(query))
        if right or not self._is_public:
            self._require_member()
        if right and not has_right(self._market, self.key or "", right):
            owner = self._market.who(self.account or "")
            raise Refused("not_allowed", f"key {short(self.key or '')} has no right to {right}. Ask {owner} for it.")
        return self._narrowed(query) if self.is_removed else query

    def _require_member(self) -> None:
        if self.account is None:
            raise Refused("unauthenticated", "reading needs a member's token, in the Authorization header.")
        if not self._market.is_member(self.account):
            way_out = f"Ask the operator to run: piecework invite {self.account}"
            raise Refused("not_allowed", f"{short(self.account)} is not a member. {way_out}")

    def _narrowed(self, query: Q) -> Q:
        if isinstance(query, _HARMLESS):
            return query
        if isinstance(query, q.Listing) and not query.keys:
            if query.ids or getattr(query, "worker", None) == self.account:
                return query
            if isinstance(query, q.ListJobs) and query.states == ("disputed",):
                # An arbiter can still vote. The service leaves out the disputes that are not its to judge.
                return query
        elif isinstance(query, q.GetHistory) and query.address is None:
            # The service checks whose job or task it is.
            return query
        elif isinstance(query, q.ListMembers) and query.name and self._market.names.get(query.name) != self.account:
            raise self.not_its_own("It has to name others by their addresses.")
        field = _OWN_FIELD.get(type(query))
        if field is None or getattr(query, field) not in (None, self.account):
            raise self.not_its_own()
        return replace(query, **{field: self.account})

    def not_its_own(self, way_out: str = "") -> Refused:
        who = self._market.who(self.account or "")
        why = f"the account {who} was removed from this market, and can read only its own records."
        return Refused("not_allowed", f"{why} {way_out}".strip())
