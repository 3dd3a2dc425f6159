"""Deploying the program and a vault, in steps that the same command takes up again after any interruption.

The program and its buffer live at addresses that follow from the payer and the code. So the chain itself says how
far an earlier attempt got, and there is no key to lose.
"""

import asyncio
import itertools
import struct
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from typing import Final

from msgspec.structs import replace
from solders.account import Account
from solders.instruction import AccountMeta, Instruction
from solders.pubkey import Pubkey
from solders.system_program import ID as SYSTEM_PROGRAM
from solders.system_program import allocate_with_seed, transfer
from solders.sysvar import CLOCK, RENT

from piecework.local.home import private_folder
from piecework.protocol.keys import Key
from piecework.solana.accounts import Terms
from piecework.solana.chain import Chain
from piecework.solana.errors import TransactionExpired, TransactionFailed, UnsafeVault, VaultError
from piecework.solana.files import locked, read_record, write_record
from piecework.solana.instructions import account
from piecework.solana.program import CODE_HEADER_BYTES, LOADER, code_address, program_bytes, verify_program
from piecework.solana.vault import Vault

_INITIALIZE_BUFFER, _WRITE, _DEPLOY, _SET_AUTHORITY, _CLOSE = 0, 1, 2, 4, 5
_PROGRAM_BYTES: Final = 36
_BUFFER_HEADER_BYTES: Final = 37
# This leaves room for a priority fee in the transaction.
_CHUNK_BYTES: Final = 950
_FEES_LAMPORTS: Final = 1_000_000
_LAMPORTS_PER_SOL: Final = 10**9
_MOST_DECIMALS: Final = 18
_TRIES: Final = 3

Say = Callable[[str], None]


@asynccontextmanager
async def deploy_vault(chain: Chain, terms: Terms, payer: Key, program: str | None, say: Say) -> AsyncIterator[Vault]:
    """Without a `program`, it deploys one first. The cluster and the token are checked before anything is spent.

    Until the block has ended, another call with the same terms gives the same vault, whatever `terms.market` is.
    """
    await chain.refuse_mainnet()
    if (decimals := await chain.decimals(terms.mint)) > _MOST_DECIMALS:
        raise VaultError(f"a market's token has at most {_MOST_DECIMALS} decimals, and {terms.mint} has {decimals}.")
    asked = sha256(payer.public + replace(terms, market=bytes(32)).pack()).hexdigest()
    note = private_folder("vaults") / f"deploy-{asked[:16]}.json"
    with locked(note, "a deployment"):
        terms = read_record(note, Terms) or terms
        write_record(note, terms)
        program = program or await deploy_program(chain, payer, say)
        yield await Vault.create(chain, program, terms, payer)
        note.unlink()


async def deploy_program(chain: Chain, payer: Key, say: Say = lambda _: None) -> str:
    """The payer's copy of the program, with no upgrade authority, deployed if need be. Vaults can share it."""
    await chain.refuse_mainnet()
    deployment = _Deployment(chain, payer, say)
    try:
        for _ in range(_TRIES - 1):
            try:
                return await deployment.finish()
            except TransactionExpired:
                raise
            except TransactionFailed:
                # A transaction of an earlier attempt may have landed meanwhile, so look at the chain again.
                continue
        return await deployment.finish()
    except (TransactionFailed, asyncio.CancelledError):
        with suppress(VaultError):
            await deployment.close_buffer()
        raise


class _Deployment:
    def __init__(self, chain: Chain, payer: Key, say: Say) -> None:
        self._chain = chain
        self._payer = payer
        self._say = say
        self._wallet = Pubkey(payer.public)
        self._authority = account(self._wallet, signs=True, changes=True)
        self._buffer = self._address("buffer")
        self._in_buffer = account(self._buffer, changes=True)

    async def finish(self) -> str:
        for number in itertools.count():
            name = f"program{number}"
            program = self._address(name)
            entry, code = await self._chain.accounts(program, code_address(program), final=False)
            if code is None:
                await self._fill_buffer()
                await self._deploy(name, entry)
                self._say(f"Deployed the program with no upgrade authority. Others can use it: --program {program}")
                break
            # Anybody can spoil an address by sending lamports to its code's account, and the next one then serves.
            if code.owner == LOADER:
                await self._chain.wait_until_final()
                with suppress(UnsafeVault):
                    await verify_program(self._chain, str(program))
                    await self.close_buffer()
                    self._say(f"Using the program that this key has deployed before: {program}")
                    break
        return str(program)

    async def close_buffer(self) -> None:
        """Take back the rent that the buffer holds, if there is one."""
        (buffer,) = await self._chain.accounts(self._buffer, final=False)
        if buffer and buffer.owner == LOADER:
            await self._send(_load(_CLOSE, [self._in_buffer, self._authority, self._authority]))

    async def _fill_buffer(self) -> None:
        code, accounts = program_bytes(), [self._in_buffer, self._authority]
        wallet, buffer = await self._chain.accounts(self._wallet, self._buffer, final=False)
        await self._require_funds(_lamports(wallet), _lamports(buffer))
        self._say(
            f"The program's rent waits at {self._buffer} until it is deployed. "
            "If this is cut short, run the same command again."
        )
        written = buffer.data[_BUFFER_HEADER_BYTES:] if buffer else b""
        if not written:
            opening = await self._open("buffer", buffer, _BUFFER_HEADER_BYTES + len(code))
            await self._send(*opening, _load(_INITIALIZE_BUFFER, accounts))
        # One at a time, which stays well within a public node's rate limit.
        for offset in range(0, len(code), _CHUNK_BYTES):
            if (chunk := code[offset : offset + _CHUNK_BYTES]) != written[offset : offset + _CHUNK_BYTES]:
                await self._send(_load(_WRITE, accounts, struct.pack("<IQ", offset, len(chunk)) + chunk))

    async def _deploy(self, name: str, entry: Account | None) -> None:
        program, authority = self._address(name), self._authority
        in_code, sysvars = account(code_address(program), changes=True), map(account, (RENT, CLOCK, SYSTEM_PROGRAM))
        accounts = [authority, in_code, account(program, changes=True), self._in_buffer, *sysvars, authority]
        # One transaction, so that at no moment does the program exist with an authority.
        await self._send(
            *await self._open(name, entry, _PROGRAM_BYTES),
            _load(_DEPLOY, accounts, struct.pack("<Q", len(program_bytes()))),
            _load(_SET_AUTHORITY, [in_code, authority]),
            final=True,
        )

    async def _require_funds(self, in_wallet: int, in_buffer: int) -> None:
        # The loader hands the buffer's rent back before it charges for the code.
        rents = [await self._chain.rent(size) for size in (CODE_HEADER_BYTES + len(program_bytes()), _PROGRAM_BYTES)]
        # Fees are counted only at the start, or an attempt that has paid some could not go on.
        needed = sum(rents) - in_buffer if in_buffer else sum(rents) + _FEES_LAMPORTS
        if in_wallet < needed:
            raise TransactionFailed(
                f"deploying needs {needed / _LAMPORTS_PER_SOL:.9f} SOL, but {self._payer.address} has "
                f"{in_wallet / _LAMPORTS_PER_SOL:.9f}. Send it the rest and try again."
            )

    async def _open(self, name: str, found: Account | None, size: int) -> list[Instruction]:
        """In two steps, because creating an account fails once anybody has sent its address a lamport."""
        address, missing = self._address(name), max(await self._chain.rent(size) - _lamports(found), 0)
        return [
            allocate_with_seed(
                {"address": address, "base": self._wallet, "seed": _seed(name), "space": size, "owner": LOADER}
            ),
            transfer({"from_pubkey": self._wallet, "to_pubkey": address, "lamports": missing}),
        ]

    def _address(self, name: str) -> Pubkey:
        return Pubkey.create_with_seed(self._wallet, _seed(name), LOADER)

    async def _send(self, *instructions: Instruction, final: bool = False) -> None:
        await self._chain.send(instructions, self._payer, final=final)


def _seed(name: str) -> str:
    return f"{sha256(program_bytes()).hexdigest()[:16]}-{name}"


def _lamports(found: Account | None) -> int:
    return found.lamports if found else 0


def _load(tag: int, accounts: list[AccountMeta], arguments: bytes = b"") -> Instruction:
    return Instruction(LOADER, struct.pack("<I", tag) + arguments, accounts)
