"""Checking that a deployed program is the vault program, and cannot change."""

from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Final

from solders.pubkey import Pubkey

from piecework.solana.accounts import pubkey
from piecework.solana.chain import Chain
from piecework.solana.errors import UnsafeVault

LOADER: Final = Pubkey.from_string("BPFLoaderUpgradeab1e11111111111111111111111")
CODE_HEADER_BYTES: Final = 45

_PROGRAM_STATE: Final = (2).to_bytes(4, "little")
_HAS_AUTHORITY: Final = 12
# The first release's program. It counts no slots, so its vaults are open only for taking tokens out.
_FIRST_PROGRAM_BYTES: Final = 11920
_FIRST_PROGRAM_SHA256: Final = "73c0979801ed2649d7588bff5cfcd30190de01ad5c05104ccb80ea9d6398a1eb"


@cache
def program_bytes() -> bytes:
    """The compiled program that ships in this package."""
    return (files(__package__) / "vault.sbpf").read_bytes()


def code_address(program: Pubkey) -> Pubkey:
    """Where the loader keeps a program's bytes and its upgrade authority."""
    return Pubkey.find_program_address([bytes(program)], LOADER)[0]


async def verify_program(chain: Chain, program: str) -> bool:
    """Raise UnsafeVault unless `program` is a vault program that nobody can change. False for the first release's."""
    key = pubkey(program)
    entry, code = await chain.look_until(all, lambda: chain.accounts(key, code_address(key)))
    if not (entry and code and entry.owner == LOADER and entry.data == _PROGRAM_STATE + bytes(code_address(key))):
        raise UnsafeVault(f"{program} is not a deployed vault program. Check the address and the cluster.")
    if code.data[_HAS_AUTHORITY]:
        raise UnsafeVault(f"the program {program} has an upgrade authority, which could take every token.")
    # The loader may have left room after the code.
    deployed = code.data[CODE_HEADER_BYTES:].rstrip(b"\0")
    if deployed == program_bytes().rstrip(b"\0"):
        return True
    if sha256(deployed.ljust(_FIRST_PROGRAM_BYTES, b"\0")).hexdigest() == _FIRST_PROGRAM_SHA256:
        return False
    raise UnsafeVault(f"the program {program} is not the vault program of this version of Piecework.")
