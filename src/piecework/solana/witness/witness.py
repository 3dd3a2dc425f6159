"""Judging roots, and acting on the judgement."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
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
from piecework.solana.clock import SLOTS_PER_S, Moment
from piecework.solana.errors import Reason, VaultError, VaultRefused
from piecework.solana.files import locked, vault_folder
from piecework.solana.peers import Relayed, Report, Verdict
from piecework.solana.polling import Poller, log
from piecework.solana.routes import get_route, leaves_route, post_route
from piecework.solana.transactions import SIGNATURE_LAMPORTS, VETO_FEES
from piecework.solana.tree import Root, Tree
from piecework.solana.vault import FIRST_PROGRAM, Proposal, Vault
from piecework.solana.witness.follower import Follower
from piecework.solana.witness.journal import Journal, Sighting
from piecework.solana.witness.memory import MemoryLimit
from piecework.solana.witness.receipt_check import ReceiptCheck
from piecework.solana.witness.relays import Relays, loggable
from piecework.solana.witness.view import View

_RENT_LAMPORTS: Final = 890_880
_FASTEST_SLOTS_PER_S: Final = 5
# How long one attempt at a veto can take to expire, counted in slots.
_ATTEMPT_S: Final = 100
_WARNING_SHARE_OF_MEMORY: Final = 0.75
_FIRST_ROOT: Final = Tree().root


def _least_lamports(terms: Terms) -> int:
    """The account's rent, all the vetoes that fit in the escape time, and one that a busy chain makes dear."""
    vetoes = math.ceil(terms.escape_after_s / backing.veto_after_s(terms) * _FASTEST_SLOTS_PER_S / SLOTS_PER_S)
    return _RENT_LAMPORTS + vetoes * (SIGNATURE_LAMPORTS + VETO_FEES[0].lamports) + VETO_FEES[-1].lamports


def _has_waited(state: VaultState, start: Moment, deadline: Moment, share: float) -> bool:
    """Whether `share` of the time from `start` to `deadline` is used up. A leap of the clock alone uses up little."""
    had_s = -start.since(deadline)
    # Slots may run ahead of the seconds. A halt would then end the wait in one leap, so they count on their own too.
    return max(had_s - state.left_s(deadline), state.now.slots_since(start)) >= share * had_s


class Objection(NamedTuple):
    reason: str
    # Whether no more of the log or of the chain could lift it.
    is_final: bool


class Witness:
    """Follows a market's log and its vault, signs true roots and vetoes false ones.

    Each check has a poller of its own, so that a server that stalls one cannot hold up a veto.
    """

    def __init__(
        self, vault: Vault, key: Key, url: str | None, folder: Path, poll_s: float = 0, most_bytes: int | None = None
    ) -> None:
        if key.address not in vault.terms.witnesses:
            raise VaultError(f"{key.address} is not a witness of the vault {vault.address}. Use another --key.")
        self._vault = vault
        self._key = key
        self._url = url
        self._view = View(vault, poll_s)
        self._memory = MemoryLimit(most_bytes)
        self._journal = Journal(folder)
        self._relays = Relays(folder)
        self._follower = Follower(self._view, self._journal, self._relays, self._memory)
        self._receipt_check = ReceiptCheck(vault, self._view, self._journal, self._follower.credited)
        self._connection: Connection | None = None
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

    def objection(self, root: Root, at: Moment, most_age_s: float = math.inf) -> Objection | None:
        """What speaks against `root`, which includes a mark that is older than `most_age_s` at that moment."""
        mark, fault = self._journal.mark_for(root), self._follower.fault
        if mark is None and root.position <= self._journal.seen.position:
            return Objection(f"it is not what the log gives at a recent mark, at entry {root.position}.", True)
        if mark is None:
            return Objection(fault or f"this witness has not seen entry {root.position} of the log.", bool(fault))
        if at.since(mark.since) > most_age_s:
            return Objection(f"it lacks {mark.lacks}." if mark.lacks else "its mark is too old.", True)
        if self._receipt_check.vault_problem or not mark.backed:
            doubt = self._receipt_check.disagreements.get(root, "this witness has yet to compare it with the receipts.")
            return Objection(self._receipt_check.vault_problem or doubt, False)
        return None

    async def verdict(self, root: Root) -> Verdict:
        now = (await self._view.state(final=False)).now
        objection = self.objection(root, now, backing.sign_within_s(self._vault.terms))
        return Verdict(self._key.address, objection.reason if objection else None)

    async def endorse(self, proposal: Proposal) -> bytes:
        """Anybody may ask, because only a true and recent root is signed."""
        if reason := (await self.verdict(proposal.root)).objection:
            raise Refused("not_allowed", f"this witness does not sign that root: {reason}")
        return self._vault.endorse(proposal, self._key)

    def report(self) -> Report:
        alarm = next((f"it {poller.problem}" for poller in self.checks if poller.problem), None)
        now_s = self._view.latest.now_s if self._view.latest else 0
        unsigned = Report(self._key.address, self._vault.address, now_s, self._journal.seen.position, alarm)
        return unsigned.signed(self._key)

    # What the pollers repeat

    async def _veto_if_false(self) -> None:
        state = await self._view.state(final=False)
        if state.pending is None or (deadline := state.pending_until) is None:
            return
        terms, seen = state.terms, self._journal.seen
        if seen.sighting is None or seen.sighting.deadline != deadline:
            # It is saved, or a witness that is made to crash again and again would wait for ever. A full disk, though,
            # must not stop the veto.
            seen.sighting = Sighting(deadline, state.now)
            with suppress(OSError):
                self._journal.save()
        proposed = deadline.plus(-terms.veto_delay_s)
        objection = self.objection(state.pending, proposed, backing.land_within_s(terms))
        if objection is None:
            return
        if objection.is_final:
            is_due = _has_waited(state, proposed, deadline, backing.veto_after_s(terms) / terms.veto_delay_s)
        else:
            # Half of the time that this witness has had is for catching up, and the other half for landing the veto.
            is_due = _has_waited(state, seen.sighting.first_seen, deadline, 1 / 2)
        if is_due:
            await self._veto(state.pending, objection.reason, state.left_s(deadline))

    async def _veto(self, root: Root, reason: str, left_s: int) -> None:
        # With little time left, the cheaper attempts are left out.
        fees = VETO_FEES[-max(left_s // _ATTEMPT_S, 1) :]
        try:
            await self._vault.veto(self._key, root, fees)
            log.warning("vetoed the root %s: %r", root.digest.hex(), reason)
        except VaultRefused as refusal:
            # Another witness was first. Had the root taken effect instead, `_check_vault` would raise the alarm.
            if refusal.reason != Reason.NOT_PENDING:
                raise
        finally:
            self._view.forget()

    async def _check_vault(self) -> None:
        """A false root in effect does not stop this witness from signing a true one, which is the only repair."""
        state = await self._view.state(final=False)
        self._view.require_current()
        if state.frozen:
            raise VaultError("it is frozen for good. Keep this witness running, so that holders can get the leaves.")
        if state.root != _FIRST_ROOT and (objection := self.objection(state.root, state.now)):
            raise VaultError(
                f"the root in effect is {'false' if objection.is_final else 'in doubt'}: {objection.reason}"
            )
        if state.root == _FIRST_ROOT and state.paid:
            raise VaultError(f"it has paid out {state.paid} base units, and no root has ever taken effect.")
        (wallet,) = await self._vault.chain.accounts(pubkey(self._key.address), final=False)
        least = _least_lamports(state.terms)
        if not wallet or wallet.lamports < least:
            raise VaultError(f"{self._key.address} needs {least / 10**9} SOL to pay for vetoes. Send it some.")
        self._memory.require_room(_WARNING_SHARE_OF_MEMORY)
        if not self._vault.takes_deposits:
            # The first release's clients would still deposit, and an alarm is the one thing that stops them.
            raise VaultError(f"its program {FIRST_PROGRAM}")

    async def _follow(self) -> None:
        if self._connection is None:
            # The follower checks the history itself, and the poller tries again, so the connection need do neither.
            connection = await Connection.open(
                self._url, self._key, patience_s=0, check_history=False, most_reply_bytes=self._memory.most_page_bytes
            )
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
        now = await self._view.stamp()
        if request.id not in auditor.lasting:
            self._memory.require_room()
            self._relays.add(request, now)
        return Relayed(self._key.address, request.id.hex())

    async def _forward(self) -> None:
        if (connection := self._connection) is None:
            return
        sends = [connection.send_lasting(relay.envelope) for relay in self._relays.waiting.values()]
        for outcome in await asyncio.gather(*sends, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome


@asynccontextmanager
async def witnessing(
    chain: Chain, address: str, key: Key, url: str, poll_s: float, most_bytes: int | None
) -> AsyncIterator[Witness]:
    """A witness of the vault at `address`, whose pollers go on until the block ends."""
    vault = await Vault.open(chain, address)
    folder = vault_folder(address, f"witness-{key.address}")
    with locked(folder / "witness", "a witness"):
        witness = Witness(vault, key, url, folder, poll_s, most_bytes)
        pollers = [asyncio.create_task(poller.run(poll_s)) for poller in (*witness.checks, witness.relaying)]
        try:
            yield witness
        finally:
            for poller in pollers:
                poller.cancel()
            await asyncio.wait(pollers)
            await witness.close()
