"""What a worker or an arbiter needs of a granted key."""

import asyncio
from typing import Final

from piecework.client.connection import Connection
from piecework.protocol.errors import Refused
from piecework.protocol.fields import Right
from piecework.protocol.limits import SECOND

# Enough to give back what is held, while the key can still sign.
_BEFORE_EXPIRY_MS: Final = 5 * SECOND
_LONGEST_SLEEP_S: Final = 60.0


async def require_right(connection: Connection, right: Right) -> None:
    identity = connection.identity
    if identity.ended:
        raise Refused("not_allowed", identity.ended)
    if identity.grant is not None and right not in identity.grant.can:
        owner, rights = await connection.names.show(identity.account), ",".join((*identity.grant.can, right))
        way_out = f"Ask {owner} to run: piecework grant {identity.key} --can {rights}"
        raise Refused("not_allowed", f"this key has no right to {right}. {way_out}")


async def raise_before_expiry(connection: Connection) -> None:
    """Returns if the key's grant has no end. The owner may move the end, so it is read again when it is near."""
    grant = connection.identity.grant
    while grant is not None and grant.expires_ms is not None:
        if (left_ms := grant.expires_ms - _BEFORE_EXPIRY_MS - connection.now_ms()) <= 0:
            owner = await connection.names.show(grant.account)
            raise Refused("not_allowed", f"the grant of this key expires now. Ask {owner} to grant it again.")
        await asyncio.sleep(min(left_ms / SECOND, _LONGEST_SLEEP_S))
        grant = (await connection.identity_of(connection.key)).grant
