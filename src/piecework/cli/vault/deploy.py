"""`piecework vault deploy`."""

import os
from datetime import timedelta
from typing import Annotated, Final

from cyclopts import Parameter

from piecework.cli.chain import DEFAULT_CLUSTER, Cluster
from piecework.cli.common import DEFAULT_CLIENT, Client, Duration, Json
from piecework.cli.output import UsageError, print_json, say
from piecework.local.home import load_key

# Half of it must be enough to lose a veto to an expired blockhash, and to send another.
_SHORTEST_DELAY: Final = timedelta(minutes=10)
_MOST_DECIMALS: Final = 18


async def deploy(
    *,
    mint: Annotated[str, Parameter(metavar="ADDRESS")],
    witness: Annotated[tuple[str, ...], Parameter(metavar="ADDRESS")],
    threshold: int | None = None,
    veto_delay: Duration = timedelta(hours=1),
    escape_after: Duration = timedelta(days=7),
    program: Annotated[str | None, Parameter(metavar="ADDRESS")] = None,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
    cluster: Cluster = DEFAULT_CLUSTER,
) -> None:
    """Make a vault for a new market, and print its address. Its terms never change. Refused on mainnet.

    The key pays in SOL, and gets no power over the vault.

    Parameters
    ----------
    mint
        The token, which must be a classic SPL Token.
    witness
        A witness's address. Once for each, up to 9.
    threshold
        How many witnesses must sign a root. Default: a bare majority.
    veto_delay
        How long any witness can veto a root. At least 10m.
    escape_after
        How long the vault goes without a new root before it freezes. At least 10 veto delays.
    program
        The program of an earlier vault, to save deploying it again.
    """
    async with cluster.connect() as chain:
        from piecework.solana.accounts import Terms
        from piecework.solana.program import deploy_program
        from piecework.solana.vault import Vault

        if veto_delay < _SHORTEST_DELAY:
            raise UsageError("--veto-delay is at least 10m, so that a witness has time to land a veto.")
        terms = Terms(
            market=os.urandom(32),
            mint=mint,
            witnesses=witness,
            threshold=len(witness) // 2 + 1 if threshold is None else threshold,
            veto_delay_s=int(veto_delay.total_seconds()),
            escape_after_s=int(escape_after.total_seconds()),
        )
        payer = load_key(client.key)
        await chain.refuse_mainnet()
        if (decimals := await chain.decimals(mint)) > _MOST_DECIMALS:
            raise UsageError(f"a market's token has at most {_MOST_DECIMALS} decimals, and {mint} has {decimals}.")
        if program is None:
            program = await deploy_program(chain, payer)
            say(f"Deployed the program with no upgrade authority. To use it again: --program {program}")
        vault = await Vault.create(chain, program, terms, payer)
    if json:
        print_json({"vault": vault.address, "program": program, "market": terms.market.hex()})
    else:
        print(vault.address)
    say(
        "The program is unaudited: use test tokens only. The escape time is running, so start these soon:\n"
        f"  piecework witness {vault.address} --key KEY --url MARKET_URL   # each witness\n"
        f"  piecework serve --vault {vault.address} --witness WITNESS_URL ..."
    )
