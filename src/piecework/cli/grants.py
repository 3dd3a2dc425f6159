"""`piecework grant`, `revoke` and `grants`."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, get_args

from cyclopts import Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Duration, Json
from piecework.cli.options import Amount, Future, Member
from piecework.cli.output import counted, print_fields, print_json_array, print_table, say
from piecework.cli.views import show_time
from piecework.local.home import address_of
from piecework.protocol.errors import Refused, UsageError
from piecework.protocol.fields import Right
from piecework.protocol.json_form import to_json
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import ListGrants, ListJobs
from piecework.protocol.records import KeyGrant
from piecework.protocol.units import Token, show_duration

if TYPE_CHECKING:
    from piecework.client.blocking import Market

Granted = Annotated[str, Parameter(name="KEY", help="The key's address, or its name on this machine.")]


def grant(
    grantee: Granted,
    /,
    *,
    can: Annotated[str, Parameter(metavar="RIGHTS")],
    cap: Amount | None = None,
    per: Duration | None = None,
    expires: Future | None = None,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Let a new key act for your account. No granted key can transfer, burn, withdraw or grant.

    Granting a key again replaces its rights and limits, and keeps the count of what it has spent.

    Args:
        can: Any of post, review, work, rule and read, with commas between.
        cap: The most that it may take from the wallet, for rewards, rents, bonds and stake. Default: no limit.
        per: Count the cap afresh in each period of this length, such as 1d.
        expires: End the grant after this long, such as 7d, or at this time. Default: never.
    """
    rights = [right.strip() for right in can.split(",")]
    if not set(rights) <= set(get_args(Right)):
        raise UsageError(f"--can takes any of {','.join(get_args(Right))}, with commas between, not {can!r}.")
    if per is not None and cap is None:
        raise UsageError("--per needs --cap, which says how much the key may spend in each period.")
    address = address_of(grantee)
    with client.connect() as market:
        market.grant(address, can=rights, cap=cap, per=per, expires=expires)
        listed, names = market.read(ListGrants()), market.names
    made = next(one for one in listed.grants if one.key == address)
    fields = {"key": names.full(address), "acts for": names.full(made.account)}
    print_fields(fields | grant_fields(made, market.token, listed.now_ms))
    if cap is None and "post" in rights:
        say("It can spend the whole wallet on jobs. To limit that, grant it again with --cap.")
    if cap is None and "work" in rights and "post" not in rights:
        say("It works on your stake, and cannot stake by itself. If you have none: piecework stake register 20")


def revoke(grantee: Granted, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """End a key's grant at once. Its jobs stay your account's, and its schedules are removed."""
    address = address_of(grantee)
    with client.connect() as market:
        # A key may revoke itself, and can read no names afterwards.
        who = market.names.full(address)
        schedules = []
        # Nothing may stand in the way of cutting off a key.
        with suppress(Refused):
            schedules = [one.schedule.name for one in market.schedules() if one.schedule.posted_by == address]
        market.revoke(address)
        say(f"Revoked {who}.")
        if schedules:
            say(f"Its schedules are removed, and what was left of their budgets is back: {', '.join(schedules)}")
        if address != market.address:
            _warn_of_claims(market)


def _warn_of_claims(market: "Market") -> None:
    """The node gives back only jobs whose holder sent heartbeats, since of no other can it tell the key."""
    pages = market.pages(ListJobs(worker=market.account, states=("claimed",), limit=MAX_PAGE))
    if held := sum(not job.heartbeats for page in pages for job in page.jobs):
        say(
            f"Your account holds {counted(held, 'job')} claimed by hand or with no heartbeats. Give back any that this "
            "key claimed with `piecework job fail`, or you are slashed at the deadline. "
            f"See: piecework job list --worker {market.account} --state claimed"
        )


def grants(
    account: Member | None = None,
    /,
    *,
    every: Annotated[bool, Parameter(name="--all")] = False,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """List the keys that your account, or another, has granted, and how much of each cap is left.

    Args:
        every: Also those that were revoked or have expired.
    """
    with client.connect() as market:
        listed = market.read(ListGrants(account and market.address_of(account)))
        names, token, now_ms = market.names, market.token, listed.now_ms
    found = [one for one in listed.grants if every or one.is_live(now_ms)]
    if json:
        print_json_array(grant_json(one, token, now_ms) for one in found)
    elif found:
        rows = [(names.full(one.key), *grant_fields(one, token, now_ms).values()) for one in found]
        print_table(("key", *grant_fields(found[0], token, now_ms)), rows)
    else:
        say("No key is granted. See: piecework grant --help")


def grant_fields(grant: KeyGrant, token: Token, now_ms: int) -> dict[str, object]:
    cap, left = None, grant.left_at(now_ms)
    if grant.cap is not None:
        cap = token.show(grant.cap) + (f" per {show_duration(grant.per_ms)}" if grant.per_ms else " in all")
    expires = show_time(grant.expires_ms) if grant.expires_ms else "never"
    return {
        "can": ",".join(grant.can),
        "cap": cap or "none",
        "cap left": None if left is None else token.show(left),
        "expires": "revoked" if grant.revoked else expires if grant.is_live(now_ms) else "expired",
    }


def grant_json(grant: KeyGrant, token: Token, now_ms: int) -> dict[str, Any]:
    """The record counts what was spent in the last period in which anything was, and this in the present one."""
    fields, left = to_json(grant, token.to_text), grant.left_at(now_ms)
    return {name: value for name, value in fields.items() if name != "secret"} | {
        "spent": token.to_text(grant.spent_at(now_ms)),
        "period_ms": grant.period_at(now_ms),
        "left": None if left is None else token.to_text(left),
        "live": grant.is_live(now_ms),
    }
