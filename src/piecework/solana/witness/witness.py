"""Judging roots, and acting on the judgement."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Final, NamedTuple

from aiohttp import web

from piecework.client.connection import Connection
from piecework.protocol.errors import Refused
from piecework.protocol.keys import Key
from piecework.protocol.transactions import Envelope
from piecework.solana import backing, peers
from piecework.solana.accounts import Terms, VaultState, pubkey
from piecework.solana.chain import Chain
from piecework.solana.errors import VaultError
from piecework.solana.files import locked, vault_folder
from piecework.solana.peers import Relayed, Report, Verdict
from piecework.solana.polling import Poller, log
from piecework.solana.routes import get_route, leaves_route, post_route
from piecework.solana.tree import Root, Tree
from piecework.solana.vault import Proposal, Vault
from piecework.solana.witness.follower import Follower
from piecework.solana.witness.journal import Journal
from piecework.solana.witness.receipt_check import ReceiptCheck
from piecework.solana.witness.relays import Relays, loggable

_RENT_LAMPORTS: Final = 890_880
_VETO_LAMPORTS: Final = 5_000
_FIRST_ROOT: Final = Tree().root


def _least_lamports(terms: Terms) -> int:
    """What an account must keep for its rent, and the fees of all the vetoes that fit in the escape time."""
    return _RENT_LAMPORTS + _VETO_LAMPORTS * math.ceil(terms.escape_after_s / backing.veto_after_s(terms))


class Objection(NamedTuple):
    reason: str
    # Whether no more of the log or of the chain could lift it.
    is_final: bool


class Witness:
    """Follows a market's log and its vault, signs true roots and vetoes false ones.

    Each check has a poller of its own, so that a server that stalls one cannot hold up a veto.
    """

    def __init__(self, vault: Vault, key: Key, url: str | None, folder: Path) -> None:
        if key.address not in vault.terms.witnesses:
            raise VaultError(f"{key.address} is not a witness of the vault {vault.address}. Use another --key.")
        self._vault = vault
        self._key = key
        self._url = url
        self._journal = Journal(folder)
        self._relays = Relays(folder)
        self._follower = Follower(vault, self._journal, self._relays)
        self._receipt_check = ReceiptCheck(vault, self._journal, self._follower.credited)
        self._connection: Connection | None = None
        self._state: VaultState | None = None
        self.relaying = Poller("relay a transaction", self._forward)
        self.checks = [
            Poller("follow the log", self._follow),
            Poller("check the receipts", self._receipt_check.update),
            Poller("watch the vault", self._veto_if_false),
            Poller("vouch for the vault", self._check_vault),
        ]

    def routes(self) -> list[web.RouteDef]:
        return [
            leaves_route(self._journal.files),
            get_route(peers.REPORT_PATH, self.report),
            post_route(peers.VERDICT_PATH, Root, self.verdict),
            post_route(peers.ENDORSEMENT_PATH, Proposal, self.endorse),
            post_route(peers.RELAY_PATH, Envelope, self.take_relay),
        ]

    async def close(self) -> None:
        if self._connection is not None:
            await self._connection.close()

    # Judging

    def objection(self, root: Root, stale_before_s: float | None) -> Objection | None:
        """What speaks against `root`. With `stale_before_s`, also that its mark is older than that time."""
        mark, fault = self._journal.mark_for(root), self._follower.fault
        if mark is None and root.position <= self._journal.seen.position:
            return Objection(f"it is not what the log gives at a recent mark, at entry {root.position}.", True)
        if mark is None:
            return Objection(fault or f"this witness has not seen entry {root.position} of the log.", bool(fault))
        if stale_before_s is not None and mark.since_s < stale_before_s:
            return Objection(f"it lacks {mark.lacks}." if mark.lacks else "its mark is too old.", True)
        if self._receipt_check.vault_problem or not mark.backed:
            doubt = self._receipt_check.disagreements.get(root, "this witness has yet to compare it with the receipts.")
            return Objection(self._receipt_check.vault_problem or doubt, False)
        return None

    async def verdict(self, root: Root) -> Verdict:
        now_s = await self._vault.chain.now_s(final=False)
        objection = self.objection(root, now_s - backing.sign_within_s(self._vault.terms))
        return Verdict(self._key.address, objection.reason if objection else None)

    async def endorse(self, proposal: Proposal) -> bytes:
        """Anybody may ask, because only a true and recent root is signed."""
        if reason := (await self.verdict(proposal.root)).objection:
            raise Refused("not_allowed", f"this witness does not sign that root: {reason}")
        return self._vault.endorse(proposal, self._key)

    def report(self) -> Report:
        alarm = next((f"it {poller.problem}" for poller in self.checks if poller.problem), None)
        now_s = self._state.now_s if self._state else 0
        unsigned = Report(self._key.address, self._vault.address, now_s, self._journal.seen.position, alarm)
        return unsigned.signed(self._key)

    # What the pollers repeat

    async def _veto_if_false(self) -> None:
        state = self._state = await self._vault.state(final=False)
        if state.pending is None or state.pending_until_s is None:
            return
        delay_s = state.terms.veto_delay_s
        proposed_s = state.pending_until_s - delay_s
        objection = self.objection(state.pending, proposed_s - backing.land_within_s(state.terms))
        if objection is None:
            return
        # In doubt, half of the delay is for catching up, and the other half for landing the veto.
        wait_s = backing.veto_after_s(state.terms) if objection.is_final else delay_s / 2
        if state.now_s >= proposed_s + wait_s:
            await self._vault.veto(self._key, state.pending)
            log.warning("vetoed the root %s: %r", state.pending.digest.hex(), objection.reason)

    async def _check_vault(self) -> None:
        """A false root in effect does not stop this witness from signing a true one, which is the only repair."""
        state = await self._vault.state(final=False)
        if state.frozen:
            raise VaultError("it is frozen for good. Keep this witness running, so that holders can get the leaves.")
        if state.root != _FIRST_ROOT and (objection := self.objection(state.root, None)):
            raise VaultError(
                f"the root in effect is {'false' if objection.is_final else 'in doubt'}: {objection.reason}"
            )
        if state.root == _FIRST_ROOT and state.paid:
            raise VaultError(f"it has paid out {state.paid} base units, and no root has ever taken effect.")
        (wallet,) = await self._vault.chain.accounts(pubkey(self._key.address), final=False)
        least = _least_lamports(state.terms)
        if not wallet or wallet.lamports < least:
            raise VaultError(f"{self._key.address} needs {least / 10**9} SOL to pay for vetoes. Send it some.")

    async def _follow(self) -> None:
        if self._connection is None:
            # The follower checks the history itself, and the poller tries again, so the connection need do neither.
            connection = await Connection.open(self._url, self._key, patience_s=0, check_history=False)
            try:
                await backing.require_backs(self._vault, connection.genesis)
            except BaseException:
                await connection.close()
                raise
            self._connection = connection
        await self._follower.catch_up(self._connection)

    # Relays

    async def take_relay(self, envelope: Envelope) -> Relayed:
        auditor = self._follower.auditor
        if not auditor.position:
            raise Refused("unavailable", "this witness has not read the log yet. Try again, or try another.")
        request = await loggable(envelope, auditor.market)
        now_s = await self._vault.chain.now_s(final=False)
        if request.id not in auditor.lasting:
            self._relays.add(request, now_s)
        return Relayed(self._key.address, request.id.hex())

    async def _forward(self) -> None:
        if (connection := self._connection) is None:
            return
        sends = [connection.send_lasting(relay.envelope) for relay in self._relays.waiting.values()]
        for outcome in await asyncio.gather(*sends, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome


@asynccontextmanager
async def witnessing(chain: Chain, address: str, key: Key, url: str, poll_s: float) -> AsyncIterator[Witness]:
    """A witness of the vault at `address`, whose pollers go on until the block ends."""
    vault = await Vault.open(chain, address)
    folder = vault_folder(address, f"witness-{key.address}")
    with locked(folder / "witness", "a witness"):
        witness = Witness(vault, key, url, folder)
        pollers = [asyncio.create_task(poller.run(poll_s)) for poller in (*witness.checks, witness.relaying)]
        try:
            yield witness
        finally:
            for poller in pollers:
                poller.cancel()
            await asyncio.wait(pollers)
            await witness.close()
