"""`piecework transaction`."""

import re
from typing import Annotated

from cyclopts import Parameter, validators

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.output import print_json, print_table, say
from piecework.protocol.errors import UsageError
from piecework.protocol.json_form import to_json
from piecework.protocol.queries import GetFate
from piecework.protocol.transactions import Outcome


def transaction(
    id: str,
    /,
    *,
    expires: Annotated[int, Parameter(metavar="MS", validator=validators.Number(gte=0, lt=2**63))] | None = None,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Find out whether a transaction whose reply was lost is `committed`, `pending` or `never` will be.

    Args:
        id: The id in the error message.
        expires: Its expiry, from the same message. Without it the answer cannot be `never`.
    """
    if not re.fullmatch("[0-9a-f]{64}", id):
        raise UsageError(f"a transaction's id is 64 lower-case hex digits, not {id!r}.")
    with client.connect() as market:
        fate = market.read(GetFate(id, expires))
    if json:
        print_json({"id": id, "status": fate.status, "entry": fate.committed_at, "outcomes": to_json(fate.outcomes)})
        return
    print(fate.status, flush=True)
    if fate.status == "committed":
        print_table(("instruction", "outcome"), enumerate(map(_described, fate.outcomes), 1))
    elif fate.status == "never":
        say("It expired without being committed. Nothing changed, and it is safe to do it again.")
    elif expires is None:
        say("It has not been committed so far. Add --expires to learn whether it still can be.")
    else:
        say("It has not been committed so far, and still can be. Ask again in a minute.")


def _described(outcome: Outcome) -> str:
    if outcome.code is not None:
        return f"refused ({outcome.code}): {outcome.message}"
    jobs = outcome.jobs or ([outcome.job] if outcome.job else [])
    return ", ".join(["done", *(f"job {id}" for id in jobs), *([f"task {outcome.task}"] if outcome.task else [])])
