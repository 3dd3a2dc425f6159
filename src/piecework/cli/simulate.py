"""`piecework simulate`."""

import asyncio
from typing import Annotated

from cyclopts import Parameter, validators

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Name
from piecework.cli.output import print_json_array, print_table, say
from piecework.protocol.records import Terms
from piecework.simulator import simulation


async def _terms_of(queue: str, client: Client) -> Terms:
    async with client.connect_async() as market:
        return simulation.in_sandbox_units(await market.session.terms(queue), market.token)


def simulate(
    *,
    queue: Name | None = None,
    seeds: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 4,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Show what each cheat gains or loses, in a market of its own that is thrown away.

    The figures are the cheater's profit: honestly, and by cheating when arbiters rule on half or on none of the
    disputes. Doing a job is taken to cost half of its reward.

    Parameters
    ----------
    queue
        Use the terms of this queue of your market. Default: those of a new queue.
    seeds
        How many plays to average, where chance has a part.
    """
    terms = simulation.default_terms() if queue is None else asyncio.run(_terms_of(queue, client))
    say("Playing each cheat. This takes about a minute.")
    findings = list(simulation.simulate(terms, seeds))
    rows = [
        {
            "cheat": found.cheat.name,
            "accounts": found.cheat.accounts,
            **{name: _signed(getattr(found, name)) for name in ("reward", "honest", "half_ruled", "none_ruled")},
            "pays": found.pays,
            "harm": f"{found.harm:.4g} {found.cheat.harm}"
            + f", and {found.corrected:.4g} until the run corrected them" * bool(found.corrected),
        }
        for found in findings
    ]
    if json:
        print_json_array(rows)
        return
    amounts = ("reward", "honest", "half ruled", "none ruled")
    cells = [[row["cheat"], *(row[name.replace(" ", "_")] for name in amounts), row["harm"]] for row in rows]
    print_table(("cheat", *amounts, "harm"), cells, right=amounts)
    paying = dict.fromkeys(found.cheat.name for found in findings if found.pays and found.cheat.accounts == 1)
    verdict = f"these beat honest play: {'; '.join(paying)}" if paying else "no cheat by one account beats honest play"
    say(f"If arbiters rule on half of the disputes, {verdict}.")


def _signed(units: int) -> str:
    return "-" * (units < 0) + simulation.TOKEN.to_text(abs(units))
