"""Making the vault of a new market."""

from collections.abc import Callable
from typing import Final

from piecework.protocol.keys import Key
from piecework.solana.accounts import Terms
from piecework.solana.chain import Chain
from piecework.solana.errors import VaultError
from piecework.solana.program import deploy_program
from piecework.solana.vault import Vault

_MOST_DECIMALS: Final = 18


async def deploy_vault(
    chain: Chain, terms: Terms, payer: Key, program: str | None, say: Callable[[str], None]
) -> Vault:
    """Without a `program`, it deploys one first. The cluster and the token are checked before anything is spent."""
    await chain.refuse_mainnet()
    if (decimals := await chain.decimals(terms.mint)) > _MOST_DECIMALS:
        raise VaultError(f"a market's token has at most {_MOST_DECIMALS} decimals, and {terms.mint} has {decimals}.")
    if program is None:
        program = await deploy_program(chain, payer)
        say(f"Deployed the program with no upgrade authority. To use it again: --program {program}")
    return await Vault.create(chain, program, terms, payer)
