"""Checking the log against the chain's receipts, and the receipts against the vault's totals."""

import asyncio
from collections.abc import Callable, Iterable

from piecework.solana.accounts import Receipt
from piecework.solana.clock import Moment
from piecework.solana.documents import load_leaves
from piecework.solana.errors import UnsafeVault
from piecework.solana.tree import Balance, Root
from piecework.solana.vault import Vault
from piecework.solana.witness.journal import Journal, UncreditedDeposit
from piecework.solana.witness.view import View


class ReceiptCheck:
    """Finds deposits that the log has not credited, and marks whose leaves the receipts contradict."""

    def __init__(self, vault: Vault, view: View, journal: Journal, credited: Callable[[str], int]) -> None:
        self._vault = vault
        self._view = view
        self._journal = journal
        self._credited = credited
        self._receipts: dict[str, Receipt] = {}
        self._totals: tuple[int, int] | None = None
        # What is wrong with the vault itself, and with the marks that disagree with the receipts as last read.
        self.vault_problem: str | None = None
        self.disagreements: dict[Root, str] = {}

    async def update(self) -> None:
        state = await self._view.state()
        owners: Iterable[str] = list(self._journal.seen.uncredited)
        # The shared view may be a little older than the receipts that were last read.
        if self._totals is None or state.deposited > self._totals[0] or state.paid > self._totals[1]:
            try:
                await self._read_receipts(state.deposited, state.paid)
            except UnsafeVault as error:
                # The RPC node may be at fault, so the next round reads them again whatever the totals are.
                self.vault_problem, self._totals = str(error), None
                raise
            owners = self._receipts
        self._note_uncredited(owners, await self._view.stamp())
        for mark in list(self._journal.seen.marks):
            if not mark.backed and mark.root not in self.disagreements:
                if disagreement := await asyncio.to_thread(self._disagreement, mark.root):
                    self.disagreements[mark.root] = disagreement
                else:
                    mark.backed = True
                    self._journal.save()

    async def _read_receipts(self, deposited: int, paid: int) -> None:
        """Other code may have run at the program's address before it was made final, and forged some."""
        await self._vault.require_sound()
        receipts = await self._vault.receipts()
        after = await self._vault.state()
        taken_in = sum(receipt.deposited for receipt in receipts.values())
        paid_out = sum(receipt.paid for receipt in receipts.values())
        if not (deposited <= taken_in <= after.deposited and paid <= paid_out <= after.paid):
            raise UnsafeVault(
                f"the receipts add up to {taken_in} base units deposited and {paid_out} paid, "
                f"and the vault says {after.deposited} and {after.paid}."
            )
        self._receipts, self._totals = receipts, (taken_in, paid_out)
        self.vault_problem, self.disagreements = None, {}

    def _note_uncredited(self, owners: Iterable[str], now: Moment) -> None:
        uncredited, changed = self._journal.seen.uncredited, False
        for owner in owners:
            credited, deposited = self._credited(owner), self._receipt(owner).deposited
            if owner in uncredited and credited >= uncredited[owner].total:
                del uncredited[owner]
            if owner not in uncredited and credited < deposited:
                uncredited[owner], changed = UncreditedDeposit(deposited, since_s=now.s, since_slot=now.slot), True
        if changed:
            self._journal.save()

    def _disagreement(self, root: Root) -> str | None:
        tree = load_leaves(self._journal.files.path(root.digest).read_bytes())
        balances = {balance.owner: balance for balance in tree.balances}
        for owner in balances.keys() | self._receipts.keys():
            balance, receipt = balances.get(owner) or Balance(owner), self._receipt(owner)
            if balance.credited > receipt.deposited:
                return f"it credits {owner} {balance.credited} base units, for final deposits of {receipt.deposited}."
            if receipt.paid > balance.withdrawn:
                return f"the vault has paid {owner} {receipt.paid} base units, for withdrawals of {balance.withdrawn}."
        return None

    def _receipt(self, owner: str) -> Receipt:
        return self._receipts.get(owner) or Receipt(owner)
