"""`piecework block` and `piecework unblock`."""

from typing import Annotated

from cyclopts import Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.names import Names
from piecework.cli.output import print_json, say
from piecework.local.home import address_of
from piecework.protocol.queries import GetBalance

Worker = Annotated[str, Parameter(metavar="KEY", help="The worker's address, or a local key's name.")]


def block(worker: Worker | None = None, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Keep a worker from all your jobs and auctions, or with no KEY, list those that you block.

    It can finish the work that it holds.
    """
    names = Names()
    with client.connect() as market:
        if worker is not None:
            market.block(worker)
            say(f"Blocked {names.full(address_of(worker))}. To undo it: piecework unblock {worker}")
        blocked = market.read(GetBalance(market.address)).blocked
    if json:
        print_json(blocked)
    elif worker is None and blocked:
        print(*map(names.full, blocked), sep="\n")
    elif worker is None:
        say("You block nobody.")


def unblock(worker: Worker, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """Let a worker that you blocked take your jobs and bid in your auctions again."""
    with client.connect() as market:
        market.unblock(worker)
    say(f"{Names().full(address_of(worker))} may take your jobs again.")
