"""Members' names: showing them, and finding an account from what someone typed."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from piecework.dashboard.page_request import PageRequest
from piecework.protocol.errors import Refused
from piecework.protocol.keys import public_key, short
from piecework.protocol.queries import GetLedger

_SHORT: Final = re.compile(r"(\w{4})(?:…|\.\.\.?)(\w{4})")


def names_for(request: PageRequest) -> Callable[[str], str | None]:
    """Looks up one name at a time, since `ListMembers` would read them all for each page. It tells the same."""
    accounts, is_removed = request.service.engine.market.accounts, request.service.access(request.key).is_removed

    def name_of(address: str) -> str | None:
        account = accounts.get(address)
        return None if account is None or (is_removed and address != request.me) else account.name

    return name_of


async def address_of(request: PageRequest, text: str) -> str | None:
    """The account that `text` stands for: its address, its name, or what a page shows in their place."""
    with suppress(Refused):
        public_key(text[:45])
        return text
    market = request.service.engine.market
    if (named := market.names.get(text.lower())) and names_for(request)(named):
        return named
    if found := _SHORT.fullmatch(text):
        accounts = (await request.read(GetLedger())).accounts
        alike = [account.address for account in accounts if short(account.address) == "…".join(found.groups())]
        if len(alike) > 1:
            raise Refused("invalid", f"{len(alike)} accounts are shown as {text}. Give the whole address.")
        return next(iter(alike), None)
    roles = {"you": request.me, "me": request.me, "operator": market.genesis.operator, "node": market.genesis.node}
    return roles.get(text.lower())
