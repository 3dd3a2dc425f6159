"""Commands that send one instruction for each of many jobs or tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Final

from cyclopts import App, Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Id, Name
from piecework.cli.output import JsonArray, UsageError, complain, counted, say
from piecework.client import bulk

if TYPE_CHECKING:
    from piecework.client.market import AsyncMarket

Ids = Annotated[list[Id], Parameter(help="One or more ids.")]
BY_THE_SERVER: Final = "The server does this by itself."


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Selection:
    all: bool = False
    """Instead of ids: all of this key's that are ready for it."""

    queue: Name | None = None
    """With --all: only in this queue."""

    kind: Name | None = None
    """With --all: only of this kind."""


BY_ID: Final = Selection()


def add_command(app: App, name: str, op: str, done: str, summary: str, *, with_all: bool = False) -> None:
    """For an instruction that has no field but the id."""

    async def on_selection(
        ids: Ids | None = None, /, *, selection: Selection = BY_ID, json: Json = False, client: Client = DEFAULT_CLIENT
    ) -> int:
        async with client.connect_async() as market:
            return await send(market, op, done, ids, selection, json)

    async def on_ids(ids: Ids, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> int:
        return await on_selection(ids, json=json, client=client)

    app.command(on_selection if with_all else on_ids, name=name, help=summary)


async def send(
    market: "AsyncMarket",
    op: str,
    done: str,
    ids: Sequence[int] | None,
    selection: Selection,
    json: bool,
    attachment: bytes | None = None,
    **fields: Any,
) -> int:
    """Send `op` for `ids`, or for what --all finds, and `report` on it."""
    noun = bulk.subject_of(op)
    if bool(ids) == selection.all:
        raise UsageError(f"give either the ids of {noun}s or --all.")
    if ids and (selection.queue or selection.kind):
        raise UsageError("--queue and --kind go with --all, not with ids.")
    ready = bulk.ReadyIds(market, op, selection.queue, selection.kind)
    outcomes = bulk.send_for_each(market, op, bulk.in_pages(ids) if ids else ready, attachment, **fields)
    code = await report(outcomes, noun, done, json)
    if ready.in_tasks:
        say(f"Passed over {ready.in_tasks:,} that belong to tasks. See: piecework task list --mine")
    return code


async def report(outcomes: bulk.Outcomes, noun: str, done: str, json: bool) -> int:
    """Returns the exit code. `done` finishes the sentence "3 jobs …"."""
    accepted = refused = 0
    array = JsonArray()
    try:
        async for id, outcome in outcomes:
            accepted, refused = accepted + (outcome.code is None), refused + (outcome.code is not None)
            if json:
                array.add({noun: id, "code": outcome.code, "message": outcome.message})
            elif outcome.message:
                complain(outcome.message if f"{noun} {id}" in outcome.message else f"{noun} {id}: {outcome.message}")
    except BaseException:
        if accepted:
            say(f"{counted(accepted, noun)} {done} so far.")
        raise
    if json:
        array.close()
    if accepted or not refused:
        say(f"{counted(accepted, noun)} {done}{f', {refused:,} refused' if refused else ''}.")
    return 1 if refused else 0
