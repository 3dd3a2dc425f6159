"""A holder's deposits and withdrawals, each of which happens once however often it is started.

What is under way is written down before anything is sent, and the note is removed only after the caller has reported
the end. Running the same command again takes up the note instead of starting anew.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from msgspec import Struct

from piecework.client.connection import Connection
from piecework.protocol.errors import PieceworkError, Refused, Unavailable
from piecework.protocol.instructions import Withdraw
from piecework.protocol.keys import Key
from piecework.protocol.queries import GetBalance
from piecework.protocol.records import Account
from piecework.protocol.transactions import Envelope, sign
from piecework.protocol.units import Token
from piecework.protocol.wording import FROZEN
from piecework.solana.errors import BadLeaves, ChainUnavailable, Reason, TransactionFailed, VaultError, VaultRefused
from piecework.solana.files import locked, read_record, vault_folder, write_record
from piecework.solana.peers import Peers
from piecework.solana.proofs import Proofs
from piecework.solana.vault import Vault


class _Deposit(Struct):
    amount: int
    # The receipt's total before it. The program takes the deposit only on top of exactly this.
    after: int


class _Withdrawal(Struct):
    amount: int
    envelope: Envelope
    # The account's total of withdrawals, once the market has debited this one.
    total: int | None = None


class Withdrawn(Struct):
    """What one call moved to the holder's token account, and what it left for a later root."""

    collected: int
    waiting: int


class Holder:
    """One key's deposits and withdrawals. `connection` is None if the server is down; `say` is told of each wait."""

    def __init__(
        self,
        vault: Vault,
        key: Key,
        token: Token,
        connection: Connection | None,
        proofs: Proofs,
        poll_s: float,
        say: Callable[[str], None],
    ) -> None:
        self._vault = vault
        self._key = key
        self._token = token
        self._connection = connection
        self._proofs = proofs
        self._poll_s = poll_s
        self._say = say
        folder = vault_folder(vault.address, f"holder-{key.address}")
        self._deposit_note, self._withdrawal_note = folder / "deposit.json", folder / "withdrawal.json"

    @property
    def is_depositing(self) -> bool:
        return self._deposit_note.exists()

    @property
    def is_withdrawing(self) -> bool:
        return self._withdrawal_note.exists()

    # Deposits

    @asynccontextmanager
    async def deposit(self, amount: int) -> AsyncIterator[int]:
        """Gives what is in the wallet, once the deposit is credited."""
        with locked(self._deposit_note, "a deposit"):
            note = read_record(self._deposit_note, _Deposit)
            is_new = note is None
            if note is None:
                note = _Deposit(amount, await self._deposited())
                write_record(self._deposit_note, note)
            else:
                self._resume("deposit", note.amount, amount)
            await self._land(note, is_new)
            self._say("The deposit is final. Waiting for the market to credit it.")
            while (await self._account()).credited < note.after + note.amount:
                await self._pause_unless_frozen()
            # A key that replaced the operator's or the node's has totals of its own, and that account's wallet.
            yield (await self._market().read(GetBalance(self._market().account))).account.wallet
            self._deposit_note.unlink()

    async def _deposited(self) -> int:
        """The receipt's total. A stale one would make an earlier deposit pass for the one that is starting."""
        credited = (await self._account()).credited
        receipt = await self._vault.chain.look_until(
            lambda receipt: receipt.deposited >= credited, lambda: self._vault.receipt(self._key.address, final=False)
        )
        if receipt.deposited < credited:
            raise ChainUnavailable(
                "the market has credited deposits of yours that the RPC node does not show, so nothing was deposited. "
                "Try again, or with another --rpc."
            )
        return receipt.deposited

    async def _land(self, note: _Deposit, is_new: bool) -> None:
        vault, owner = self._vault, self._key.address
        while (total := (await vault.receipt(owner)).deposited) <= note.after:
            try:
                await vault.deposit(self._key, note.amount, after=note.after)
            except PieceworkError as error:
                saw_it_land = isinstance(error, VaultRefused) and error.reason == Reason.STALE_DEPOSIT
                if saw_it_land or (await vault.receipt(owner, final=False)).deposited != note.after:
                    # It has landed, but is not final yet. If its fork is lost, the next round sends it again.
                    await asyncio.sleep(self._poll_s)
                    continue
                # An earlier attempt's transaction may still be on its way, unless the vault or the funds rule it out.
                may_land = isinstance(error, ChainUnavailable) or (isinstance(error, TransactionFailed) and not is_new)
                if may_land:
                    raise VaultError(f"{error}\nRun the same command again: it cannot deposit twice.") from error
                self._deposit_note.unlink()
                raise
        if total < note.after + note.amount:
            self._deposit_note.unlink()
            raise VaultRefused(Reason.STALE_DEPOSIT)

    # Withdrawals

    @asynccontextmanager
    async def withdraw(self, amount: int | None, *, wait: bool, to: str | None = None) -> AsyncIterator[Withdrawn]:
        """Debit `amount`, if one is given, and collect what the root in effect allows."""
        with locked(self._withdrawal_note, "a withdrawal"):
            await self._vault.require_payable(self._key.address, to)
            note = await self._withdrawal(amount)
            if note is not None and note.total is None:
                note.total = await self._debit(note)
                write_record(self._withdrawal_note, note)
            total = note.total if note else (await self._account()).withdrawn if self._connection else 0
            yield await self._collect(total or 0, wait, to)
            self._withdrawal_note.unlink(missing_ok=True)

    @asynccontextmanager
    async def withdraw_via(self, amount: int | None, peers: Peers, witness: str) -> AsyncIterator[str]:
        """Hand the debit to a witness instead of the server. Gives the transaction's id."""
        with locked(self._withdrawal_note, "a withdrawal"):
            note = await self._withdrawal(amount)
            if note is None:
                raise Refused("invalid", "no withdrawal is under way. Give an amount.")
            yield (await peers.relay(witness, note.envelope)).id
            self._withdrawal_note.unlink()

    async def _withdrawal(self, amount: int | None) -> _Withdrawal | None:
        await self._require_open()
        note = read_record(self._withdrawal_note, _Withdrawal)
        if note is not None:
            self._resume("withdraw", note.amount, amount or note.amount)
        elif amount is not None:
            note = _Withdrawal(amount, sign(self._key, self._vault.terms.market.hex(), None, [Withdraw(amount)]))
            write_record(self._withdrawal_note, note)
        return note

    async def _debit(self, note: _Withdrawal) -> int:
        try:
            (outcome,) = (await self._market().send_lasting(note.envelope)).outcomes
        except (Unavailable, Refused) as error:
            raise VaultError(
                f"{error}\nRun the same command again: it cannot withdraw twice. "
                "If the server ignores you, add --via and a witness's URL."
            ) from error
        if outcome.code is not None:
            self._withdrawal_note.unlink()
            raise outcome.refusal()
        return (await self._account()).withdrawn

    async def _collect(self, total: int, wait: bool, to: str | None) -> Withdrawn:
        vault, collected, told = self._vault, 0, False
        while True:
            try:
                proof = await self._proofs.under((await vault.state(final=False)).root)
                collected += await vault.withdraw(self._key, proof, to=to)
            except VaultRefused as refusal:
                # Another root took effect in between.
                if refusal.reason != Reason.BAD_PROOF:
                    raise
                continue
            except BadLeaves as error:
                raise BadLeaves(f"{error}\nNothing is lost: run the same command again.") from error
            # An earlier attempt's payment may have landed without being final.
            if (await vault.receipt(self._key.address)).paid >= proof.balance.withdrawn:
                waiting = max(total - proof.balance.withdrawn, 0)
                if not (wait and waiting):
                    return Withdrawn(collected, waiting)
                if not told:
                    told = True
                    self._say(
                        f"Waiting for a root with {self._token.show(waiting)} more, which takes up to two veto delays. "
                        "It is safe to stop: `piecework vault withdraw` goes on from here."
                    )
            await self._pause_unless_frozen()

    # Shared

    def _resume(self, command: str, under_way: int, asked: int) -> None:
        if under_way != asked:
            finish = f"piecework vault {command} {self._token.to_text(under_way)}"
            raise Refused("wrong_state", f"an earlier attempt is not finished. Finish it first, with: {finish}")
        self._say(f"Going on with the {self._token.show(under_way)} that an earlier attempt started.")

    def _market(self) -> Connection:
        if self._connection is None:
            raise Unavailable("the market's server does not answer.")
        return self._connection

    async def _account(self) -> Account:
        return (await self._market().read(GetBalance(self._key.address))).account

    async def _require_open(self) -> None:
        if (await self._vault.state()).frozen:
            raise VaultError(f"the vault is {FROZEN}")

    async def _pause_unless_frozen(self) -> None:
        await self._require_open()
        await asyncio.sleep(self._poll_s)
