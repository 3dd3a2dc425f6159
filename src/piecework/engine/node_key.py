"""Finding the key that signs for a market's node, which the operator may have replaced."""

from contextlib import suppress

from piecework.local.home import KeyFileError, KeySource, home, key_names, load_key
from piecework.protocol.errors import PieceworkError
from piecework.protocol.keys import Key
from piecework.protocol.records import Genesis
from piecework.store.store import Store


class NodeKeyReplaced(PieceworkError):
    """The engine has stopped, so as to start again with the node's new key."""


def find_node_key(store: Store, genesis: Genesis, given: KeySource) -> Key:
    totals = store.totals()
    return local_node_key(totals.present_key(genesis, "node") if totals else genesis.node, genesis, given)


def local_node_key(wanted: str, genesis: Genesis, given: KeySource) -> Key:
    """`given`, or after a replacement whichever key in the home is the new one, so that no option has to change."""
    is_replaced, found = wanted != genesis.node, []
    for source in (given, *(key_names() if is_replaced else ())):
        with suppress(KeyFileError):
            if (key := load_key(source)).address == wanted:
                return key
            found.append(key.address)
    if is_replaced:
        raise KeyFileError(
            f"this market's node key was replaced by {wanted}, which is not here. "
            f"Put its file in {home() / 'keys'}, or name it with --node-key."
        )
    instead = f"not {found[0]}" if found else "and it is not here"
    way_out = "Copy keys/node.json from the PIECEWORK_HOME that first served it."
    raise KeyFileError(f"this market's node key is {wanted}, {instead}. {way_out}")
