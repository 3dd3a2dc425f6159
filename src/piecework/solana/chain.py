"""A connection to a Solana RPC node: reading accounts, and seeing transactions through."""

import asyncio
import logging
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, Final, Self, TypeVar
from urllib.parse import urlsplit

import base58
import httpx2
import msgspec
from solana.exceptions import SolanaRpcException
from solana.rpc.async_api import AsyncClient
from solana.rpc.commitment import Commitment
from solana.rpc.core import RPCException
from solana.rpc.models import MemcmpOpts
from solders.account import Account
from solders.clock import Clock
from solders.errors import SerdeJSONError
from solders.hash import Hash
from solders.instruction import Instruction
from solders.message import Message
from solders.pubkey import Pubkey
from solders.rpc.errors import SendTransactionPreflightFailureMessage
from solders.signature import Signature
from solders.sysvar import CLOCK
from solders.token.state import Mint
from solders.transaction import Transaction
from solders.transaction_status import (
    InstructionErrorCustom,
    TransactionConfirmationStatus,
    TransactionErrorFieldless,
    TransactionErrorInstructionError,
    TransactionErrorInsufficientFundsForRent,
)
from spl.token.constants import MINT_LEN, TOKEN_PROGRAM_ID

from piecework.client.proxies import route_to
from piecework.protocol.keys import Key
from piecework.solana.accounts import pubkey
from piecework.solana.errors import (
    ChainUnavailable,
    Reason,
    TransactionFailed,
    UnsafeVault,
    VaultError,
    VaultRefused,
)

MAX_TRANSACTION_BYTES: Final = 1232
MAINNET_GENESIS: Final = "5eykt4UsFv8P8NJdTREpY1vzqKqZKvdpKuc147dw2N9d"

_PREFLIGHT_FAILED = -32002
_Reply = TypeVar("_Reply")

# It logs the URL of every request, with any API key in it.
logging.getLogger("httpx2").setLevel(logging.WARNING)


class _RpcError(msgspec.Struct):
    code: int
    message: str
    data: Any = None


class _Envelope(msgspec.Struct):
    error: _RpcError | None = None


class Chain:
    """Use it with `async with`. Whatever takes `final=False` settles for the commitment `confirmed`."""

    def __init__(self, url: str, *, poll_s: float = 0.4) -> None:
        try:
            parts = urlsplit(url)
            # Providers put API keys in the rest of the URL, which is why messages name only this.
            self._node = f"{parts.hostname}:{parts.port}" if parts.port else parts.hostname
            usable = parts.scheme in ("http", "https") and parts.hostname and url.isprintable()
        except ValueError:
            usable = False
        if not usable:
            raise VaultError("the RPC node's address is not a URL. It starts with https:// or http://.")
        route = route_to(url)
        self._node = f"{self._node}{route.via}"
        # solana-py's own session picks a proxy by other rules than ours, so it is replaced before it is ever used.
        # Naming any proxy keeps it from reading the environment meanwhile, where a SOCKS proxy would make it raise.
        self._rpc = AsyncClient(url, Commitment.CONFIRMED, proxy="http://localhost")
        self._rpc._provider.session = httpx2.AsyncClient(
            transport=httpx2.AsyncHTTPTransport(proxy=str(route.proxy) if route.proxy else None, http2=True),
            timeout=30,
            event_hooks={"response": [self._raise_node_error]},
        )
        self._poll_s = poll_s

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._rpc.close()

    async def genesis(self) -> str:
        """The hash that tells one cluster from another."""
        return str((await self._ask(self._rpc.get_genesis_hash())).value)

    async def refuse_mainnet(self) -> None:
        if await self.genesis() == MAINNET_GENESIS:
            raise UnsafeVault(f"{self._node} is on mainnet, and the vault program is unaudited. Use a test cluster.")

    async def accounts(self, *keys: Pubkey, final: bool = True) -> list[Account | None]:
        """These accounts, all as of the same slot."""
        return (await self._ask(self._rpc.get_multiple_accounts(list(keys), _commitment(final)))).value

    async def program_accounts(
        self, program: Pubkey, *, size: int, prefix: bytes, final: bool = True
    ) -> dict[Pubkey, bytes]:
        filters: list[int | MemcmpOpts] = [size, MemcmpOpts(offset=0, bytes=base58.b58encode(prefix).decode())]
        reply = await self._ask(self._rpc.get_program_accounts(program, _commitment(final), "base64", filters=filters))
        return {found.pubkey: found.account.data for found in reply.value}

    async def now_s(self, *, final: bool = True) -> int:
        """The chain's clock, in Unix seconds."""
        (clock,) = await self.accounts(CLOCK, final=final)
        return read_clock(clock)

    async def decimals(self, mint: str) -> int:
        (account,) = await self.accounts(pubkey(mint), final=False)
        if not account or account.owner != TOKEN_PROGRAM_ID or len(account.data) != MINT_LEN or not any(account.data):
            raise VaultError(f"{mint} is not a classic SPL Token mint on this cluster. Token-2022 is not supported.")
        return Mint.from_bytes(account.data).decimals

    async def rent(self, size: int) -> int:
        """The lamports that an account of `size` bytes must hold."""
        return (await self._ask(self._rpc.get_minimum_balance_for_rent_exemption(size))).value

    async def blockhash(self) -> tuple[Hash, int]:
        """A recent blockhash, and the last block height at which a transaction with it can land."""
        latest = (await self._ask(self._rpc.get_latest_blockhash())).value
        return latest.blockhash, latest.last_valid_block_height

    async def send(self, instructions: Sequence[Instruction], payer: Key, *cosigners: Key, final: bool = True) -> str:
        """Sign, send and wait. Returns the transaction's signature."""
        blockhash, last_height = await self.blockhash()
        message = Message.new_with_blockhash(instructions, Pubkey(payer.public), blockhash)
        signatures = {key.address: key.sign(bytes(message)) for key in (payer, *cosigners)}
        return await self.submit(assemble(message, signatures), last_height, final=final)

    async def submit(self, transaction: Transaction, last_height: int, *, final: bool = True) -> str:
        """Send a signed transaction, and wait until it has landed or no longer can."""
        signature = transaction.signatures[0]
        try:
            await self._ask(self._broadcast(transaction))
            while not await self._has_landed(transaction, last_height, final):
                await asyncio.sleep(self._poll_s)
        except ChainUnavailable as error:
            raise ChainUnavailable(f"{error} The transaction {signature} may still land: look it up first.") from error
        return str(signature)

    async def _broadcast(self, transaction: Transaction) -> None:
        try:
            await self._rpc.send_raw_transaction(bytes(transaction))
        except RPCException as error:
            reply = error.args[0]
            if not isinstance(reply, SendTransactionPreflightFailureMessage):
                raise
            # solana-py repeats a request whose reply was lost, and the first copy may have landed.
            if reply.data.err != TransactionErrorFieldless.AlreadyProcessed:
                raise _explain(transaction, reply.data.err, reply.data.logs or []) from None

    async def _has_landed(self, transaction: Transaction, last_height: int, final: bool) -> bool:
        # The height is read first: a transaction that is unknown after it has passed can never land.
        height = (await self._ask(self._rpc.get_block_height(Commitment.FINALIZED))).value
        lookup = self._rpc.get_signature_statuses(transaction.signatures[:1], search_transaction_history=True)
        (status,) = (await self._ask(lookup)).value
        if status is None:
            if height > last_height:
                raise TransactionFailed("the transaction expired before it landed, and nothing moved. Try again.")
            return False
        reached = status.confirmation_status
        is_confirmed = reached == TransactionConfirmationStatus.Confirmed
        if not (reached == TransactionConfirmationStatus.Finalized or (is_confirmed and not final)):
            return False
        if status.err is not None:
            raise _explain(transaction, status.err, [])
        return True

    async def _ask(self, request: Awaitable[_Reply]) -> _Reply:
        try:
            return await request
        except SolanaRpcException as error:
            # Only a proxy's refusal is quoted, because other errors may have the whole URL in them.
            cause = error.__cause__
            reason = cause if isinstance(cause, httpx2.ProxyError) else type(cause).__name__
            raise ChainUnavailable(f"the RPC node {self._node} failed: {reason}.") from None
        except (RPCException, SerdeJSONError, msgspec.DecodeError):
            raise ChainUnavailable(f"{self._node} does not answer as a Solana RPC node does.") from None

    async def _raise_node_error(self, response: httpx2.Response) -> None:
        """Raise the node's errors before solders reads them: it panics on some, and takes others for results."""
        if not response.is_success:
            raise ChainUnavailable(f"the RPC node {self._node} answered with HTTP status {response.status_code}.")
        error = msgspec.json.decode(await response.aread(), type=_Envelope).error
        if error and not (error.code == _PREFLIGHT_FAILED and error.data):
            raise ChainUnavailable(f"the RPC node {self._node} gave the error {error.code}, {error.message[:200]!r}.")


def read_clock(account: Account | None) -> int:
    if account is None:
        raise ChainUnavailable("the RPC node has no clock account. Use another node.")
    return Clock.from_bytes(account.data).unix_timestamp


def assemble(message: Message, signatures: Mapping[str, bytes]) -> Transaction:
    """The transaction, given each signer's signature by its address."""
    signers = [str(key) for key in message.signer_keys()]
    transaction = Transaction.populate(message, [Signature(signatures[signer]) for signer in signers])
    if (size := len(bytes(transaction))) > MAX_TRANSACTION_BYTES:
        raise TransactionFailed(f"the transaction has {size} bytes, and a cluster takes {MAX_TRANSACTION_BYTES}.")
    return transaction


def _commitment(final: bool) -> Commitment:
    return Commitment.FINALIZED if final else Commitment.CONFIRMED


def _explain(transaction: Transaction, error: object, logs: Sequence[str]) -> VaultError:
    if isinstance(error, TransactionErrorInstructionError):
        if isinstance(error.err, InstructionErrorCustom) and min(Reason) <= error.err.code <= max(Reason):
            return VaultRefused(Reason(error.err.code))
    elif error == TransactionErrorFieldless.BlockhashNotFound:
        return TransactionFailed("the transaction's blockhash has expired or is unknown, and nothing moved. Try again.")
    if (
        error in (TransactionErrorFieldless.AccountNotFound, TransactionErrorFieldless.InsufficientFundsForFee)
        or isinstance(error, TransactionErrorInsufficientFundsForRent)
        or any("insufficient lamports" in line for line in logs)
    ):
        payer = transaction.message.account_keys[0]
        return TransactionFailed(f"{payer} has too little SOL for the fee and the rent. Send it some and try again.")
    return TransactionFailed(f"the transaction failed, and no token moved: {error}. Its log ends: {logs[-4:]}")
