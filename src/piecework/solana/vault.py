"""The client of one vault."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Final, Self

from msgspec import Meta, Struct
from solders.account import Account
from solders.hash import Hash as Blockhash
from solders.instruction import Instruction
from solders.message import Message
from solders.pubkey import Pubkey
from solders.sysvar import CLOCK
from solders.token.associated import get_associated_token_address
from solders.token.state import TokenAccount, TokenAccountState
from spl.token.constants import ACCOUNT_LEN, TOKEN_PROGRAM_ID

from piecework.protocol.errors import Refused
from piecework.protocol.fields import Address, Count, Hash
from piecework.protocol.keys import Key, is_signed
from piecework.protocol.limits import MAX_INTEGER
from piecework.solana import instructions
from piecework.solana.accounts import (
    FIRST_VAULT_LAYOUT,
    RECEIPT_KIND,
    RECEIPT_LAYOUT,
    VAULT_KIND,
    VAULT_LAYOUT,
    Addresses,
    Receipt,
    Terms,
    VaultState,
    pubkey,
)
from piecework.solana.chain import Chain, read_clock
from piecework.solana.errors import Reason, UnsafeVault, VaultError, VaultRefused
from piecework.solana.program import verify_program
from piecework.solana.transactions import PROPOSAL_FEES, VETO_FEES, Fee, assemble, compose
from piecework.solana.tree import Proof, Root

FIRST_PROGRAM: Final = (
    "is that of Piecework 0.1.0, in which a halt of the chain can let a false root through. Its vaults take no more "
    "deposits. Holders can still withdraw and escape, and `piecework vault deploy` makes a vault to move to."
)

_Payment = Callable[[Addresses, Pubkey, Pubkey, Proof], Instruction]


class Proposal(Struct, frozen=True):
    """What witnesses on different machines need to sign the same transaction. It is good for about a minute."""

    root: Root
    payer: Address
    witnesses: tuple[Address, ...]
    blockhash: Hash
    last_height: Count
    # Which of the priority fees for a proposal the payer offers.
    fee_step: Annotated[int, Meta(ge=0, lt=len(PROPOSAL_FEES))] = 0


class Vault:
    """Get one from `open` or `create`. Reads are final unless `final=False`, and writes return once they are."""

    def __init__(self, chain: Chain, program: str, terms: Terms, *, takes_deposits: bool) -> None:
        self.chain = chain
        self.program = program
        self.terms = terms
        self.takes_deposits = takes_deposits
        self._at = Addresses(program, terms)
        self.address = str(self._at.vault)

    @classmethod
    async def open(cls, chain: Chain, address: str) -> Self:
        """The vault at `address`, once its program is verified: a false one could spend whatever a key signs for."""
        (account,) = await chain.look_until(all, lambda: chain.accounts(pubkey(address)))
        sizes = VAULT_LAYOUT.size, FIRST_VAULT_LAYOUT.size
        if not account or len(account.data) not in sizes or not account.data.startswith(VAULT_KIND):
            raise UnsafeVault(f"there is no final vault at {address}. Check the address and the cluster.")
        is_current = await verify_program(chain, str(account.owner))
        terms = Terms.unpack(account.data.removeprefix(VAULT_KIND))
        vault = cls(chain, str(account.owner), terms, takes_deposits=is_current)
        if vault.address != address or (len(account.data) == VAULT_LAYOUT.size) != is_current:
            raise UnsafeVault(f"{address} is not the address that its terms give, so it is forged.")
        return vault

    @classmethod
    async def create(cls, chain: Chain, program: str, terms: Terms, payer: Key) -> Self:
        """Make the vault with these terms, unless it exists. Its escape time starts to run at once."""
        await chain.refuse_mainnet()
        if not await verify_program(chain, program):
            raise UnsafeVault(f"the program {program} {FIRST_PROGRAM}")
        at = Addresses(program, terms)
        try:
            await chain.send([instructions.initialize(at, Pubkey(payer.public), terms)], payer)
        except VaultRefused as refusal:
            if refusal.reason != Reason.ALREADY_INITIALIZED:
                raise
            await chain.look_until(all, lambda: chain.accounts(at.vault, final=False))
            await chain.wait_until_final()
        return await cls.open(chain, str(at.vault))

    async def state(self, *, final: bool = True) -> VaultState:
        """Terms, roots, totals, reserves and the chain's clock, all as of one slot."""
        return (await self._read(final))[0]

    async def receipt(self, owner: str, *, final: bool = True) -> Receipt:
        """All zeros for somebody who has never used the vault."""
        (account,) = await self.chain.accounts(self._at.receipt(pubkey(owner)), final=final)
        # Anybody can send lamports to the address before the program has made the receipt.
        made = account and account.owner == self._at.program and account.data.startswith(self._receipt_prefix)
        return Receipt.unpack(account.data) if account and made else Receipt(owner)

    async def receipts(self, *, final: bool = True) -> dict[str, Receipt]:
        """Every receipt, by owner. This is a scan: ask again only when the state's `deposited` or `paid` has moved."""
        found = await self.chain.program_accounts(
            self._at.program, size=RECEIPT_LAYOUT.size, prefix=self._receipt_prefix, final=final
        )
        return await asyncio.to_thread(self._genuine, found)

    def _genuine(self, found: Mapping[Pubkey, bytes]) -> dict[str, Receipt]:
        receipts = ((key, Receipt.unpack(data)) for key, data in found.items())
        return {one.owner: one for key, one in receipts if key == self._at.receipt(Pubkey.from_string(one.owner))}

    async def token_balance(self, owner: str, *, final: bool = True, at: str | None = None) -> int:
        """What `owner` holds outside the vault, in the token account `at` or else in its associated one."""
        tokens = _as_tokens(*await self.chain.accounts(self._token_account(owner, at), final=final))
        return tokens.amount if tokens else 0

    async def verify(self) -> None:
        """Raise UnsafeVault unless tokens may go in. `deposit` calls this itself."""
        if not self.takes_deposits:
            raise UnsafeVault(f"the program of the vault {self.address} {FIRST_PROGRAM}")
        await self.require_sound()

    async def require_sound(self) -> None:
        """Raise UnsafeVault unless the vault is as its program alone could have left it."""
        await self.chain.refuse_mainnet()
        await verify_program(self.chain, self.program)
        # Somebody else's program may have run other code before it was made final, and left these behind.
        state, reserve = await self._read(final=True)
        if reserve.owner != self._at.reserve or reserve.delegate or reserve.close_authority:
            raise UnsafeVault(f"somebody besides the program controls the tokens of the vault {self.address}.")
        proposed = state.pending_until.plus(-self.terms.veto_delay_s) if state.pending_until else state.now
        if not (state.now.has_reached(state.root_since) and state.now.has_reached(proposed)):
            raise UnsafeVault(f"the vault {self.address} has a root from the future, so it is forged.")
        if state.reserves < (owed := state.deposited - state.paid):
            raise UnsafeVault(f"the vault {self.address} holds {state.reserves} base units of the {owed} it should.")

    async def deposit(self, holder: Key, amount: int, *, source: str | None = None, after: int | None = None) -> int:
        """Move `amount` base units in, and return the holder's total of deposits.

        With `after`, it goes through only while that total is `after`, so that repeating the call cannot pay twice.
        """
        if type(amount) is not int or not 1 <= amount <= MAX_INTEGER:
            raise Refused("invalid", f"a deposit is 1 to 2^64 - 1 base units, not {amount!r}.")
        await self.verify()
        before = (await self.receipt(holder.address, final=False)).deposited
        if after not in (None, before):
            raise VaultRefused(Reason.STALE_DEPOSIT)
        source_key = self._token_account(holder.address, source)
        tokens = _as_tokens(*await self.chain.accounts(source_key, final=False))
        if (held := tokens.amount if tokens else 0) < amount:
            raise Refused(
                "insufficient_funds",
                f"the deposit needs {amount} base units of {self.terms.mint}, but {holder.address} has {held}.",
            )
        if tokens and tokens.state == TokenAccountState.Frozen:
            raise Refused("not_allowed", f"the token's issuer has frozen {source_key}, so nothing can leave it.")
        instruction = instructions.deposit(self._at, Pubkey(holder.public), source_key, amount, before)
        await self.chain.send([instruction], holder, if_repeated=Reason.STALE_DEPOSIT)
        return before + amount

    async def draft(self, root: Root, payer: str, witnesses: Iterable[str], fee_step: int = 0) -> Proposal:
        """Start to propose `root`. Every witness named here must sign, so name those that are ready to."""
        blockhash, last_height = await self.chain.blockhash()
        return Proposal(root, payer, tuple(dict.fromkeys(witnesses)), bytes(blockhash), last_height, fee_step)

    def endorse(self, proposal: Proposal, witness: Key) -> bytes:
        """A witness's signature, once it has checked `proposal.root`. It can serve for nothing but that root here."""
        if witness.address not in proposal.witnesses:
            raise VaultError(f"the proposal does not ask {witness.address} to sign.")
        if witness.address == proposal.payer:
            raise VaultError(f"the proposal has {witness.address} pay its fee. A payer signs by sending it.")
        return witness.sign(bytes(self._message(proposal)))

    async def propose(self, proposal: Proposal, payer: Key, endorsements: Mapping[str, bytes]) -> None:
        """Post the root, given each witness's endorsement by address. A payer that is a witness needs none."""
        message = self._message(proposal)
        signatures = {**endorsements, payer.address: payer.sign(bytes(message))}
        for signer in (proposal.payer, *proposal.witnesses):
            if not is_signed(signer, bytes(message), signatures.get(signer, b"")):
                raise VaultError(f"{signer} has not signed this proposal. Ask again, or draft one without it.")
        await self.chain.submit(assemble(message, signatures), proposal.last_height)

    async def veto(self, witness: Key, root: Root, fees: Sequence[Fee] = VETO_FEES) -> None:
        """Drop `root`, which must be the pending one. Returns once that is confirmed: a witness goes on watching."""
        await self.chain.send(
            [instructions.veto(self._at, Pubkey(witness.public), root)],
            witness,
            final=False,
            fees=fees,
            if_repeated=Reason.NOT_PENDING,
        )

    async def withdraw(self, holder: Key, proof: Proof, *, to: str | None = None) -> int:
        """Take what `holder` has withdrawn in the market and not yet had. Returns that amount, or 0.

        It goes to the holder's token account `to`, or else to its associated one, which is opened if need be.
        """
        _require_in_effect(proof, holder, await self.state(final=False))
        owed = (await self.receipt(proof.owner, final=False)).withdrawable(proof.balance)
        return await self._collect(instructions.withdraw, owed, holder, proof, to)

    async def escape(self, holder: Key, proof: Proof, *, to: str | None = None) -> int:
        """Take all that the frozen vault owes `holder`, as `withdraw` does."""
        state = await self.state(final=False)
        if not state.frozen:
            raise VaultRefused(Reason.NOT_FROZEN)
        _require_in_effect(proof, holder, state)
        owed = (await self.receipt(proof.owner, final=False)).escapable(proof.balance)
        return await self._collect(instructions.escape, owed, holder, proof, to)

    async def require_payable(self, owner: str, to: str | None) -> bool:
        """Raise unless the vault can pay `owner` there. Returns False if its associated account is yet to be opened."""
        destination = self._token_account(owner, to)
        found = await self.chain.look_until(
            lambda found: found[0] or not to, lambda: self.chain.accounts(destination, self._at.reserve, final=False)
        )
        tokens, reserve = map(_as_tokens, found)
        if reserve and reserve.state == TokenAccountState.Frozen:
            raise VaultError("the token's issuer has frozen the vault's own account. Nothing leaves until it thaws it.")
        if tokens is None and not to:
            return False
        if tokens is None or tokens.mint != self._at.mint or str(tokens.owner) != owner:
            problem = f"{destination} is not an account of {owner} for the vault's token"
        elif tokens.state == TokenAccountState.Frozen:
            problem = f"the token's issuer has frozen {destination}"
        else:
            return True
        raise VaultError(
            f"{problem}. Nothing is lost: name another token account of yours with --to. To open one:\n"
            f"  solana-keygen new -o account.json && spl-token create-account {self.terms.mint} account.json "
            f"--owner {owner}"
        )

    async def _collect(self, payment: _Payment, owed: int, holder: Key, proof: Proof, to: str | None) -> int:
        if not owed:
            return 0
        signer = Pubkey(holder.public)
        if not await self.require_payable(holder.address, to):
            # It is slow to load, and most holders have the account already.
            from spl.token.instructions import create_idempotent_associated_token_account

            # A deep proof leaves no room for this in the same transaction.
            opening = create_idempotent_associated_token_account(signer, signer, self._at.mint)
            await self.chain.send([opening], holder, final=False)
        paying = payment(self._at, signer, self._token_account(holder.address, to), proof)
        try:
            await self.chain.send([paying], holder, if_repeated=Reason.NOTHING_OWED)
        except VaultRefused as refusal:
            if refusal.reason != Reason.NOTHING_OWED:
                raise
            return 0
        return owed

    async def _read(self, final: bool) -> tuple[VaultState, TokenAccount]:
        vault, reserve, clock = await self.chain.accounts(self._at.vault, self._at.reserve, CLOCK, final=final)
        tokens = _as_tokens(reserve)
        if not (vault and tokens and vault.owner == self._at.program):
            raise UnsafeVault(f"there is no vault at {self.address}. Check the address and the cluster.")
        return VaultState.unpack(vault.data, now=read_clock(clock), reserves=tokens.amount), tokens

    def _message(self, proposal: Proposal) -> Message:
        """Each signer builds this for itself, so that nobody signs bytes that another has chosen."""
        if strangers := set(proposal.witnesses) - set(self.terms.witnesses):
            raise VaultError(f"{min(strangers)!r} is not a witness of the vault {self.address}.")
        instruction = instructions.propose(self._at, map(pubkey, dict.fromkeys(proposal.witnesses)), proposal.root)
        fee = PROPOSAL_FEES[proposal.fee_step]
        return compose([instruction], pubkey(proposal.payer), Blockhash(proposal.blockhash), fee)

    def _token_account(self, owner: str, named: str | None) -> Pubkey:
        return pubkey(named) if named else get_associated_token_address(pubkey(owner), self._at.mint)

    @property
    def _receipt_prefix(self) -> bytes:
        return RECEIPT_KIND + bytes(self._at.vault)


def _require_in_effect(proof: Proof, holder: Key, state: VaultState) -> None:
    """Otherwise an outdated proof could read as "nothing is owed"."""
    if proof.owner != holder.address or proof.root.digest != state.root.digest:
        raise VaultRefused(Reason.BAD_PROOF)


def _as_tokens(account: Account | None) -> TokenAccount | None:
    if not account or account.owner != TOKEN_PROGRAM_ID or len(account.data) != ACCOUNT_LEN or not any(account.data):
        return None
    return TokenAccount.from_bytes(account.data)
