"""Deploying the vault program for good, and checking that a deployed one is this program and cannot change."""

import asyncio
import struct
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Final

from solders.instruction import AccountMeta, Instruction
from solders.pubkey import Pubkey
from solders.system_program import ID as SYSTEM_PROGRAM
from solders.system_program import create_account
from solders.sysvar import CLOCK, RENT

from piecework.protocol.keys import Key
from piecework.solana.accounts import pubkey
from piecework.solana.chain import Chain
from piecework.solana.errors import TransactionFailed, UnsafeVault, VaultError
from piecework.solana.instructions import account

LOADER: Final = Pubkey.from_string("BPFLoaderUpgradeab1e11111111111111111111111")

_INITIALIZE_BUFFER, _WRITE, _DEPLOY, _SET_AUTHORITY, _CLOSE = 0, 1, 2, 4, 5
_PROGRAM_STATE = (2).to_bytes(4, "little")
_PROGRAM_SIZE, _BUFFER_HEADER, _CODE_HEADER, _HAS_AUTHORITY = 36, 37, 45, 12
_CHUNK_BYTES = 1000
_FEES_LAMPORTS = 1_000_000
_LAMPORTS_PER_SOL = 10**9


@cache
def program_bytes() -> bytes:
    """The compiled program that ships in this package."""
    return (files(__package__) / "vault.sbpf").read_bytes()


def code_address(program: Pubkey) -> Pubkey:
    """Where the loader keeps a program's bytes and its upgrade authority."""
    return Pubkey.find_program_address([bytes(program)], LOADER)[0]


async def deploy_program(chain: Chain, payer: Key) -> str:
    """Deploy the program with no upgrade authority, and return its address. Any number of vaults can share it."""
    await chain.refuse_mainnet()
    code, buffer, program = program_bytes(), Key.generate(), Key.generate()
    await _require_funds(chain, payer, len(code))
    at_buffer, at_program = Pubkey(buffer.public), Pubkey(program.public)
    authority = account(Pubkey(payer.public), signs=True, changes=True)
    in_buffer, in_code = account(at_buffer, changes=True), account(code_address(at_program), changes=True)

    create_buffer = await _create(chain, payer, at_buffer, _BUFFER_HEADER + len(code))
    await chain.send([create_buffer, _load(_INITIALIZE_BUFFER, [in_buffer, authority])], payer, buffer, final=False)
    try:
        writes = [_write([in_buffer, authority], code, offset) for offset in range(0, len(code), _CHUNK_BYTES)]
        sends = [chain.send([write], payer, final=False) for write in writes]
        for outcome in await asyncio.gather(*sends, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
        sysvars = map(account, (RENT, CLOCK, SYSTEM_PROGRAM))
        deploy_accounts = [authority, in_code, account(at_program, changes=True), in_buffer, *sysvars, authority]
        # One transaction, so that at no moment does the program exist with an authority.
        finish = [
            await _create(chain, payer, at_program, _PROGRAM_SIZE),
            _load(_DEPLOY, deploy_accounts, struct.pack("<Q", len(code))),
            _load(_SET_AUTHORITY, [in_code, authority]),
        ]
        await chain.send(finish, payer, program)
    except BaseException:
        # The buffer holds nearly all of the rent.
        with suppress(VaultError):
            await chain.send([_load(_CLOSE, [in_buffer, authority, authority])], payer, final=False)
        raise
    return program.address


async def verify_program(chain: Chain, program: str) -> None:
    """Raise UnsafeVault unless `program` has exactly the bytes in this package, and nobody can change them."""
    key = pubkey(program)
    entry, code = await chain.accounts(key, code_address(key))
    if not (entry and code and entry.owner == LOADER and entry.data == _PROGRAM_STATE + bytes(code_address(key))):
        raise UnsafeVault(f"{program} is not a deployed vault program. Check the address and the cluster.")
    if code.data[_HAS_AUTHORITY]:
        raise UnsafeVault(f"the program {program} has an upgrade authority, which could take every token.")
    deployed = code.data[_CODE_HEADER:]
    if deployed != program_bytes().ljust(len(deployed), b"\0"):
        raise UnsafeVault(f"the program {program} is not the vault program of this version of Piecework.")


async def _require_funds(chain: Chain, payer: Key, code_size: int) -> None:
    # The loader hands the buffer's rent back before it charges for the code.
    needed = await chain.rent(_CODE_HEADER + code_size) + await chain.rent(_PROGRAM_SIZE) + _FEES_LAMPORTS
    (wallet,) = await chain.accounts(Pubkey(payer.public), final=False)
    if (lamports := wallet.lamports if wallet else 0) < needed:
        raise TransactionFailed(
            f"deploying needs {needed / _LAMPORTS_PER_SOL:.9f} SOL, but {payer.address} has "
            f"{lamports / _LAMPORTS_PER_SOL:.9f}. Send it the rest and try again."
        )


async def _create(chain: Chain, payer: Key, key: Pubkey, size: int) -> Instruction:
    lamports = await chain.rent(size)
    return create_account(
        {"from_pubkey": Pubkey(payer.public), "to_pubkey": key, "lamports": lamports, "space": size, "owner": LOADER}
    )


def _write(accounts: list[AccountMeta], code: bytes, offset: int) -> Instruction:
    chunk = code[offset : offset + _CHUNK_BYTES]
    return _load(_WRITE, accounts, struct.pack("<IQ", offset, len(chunk)) + chunk)


def _load(tag: int, accounts: list[AccountMeta], arguments: bytes = b"") -> Instruction:
    return Instruction(LOADER, struct.pack("<I", tag) + arguments, accounts)
