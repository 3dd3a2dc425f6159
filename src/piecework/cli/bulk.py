"""Commands that send one instruction for each of many jobs or tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Final

from cyclopts import App, Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Id, Name
from piecework.cli.output import JsonArray, complain, counted, say
from piecework.client.bulk import READY, Outcomes, ReadyIds, send_for_each, send_for_ids, subject_of
from piecework.protocol.errors import UsageError

Ids = Annotated[list[Id], Parameter(help="One or more ids.")]
BY_THE_SERVER: Final = "The server does this by itself."


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Bulk:
    """The options of a command that takes ids or --all."""

    all: Annotated[bool, Parameter(help="Instead of ids: all of yours that are ready for it.")] = False
    queue: Annotated[Name, Parameter(help="With --all: only in this queue.")] | None = None
    kind: Annotated[Name, Parameter(help="With --all: only of this kind.")] | None = None
    json: Json = False
    client: Client = DEFAULT_CLIENT

    async def send(
        self, op: str, done: str, ids: Sequence[int] | None, attachment: bytes | None = None, **fields: Any
    ) -> int:
        """Send `op` for `ids`, or for what --all finds, and `report` on it."""
        noun = subject_of(op)
        if bool(ids) == self.all:
            raise UsageError(f"give either the ids of {noun}s or --all.")
        if ids and (self.queue or self.kind):
            raise UsageError("--queue and --kind go with --all, not with ids.")
        async with self.client.connect_async() as market:
            ready = ReadyIds(market, op, self.queue, self.kind, fields.get("running", False))
            if ids:
                outcomes = send_for_ids(market, op, ids, attachment, **fields)
            else:
                outcomes = send_for_each(market, op, ready, attachment, **fields)
            code = await report(outcomes, noun, done, self.json)
        if ready.in_tasks:
            say(f"Passed over {ready.in_tasks:,} that belong to tasks. See: piecework task list --mine")
        if ready.needed:
            say(f"Passed over {ready.needed:,} that unfinished jobs come after. Close them once those have ended.")
        return code


BY_ID: Final = Bulk()


def add_command(app: App, name: str, op: str, done: str, summary: str) -> None:
    """For an instruction that has no field but the id. It gets --all if `READY` says what that would select."""

    async def on_ids_or_all(ids: Ids | None = None, /, *, bulk: Bulk = BY_ID) -> int:
        return await bulk.send(op, done, ids)

    async def on_ids(ids: Ids, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> int:
        return await Bulk(json=json, client=client).send(op, done, ids)

    app.command(on_ids_or_all if op in READY else on_ids, name=name, help=summary)


async def report(outcomes: Outcomes, noun: str, done: str, json: bool) -> int:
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
