"""Transactions that users have handed over, until they are in the log."""

from collections import Counter
from collections.abc import Container
from pathlib import Path
from typing import Final

from msgspec import Struct

from piecework.engine.requests import Request
from piecework.protocol.errors import Refused
from piecework.protocol.keys import short
from piecework.protocol.transactions import Envelope, open_message
from piecework.rules.market import Market
from piecework.solana.files import read_record, write_record

MOST_PER_SIGNER: Final = 4
MOST_IN_ALL: Final = 256


class Relay(Struct):
    signer: str
    since_s: int
    envelope: Envelope


async def loggable(envelope: Envelope, market: Market) -> Request:
    """Refuse whatever an honest server could fail to log, since holding it to that would freeze the vault."""
    message = open_message(envelope.message, envelope.signature, market.genesis.id)
    if not message.lasts:
        raise Refused("invalid", "a witness takes only transactions with no expiry. Use: piecework vault relay")
    if not market.is_member(message.signer):
        raise Refused("not_allowed", f"{short(message.signer)} is not a member. A deposit makes it one.")
    request = Request(envelope, message, message.signer)
    await request.check_attachments()
    request.open(needs_attachments=True)
    return request


class Relays:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        found = ((path, read_record(path, Relay)) for path in folder.glob("relay-*.json"))
        self.waiting = {bytes.fromhex(path.stem.removeprefix("relay-")): relay for path, relay in found if relay}

    def add(self, request: Request, now_s: int) -> None:
        if request.id in self.waiting:
            return
        signer = request.message.signer
        # Being full costs nobody its way out: while these wait, no root is accepted and the freeze draws nearer.
        held = Counter(relay.signer for relay in self.waiting.values())
        if held[signer] >= MOST_PER_SIGNER or held.total() >= MOST_IN_ALL:
            raise Refused(
                "busy",
                f"{held.total()} transactions are waiting for the server, {held[signer]} of them yours. Try later.",
            )
        relay = Relay(signer, now_s, request.envelope)
        write_record(self._path(request.id), relay)
        self.waiting[request.id] = relay

    def drop(self, logged: Container[bytes]) -> None:
        for id in [id for id in self.waiting if id in logged]:
            del self.waiting[id]
            self._path(id).unlink(missing_ok=True)

    def _path(self, id: bytes) -> Path:
        return self._folder / f"relay-{id.hex()}.json"
