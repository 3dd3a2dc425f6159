"""A connection to a Solana cluster: reading accounts, and seeing transactions through."""

import asyncio
import base64
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Final, Literal, Self, TypeVar

import base58
from msgspec import Struct, field
from solders.account import Account
from solders.clock import Clock
from solders.hash import Hash
from solders.instruction import Instruction
from solders.pubkey import Pubkey
from solders.token.state import Mint
from solders.transaction import Transaction
from spl.token.constants import MINT_LEN, TOKEN_PROGRAM_ID

from piecework.protocol.keys import Key
from piecework.solana.accounts import pubkey
from piecework.solana.clock import Moment
from piecework.solana.errors import (
    ChainUnavailable,
    Reason,
    TransactionExpired,
    TransactionForgotten,
    UnsafeVault,
    VaultError,
    VaultRefused,
)
from piecework.solana.rpc import InContext, PreflightFailed, Rpc
from piecework.solana.transactions import USUAL_FEES, Fee, assemble, compose, explain

T = TypeVar("T")

MAINNET_GENESIS: Final = "5eykt4UsFv8P8NJdTREpY1vzqKqZKvdpKuc147dw2N9d"

_BLOCKHASH_LIFE_BLOCKS: Final = 150
# How long a node knows of a transaction without a history, which many nodes do not keep.
_STATUS_LIFE_BLOCKS: Final = 300
_POLLS_PER_BROADCAST: Final = 5
_LOOKS: Final = 8


class _Account(Struct):
    lamports: int
    owner: str
    data: tuple[bytes, Literal["base64"]]


class _Found(Struct):
    pubkey: str
    account: _Account


class _Blockhash(Struct, rename="camel"):
    blockhash: str
    last_valid_block_height: int


class _Tip(Struct):
    slot: int = field(name="absoluteSlot")
    height: int = field(name="blockHeight")


class _Status(Struct):
    slot: int
    err: Any
    commitment: str | None = field(name="confirmationStatus")


class Chain:
    """Use it with `async with`. Whatever takes `final=False` settles for the commitment `confirmed`.

    `urls` names one or more nodes, with commas between. Whichever answers, no read is older than an earlier read of
    the same commitment, or than a transaction that this has seen land.
    """

    def __init__(self, urls: str, *, poll_s: float = 0.4, patience_s: float = 60) -> None:
        self._rpc = Rpc(urls, poll_s, patience_s)
        self._poll_s = poll_s
        self._patience_s = patience_s
        # The latest slot that is known to be final (True), and to be confirmed (False).
        self._known_slot = {True: 0, False: 0}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._rpc.close()

    # Reading

    async def genesis(self) -> str:
        """The hash that tells one cluster from another."""
        return await self._rpc.call("getGenesisHash", [], str)

    async def refuse_mainnet(self) -> None:
        if await self.genesis() == MAINNET_GENESIS:
            raise UnsafeVault(
                f"{self._rpc.name} is on mainnet, and the vault program is unaudited. Use a test cluster."
            )

    async def accounts(self, *keys: Pubkey, final: bool = True) -> list[Account | None]:
        """These accounts, all as of the same slot."""
        form = InContext[list[_Account | None]]
        reply = await self._read("getMultipleAccounts", [list(map(str, keys))], form, final, encoding="base64")
        return [Account(one.lamports, one.data[0], pubkey(one.owner)) if one else None for one in reply.value]

    async def program_accounts(
        self, program: Pubkey, *, size: int, prefix: bytes, final: bool = True
    ) -> dict[Pubkey, bytes]:
        filters = [{"dataSize": size}, {"memcmp": {"offset": 0, "bytes": base58.b58encode(prefix).decode()}}]
        options = {"encoding": "base64", "filters": filters, "withContext": True}
        reply = await self._read("getProgramAccounts", [str(program)], InContext[list[_Found]], final, **options)
        return {Pubkey.from_string(found.pubkey): found.account.data[0] for found in reply.value}

    async def decimals(self, mint: str) -> int:
        (account,) = await self.look_until(all, lambda: self.accounts(pubkey(mint), final=False))
        if not account or account.owner != TOKEN_PROGRAM_ID or len(account.data) != MINT_LEN or not any(account.data):
            raise VaultError(f"{mint} is not a classic SPL Token mint on this cluster. Token-2022 is not supported.")
        return Mint.from_bytes(account.data).decimals

    async def rent(self, size: int) -> int:
        """The lamports that an account of `size` bytes must hold."""
        return await self._rpc.call("getMinimumBalanceForRentExemption", [size], int)

    async def blockhash(self) -> tuple[Hash, int]:
        """A recent blockhash, and the last block height at which a transaction with it can land."""
        latest = (await self._read("getLatestBlockhash", [], InContext[_Blockhash], final=False)).value
        return Hash.from_string(latest.blockhash), latest.last_valid_block_height

    async def look_until(self, is_expected: Callable[[T], object], read: Callable[[], Awaitable[T]]) -> T:
        """Read again a few times while the answer is unexpected: a node may lag behind what another process saw."""
        for _ in range(_LOOKS - 1):
            if is_expected(found := await read()):
                return found
            await asyncio.sleep(self._poll_s)
        return await read()

    async def wait_until_final(self) -> None:
        """Wait until all that has been read so far is final, or lost with its fork."""
        self._note_slot(self._known_slot[False], final=True)
        await self._read("getEpochInfo", [], _Tip, final=True)

    async def _read(self, method: str, params: list[Any], form: type[T], final: bool, **options: object) -> T:
        least_slot = self._known_slot[final]
        options |= {"commitment": "finalized" if final else "confirmed", "minContextSlot": least_slot}
        reply: Any = await self._rpc.call(method, [*params, options], form, least_slot=least_slot)
        self._note_slot(reply.slot, final)
        answer: T = reply
        return answer

    def _note_slot(self, slot: int, final: bool) -> None:
        for commitment in {final, False}:
            self._known_slot[commitment] = max(self._known_slot[commitment], slot)

    # Sending

    async def send(
        self,
        instructions: Sequence[Instruction],
        payer: Key,
        *,
        final: bool = True,
        fees: Sequence[Fee] = USUAL_FEES,
        if_repeated: Reason | None = None,
    ) -> None:
        """Sign, send and wait. A transaction that expires is signed again, with the next of `fees`.

        So is one whose fate the nodes have forgotten, and the instructions must be harmless to repeat. The refusal
        `if_repeated` then shows that the forgotten one did land.
        """
        failure: TransactionExpired | TransactionForgotten | None = None
        for fee in fees:
            blockhash, last_height = await self.blockhash()
            message = compose(instructions, Pubkey(payer.public), blockhash, fee)
            transaction = assemble(message, {payer.address: payer.sign(bytes(message))})
            try:
                return await self.submit(transaction, last_height, final=final)
            except (TransactionExpired, TransactionForgotten) as error:
                failure = failure if isinstance(failure, TransactionForgotten) else error
            except VaultRefused as refusal:
                if refusal.reason == if_repeated and isinstance(failure, TransactionForgotten):
                    return None
                raise
        assert failure is not None
        raise failure

    async def submit(self, transaction: Transaction, last_height: int, *, final: bool = True) -> None:
        """Send a signed transaction, again and again, until it has landed or no longer can."""
        signature = transaction.signatures[0]
        try:
            await self._broadcast(transaction, preflight=True)
            status = await self._await_status(transaction, last_height, final)
        except TransactionForgotten:
            raise
        except ChainUnavailable as error:
            raise ChainUnavailable(f"{error} The transaction {signature} may still land: look it up first.") from error
        self._note_slot(status.slot, status.commitment == "finalized")
        if status.err is not None:
            raise explain(transaction, status.err, [])

    async def _broadcast(self, transaction: Transaction, *, preflight: bool) -> None:
        options = {
            "encoding": "base64",
            "skipPreflight": not preflight,
            "preflightCommitment": "confirmed",
            "minContextSlot": self._known_slot[False],
        }
        try:
            await self._rpc.call("sendTransaction", [base64.b64encode(bytes(transaction)).decode(), options], str)
        except PreflightFailed as failure:
            # A request whose reply was lost is repeated, and the first copy may have landed. Its status will tell.
            if failure.error not in ("AlreadyProcessed", "BlockhashNotFound"):
                raise explain(transaction, failure.error, failure.logs) from None

    async def _await_status(self, transaction: Transaction, last_height: int, final: bool) -> _Status:
        signature, form = str(transaction.signatures[0]), InContext[tuple[_Status | None]]
        tip, moved_at = _Tip(0, 0), time.monotonic()
        polls = itertools.cycle(range(_POLLS_PER_BROADCAST, 0, -1))
        while True:
            if is_due := next(polls) == 1:
                before, tip = tip, await self._read("getEpochInfo", [], _Tip, final=True)
                if tip != before:
                    moved_at = time.monotonic()
                elif time.monotonic() - moved_at >= self._patience_s:
                    raise ChainUnavailable(f"the cluster has halted, or {self._rpc.name} has stopped following it.")
            # A node that has not reached the tip would not know of a transaction that landed just before it.
            reply = await self._rpc.call("getSignatureStatuses", [[signature]], form, least_slot=tip.slot)
            if (status := reply.value[0]) is not None:
                if status.commitment == "finalized" or (status.commitment == "confirmed" and not final):
                    return status
            elif tip.height > last_height:
                highest_possible = tip.height + reply.slot - tip.slot
                if highest_possible - (last_height - _BLOCKHASH_LIFE_BLOCKS) >= _STATUS_LIFE_BLOCKS:
                    raise TransactionForgotten(f"the transaction {signature} is too old for the RPC node to know of.")
                raise TransactionExpired("the transaction expired before it landed, and nothing moved. Try again.")
            elif is_due:
                with suppress(ChainUnavailable):
                    await self._broadcast(transaction, preflight=False)
            await asyncio.sleep(self._poll_s)


def read_clock(account: Account | None) -> Moment:
    if account is None:
        raise ChainUnavailable("the RPC node has no clock account. Use another node.")
    clock = Clock.from_bytes(account.data)
    return Moment(clock.unix_timestamp, clock.slot)
