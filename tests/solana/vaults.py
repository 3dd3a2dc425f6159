"""Short cuts to a vault on a LocalRpc, for tests that are about something else."""

import os

from solders.pubkey import Pubkey

from piecework.protocol.keys import Key
from piecework.solana.accounts import Terms
from piecework.solana.program import program_bytes
from piecework.solana.vault import Vault


def install_program(rpc, code=None):
    """The program's address. It has no upgrade authority, as after `deploy_program`, and is there at once."""
    program = Pubkey.new_unique()
    with rpc.svm() as svm:
        svm.add_program(program, code or program_bytes())
    return str(program)


async def new_vault(rpc, chain, mint, witnesses, **terms):
    payer = Key.generate()
    rpc.fund(payer)
    terms = {"market": os.urandom(32), "threshold": len(witnesses) // 2 + 1} | terms
    terms = Terms(mint=mint.address, witnesses=tuple(key.address for key in witnesses), **terms)
    return await Vault.create(chain, install_program(rpc), terms, payer)


async def post_root(vault, root, payer, witnesses):
    proposal = await vault.draft(root, payer.address, [key.address for key in witnesses])
    endorsements = {key.address: vault.endorse(proposal, key) for key in witnesses if key is not payer}
    await vault.propose(proposal, payer, endorsements)
