"""`piecework rotate`."""

from typing import Annotated

from cyclopts import Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client
from piecework.cli.options import as_operator
from piecework.cli.output import say
from piecework.local.home import address_of
from piecework.protocol.errors import UsageError
from piecework.protocol.fields import KeyRole


def rotate(
    role: KeyRole,
    new_key: str,
    /,
    *,
    elsewhere: Annotated[bool, Parameter(name="--key-is-elsewhere")] = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """For the operator: replace the node's key or your own. The old key, and all that it granted, stop at once.

    The account keeps its address, money and name. Clients and the audit follow by themselves. Before you replace the
    node's key, put the new file in PIECEWORK_HOME/keys on every node: the market is down until a node has it.

    Args:
        role: Whose key to replace.
        new_key: The name of an unused key on this machine, from `piecework keygen`.
        elsewhere: NEW_KEY is the address of a key on another machine. A wrong address cannot be undone.
    """
    address = address_of(new_key)
    if address == new_key and not elsewhere:
        raise UsageError(
            f"if nobody has the key of {address}, this market loses its {role} for good. "
            "Give the name of a key on this machine, or check the address and add --key-is-elsewhere."
        )
    with as_operator(client).connect() as market:
        market.send("rotate_key", role=role, key=address)
    say(f"The {role}'s key is now {address}.")
    if role == "node":
        say("Each node starts again with it, as soon as its file is in the node's PIECEWORK_HOME/keys.")
    else:
        say("Name it with --key from now on, or move its file to PIECEWORK_HOME/keys/operator.json.")
