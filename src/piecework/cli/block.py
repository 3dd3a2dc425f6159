"""`piecework block` and `piecework unblock`."""

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Member
from piecework.cli.output import print_json, say
from piecework.protocol.queries import GetBalance


def block(worker: Member | None = None, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Keep a worker from all your jobs and auctions, or without one, list those that you block.

    It can finish the work that it holds.
    """
    with client.connect() as market:
        names = market.names
        if worker is not None:
            market.block(worker)
            say(f"Blocked {names.full(market.address_of(worker))}. To undo it: piecework unblock {worker}")
        blocked = market.read(GetBalance(market.account)).blocked
    if json:
        print_json(blocked)
    elif worker is None and blocked:
        print(*map(names.full, blocked), sep="\n")
    elif worker is None:
        say("You block nobody.")


def unblock(worker: Member, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """Let a worker that you blocked take your jobs and bid in your auctions again."""
    with client.connect() as market:
        market.unblock(worker)
        say(f"{market.names.full(market.address_of(worker))} may take your jobs again.")
