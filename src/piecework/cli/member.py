"""`piecework invite` and `piecework member …`."""

from typing import get_args

from cyclopts import App

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.money import mint_for
from piecework.cli.options import Amount, Member, MemberName, Name, Who, as_operator
from piecework.cli.output import print_json_array, print_table, say
from piecework.protocol.errors import Refused, UsageError
from piecework.protocol.fields import KeyRole
from piecework.protocol.json_form import to_json
from piecework.protocol.queries import ListMembers

app = App(name="member", help="List members. The operator names and removes them, and `piecework invite` adds one.")


async def invite(
    address: Who,
    /,
    *,
    name: MemberName | None = None,
    credit: Amount | None = None,
    queue: Name = "default",
    client: Client = DEFAULT_CLIENT,
) -> None:
    """For the operator: make a key a member, with access to a queue. It also lets a removed member back.

    Args:
        address: The address that `piecework keygen` printed, or a name.
        name: What every command calls it. A name works wherever an address does.
        credit: Mint this much for it too. A worker needs enough for its stake.
        queue: The queue that it may post and work in, even if that is invite-only.
    """
    async with as_operator(client).connect_async() as market:
        guest, units = await market.address_of(address), market.token.to_units(credit or 0)
        # Only a member can be named, so a name that is taken would otherwise leave the invitation half done.
        holders = [one.address for one in (await market.read(ListMembers(name=name))).members] if name else []
        holders += [getattr(market.genesis, role) for role in get_args(KeyRole) if role == name]
        if other := next((holder for holder in holders if holder != guest), None):
            raise Refused("already_exists", f"{name} is the name of {other}. Choose another.")
        await market.send("set_access", queue=queue, worker=guest, allowed=True)
        if name:
            await market.send("name_member", member=guest, name=name)
        await market.names.load()
        say(f"{market.names.full(guest)} is a member, with access to queue {queue}.")
        if units:
            await mint_for(market, guest, units)


@app.command(name="list")
def list_members(*, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """List the members by name, removed ones too."""
    with client.connect() as market:
        members = sorted(market.members(), key=lambda one: (one.name is None, one.name, one.address))
    if json:
        print_json_array(map(to_json, members))
        return
    roles = {market.genesis.operator: "operator", market.genesis.node: "node"}
    rows = [(one.name, one.address, "removed" if one.removed else roles.get(one.address, "member")) for one in members]
    print_table(("name", "address", "status"), rows)


@app.command
def rename(
    member: Member, name: MemberName | None = None, /, *, no_name: bool = False, client: Client = DEFAULT_CLIENT
) -> None:
    """For the operator: give a member a name that no other has.

    Args:
        name: The new name.
        no_name: Take its name away instead.
    """
    if no_name == (name is not None):
        raise UsageError("give either the new name or --no-name.")
    with as_operator(client).connect() as market:
        market.send("name_member", member=(address := market.address_of(member)), name=name)
    say(f"{address} is now called {name}." if name else f"{address} has no name now.")


@app.command
def remove(member: Member, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """For the operator: stop a member from posting, working and reading others' records, and end its schedules.

    It can still finish its jobs, be paid and take its money out.
    """
    with as_operator(client).connect() as market:
        market.send("remove_member", member=(address := market.address_of(member)))
        say(f"Removed {market.names.full(address)}. To undo it: piecework invite {member}")
