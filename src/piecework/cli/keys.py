"""`piecework keygen` and `piecework keys`."""

from piecework.cli.common import Json
from piecework.cli.output import complain, print_json, print_table, say
from piecework.local.home import KeyFileError, create_key, key_names, key_path, load_key


def _described(name: str, address: str) -> dict[str, str]:
    return {"name": name, "address": address, "file": str(key_path(name))}


def keygen(name: str = "default", /, *, json: Json = False) -> None:
    """Make a key, and print its address.

    The file is in Solana's `id.json` format, only you can read it, and an existing one is never overwritten.

    Args:
        name: What to call it. Commands use the key named `default` unless --key says otherwise.
    """
    address = create_key(name).address
    if json:
        print_json(_described(name, address))
    else:
        print(address, flush=True)
    say(f"Saved in {key_path(name)}. Back it up: whoever has this file has its money.")
    say(f"To join a market, ask its operator to run: piecework invite {address} --credit 25")
    say(f"Or, to act for an account, have its owner run: piecework grant {address} --can work")


def keys(name: str | None = None, /, *, json: Json = False) -> int:
    """List the keys in PIECEWORK_HOME.

    Args:
        name: Print only this key's address.
    """
    found, damaged = [], False
    for each in key_names() if name is None else [name]:
        try:
            found.append(_described(each, load_key(each).address))
        except KeyFileError as error:
            complain(error)
            damaged = True
    if json:
        print_json(found)
    elif name is not None and found:
        print(found[0]["address"])
    elif found or damaged:
        print_table(("name", "address"), [(key["name"], key["address"]) for key in found])
    else:
        say("There are no keys here yet. Make one with: piecework keygen")
    return int(damaged)
