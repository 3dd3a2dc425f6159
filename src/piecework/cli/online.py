"""`piecework online`."""

from typing import Annotated

from cyclopts import Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Name
from piecework.cli.output import print_json_array, print_table, say
from piecework.cli.views import show_last_seen, show_pairs
from piecework.protocol.json_form import to_json
from piecework.protocol.queries import ListPresence


def online(
    *,
    queue: Name | None = None,
    kind: Name | None = None,
    every: Annotated[bool, Parameter(name="--all")] = False,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """List the worker processes that are connected, with their kinds, offers and loads.

    Args:
        queue: Only in this queue.
        kind: Only those that take this kind.
        every: Also those that have left or gone silent, since the server last started.
    """
    with client.connect() as market:
        presence, text, names = market.read(ListPresence(queue)), market.token.to_text, market.names
    found = [
        seen
        for seen in presence.workers
        if (every or seen.online) and (kind is None or seen.kinds is None or kind in seen.kinds)
    ]
    if json:
        print_json_array(to_json(seen, text) for seen in found)
        return
    rows = [
        (
            *(seen.queue, names.brief(seen.address), show_last_seen(seen, presence)),
            f"{seen.running}/{'?' if seen.slots is None else seen.slots}",
            *(text(seen.min_reward), "any" if seen.kinds is None else ", ".join(seen.kinds), show_pairs(seen.offers)),
        )
        for seen in found
    ]
    print_table(("queue", "worker", "seen", "running", "min reward", "kinds", "offers"), rows, right=("min reward",))
    if not rows:
        say("No worker is online." if not (queue or kind) else "No such worker is online.")
