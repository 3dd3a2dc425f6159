"""Between accounts' addresses and their names: those that the operator gave to members, and those of local keys."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Final

from piecework.local.home import KeyFileError, key_names, load_key
from piecework.protocol.errors import Refused
from piecework.protocol.keys import public_key, short
from piecework.protocol.paging import pages
from piecework.protocol.queries import ListMembers

if TYPE_CHECKING:
    from piecework.client.connection import Connection

_FRESH_S: Final = 60.0


class Names:
    """`address_of` always asks the market, since money follows its answer. Showing a name uses what `load` has read."""

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._by_address: dict[str, str] = {}
        self._fresh_until = 0.0

    async def address_of(self, who: str) -> str:
        """The account that an address, a member's name or a local key's name stands for."""
        if not isinstance(who, str):
            raise TypeError(f"an account is an address or a name, not {who!r}.")
        with suppress(Refused):
            public_key(who)
            return who
        is_local = who in key_names()
        member = await self._member_named(who, is_optional=is_local)
        local = (await self._connection.identity_of(load_key(who))).account if is_local else None
        if member and local and member != local:
            raise Refused(
                "invalid", f"{who!r} is the member {member}, and also the local key {local}. Give an address."
            )
        if account := member or local:
            return account
        raise Refused(
            "invalid",
            f"{who!r} is neither an address nor the name of a member or of a key here. "
            "See: piecework member list, or piecework keys",
        )

    async def addresses_of(self, whom: Iterable[str], option: str) -> tuple[str, ...]:
        if isinstance(whom, str):
            raise TypeError(f"{option} takes a list. Write: {option}=[{whom!r}]")
        return tuple(dict.fromkeys([await self.address_of(who) for who in whom]))

    def _roles(self) -> dict[str, str]:
        """No member can be given these names."""
        genesis = self._connection.genesis
        return {"node": genesis.node, "operator": genesis.operator}

    async def _member_named(self, name: str, *, is_optional: bool) -> str | None:
        """Unless `is_optional`, a key that may not list members is told so, and not that the name is unknown."""
        if role := self._roles().get(name):
            return role
        try:
            members = (await self._connection.read(ListMembers(name=name))).members
        except Refused as refusal:
            if refusal.code == "not_allowed" and not is_optional:
                raise
            # A name can also be malformed, or the server too old to know names.
            return None
        return members[0].address if members else None

    async def load(self) -> None:
        """Read the names for `brief` and `full`, unless that was done in the last minute. A refusal is not raised."""
        if time.monotonic() < self._fresh_until:
            return
        members = {address: role for role, address in self._roles().items()}
        with suppress(Refused):
            async for page in pages(self._connection.read, ListMembers(named=True)):
                members |= {member.address: member.name for member in page.members if member.name}
        local, taken = dict[str, str](), set(members.values())
        for name in set(key_names()) - taken:
            # A damaged key is reported when it is used, and is no reason to show nothing.
            with suppress(KeyFileError):
                address = load_key(name).address
                local[address] = min(name, local.get(address, name))
        self._by_address, self._fresh_until = local | members, time.monotonic() + _FRESH_S

    def name_of(self, address: str | None) -> str | None:
        return self._by_address.get(address or "")

    def brief(self, address: str) -> str:
        """`ann`, or `4Ek3…YiMs` for an account with no name."""
        return self.name_of(address) or short(address)

    def full(self, address: str) -> str:
        """The whole address, for copying, and the name if there is one."""
        return f"{address} ({name})" if (name := self.name_of(address)) else address

    async def show(self, address: str) -> str:
        """`load`, and then `brief`."""
        await self.load()
        return self.brief(address)
