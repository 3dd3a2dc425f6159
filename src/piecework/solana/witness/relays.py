"""Transactions that users have handed over, until they are in the log."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Final

from piecework.audit import Auditor
from piecework.engine.access import member_of
from piecework.engine.log_allowance import REFILL_BYTES_PER_S, TRANSACTION_BYTES, Budget
from piecework.engine.requests import STRANGERS, Request
from piecework.protocol import attachments
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import CreateSchedule
from piecework.protocol.keys import short
from piecework.protocol.limits import MIB, SECOND
from piecework.protocol.transactions import Envelope, open_message
from piecework.rules.market import Market
from piecework.solana.clock import Moment
from piecework.solana.files import read_record, write_record
from piecework.solana.witness.journal import Dated

MOST_PER_SIGNER: Final = 4
MOST_IN_ALL: Final = 256
MOST_BYTES_WHEN_FULL: Final = 4096


class Relay(Dated):
    signer: str
    envelope: Envelope


async def loggable(envelope: Envelope, market: Market) -> Request:
    """Refuse what an honest server could fail to log: waiting for it would block every root, and freeze the vault."""
    message = open_message(envelope.message, envelope.signature, market.genesis.id)
    if not message.lasts:
        raise Refused("invalid", "a witness takes only transactions with no expiry. Use: piecework vault relay")
    account = market.account_of(message.signer)
    if message.signer in market.grants:
        # The grant could end at any time, and a server logs nothing for a key that no longer acts.
        raise Refused("not_allowed", f"a witness takes nothing from a granted key. Use {market.who(account)}'s own.")
    if not market.is_member(account):
        raise Refused("not_allowed", f"{short(message.signer)} is not a member. A deposit makes it one.")
    request = Request(envelope, message, message.signer)
    await request.check_attachments()
    request.open(needs_attachments=True)
    if any(map(attachments.files_of, envelope.attachments)):
        raise Refused("invalid", "a witness takes no attachment that names a file, which the server may not have.")
    if any(declared is CreateSchedule for declared, _ in request.groups):
        raise Refused("invalid", "a witness takes no schedule, since only the server can tell whether it has a tick.")
    return request


class Relays:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        found = ((path, read_record(path, Relay)) for path in folder.glob("relay-*.json"))
        self.waiting = {bytes.fromhex(path.stem.removeprefix("relay-")): relay for path, relay in found if relay}
        self._held = Counter(relay.signer for relay in self.waiting.values())
        # The server logs whatever a witness relays, so here is where a member is kept from filling its disk this way.
        self._budgets = defaultdict[str, Budget](lambda: Budget(MIB, REFILL_BYTES_PER_S))

    def add(self, request: Request, now: Moment) -> None:
        if request.id in self.waiting:
            return
        signer = request.message.signer
        held, is_full = self._held[signer], len(self.waiting) >= MOST_IN_ALL
        # The operator could fill the list with keys of its own to shut others out. So a signer's first transaction
        # is taken even when the list is full.
        if held >= MOST_PER_SIGNER or (is_full and held):
            raise Refused(
                "busy", f"{len(self.waiting)} transactions are waiting for the server, {held} of them yours. Try later."
            )
        if is_full and request.size > MOST_BYTES_WHEN_FULL:
            raise Refused(
                "busy",
                f"this witness is full, so it takes at most {MOST_BYTES_WHEN_FULL:,} bytes, and this transaction has "
                f"{request.size:,}. Send a smaller one, or try later.",
            )
        budget = self._budgets[signer]
        if budget.left(now.s * SECOND) <= 0:
            raise Refused("busy", f"this witness relays {REFILL_BYTES_PER_S:,} bytes a second for a key. Try later.")
        budget.spend(TRANSACTION_BYTES + len(request.envelope.message))
        relay = Relay(signer, request.envelope, since_s=now.s, since_slot=now.slot)
        write_record(self._path(request.id), relay)
        self.waiting[request.id] = relay
        self._held[signer] += 1

    def owed(self, auditor: Auditor) -> dict[bytes, Relay]:
        """Those that the server has yet to log. It logs nothing for a key that has been replaced meanwhile."""
        market = auditor.market
        had_a_role = {market.genesis.operator, market.genesis.node, *(one.key for one in market.rotations)}
        replaced = {key for key in had_a_role if member_of(market, key) == STRANGERS}
        return {id: one for id, one in self.waiting.items() if id not in auditor.lasting and one.signer not in replaced}

    def drop_settled(self, auditor: Auditor) -> None:
        for id in self.waiting.keys() - self.owed(auditor).keys():
            self._held[self.waiting.pop(id).signer] -= 1
            self._path(id).unlink(missing_ok=True)

    def _path(self, id: bytes) -> Path:
        return self._folder / f"relay-{id.hex()}.json"
