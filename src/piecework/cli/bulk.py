"""One instruction for each of many jobs or tasks."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Final

from cyclopts import Parameter
from msgspec.structs import replace

from piecework.cli.options import Id, Name
from piecework.cli.output import JsonArray, UsageError, complain, counted, say
from piecework.protocol.instructions import Instruction
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import ListJobs, ListTasks

if TYPE_CHECKING:
    from piecework.client.market import AsyncMarket

Ids = Annotated[list[Id], Parameter(help="One or more ids.")]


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


@dataclass(frozen=True)
class Batch:
    """`done` finishes the sentence "3 jobs …"."""

    market: "AsyncMarket"
    noun: str
    done: str
    instruction: Callable[[int], Instruction]
    json: bool
    attachment: bytes | None = None

    async def send(self, ids: Sequence[int]) -> int:
        """Returns the exit code. A refusal is reported, and stops none of the others."""
        return await self._send(_in_pages(list(dict.fromkeys(ids))))

    async def send_selected(
        self,
        ids: Sequence[int] | None,
        selection: Selection,
        query: ListJobs | ListTasks,
        fits: Callable[[Any], bool] = lambda _: True,
    ) -> int:
        """To `ids`, or with --all to whatever `query` finds that `fits`."""
        if bool(ids) == selection.all:
            raise UsageError(f"give either the ids of {self.noun}s or --all.")
        if ids and (selection.queue or selection.kind):
            raise UsageError("--queue and --kind go with --all, not with ids.")
        if ids:
            return await self.send(ids)
        if selection.queue:
            await self.market.session.terms(selection.queue)
        return await self._send(self._found(replace(query, queue=selection.queue, kind=selection.kind), fits))

    async def _found(self, query: ListJobs | ListTasks, fits: Callable[[Any], bool]) -> AsyncIterator[list[int]]:
        while True:
            page = await self.market.read(replace(query, limit=MAX_PAGE))
            if ids := [record.id for record in page.jobs or page.tasks if fits(record)]:
                yield ids
            if page.next is None:
                return
            query = replace(query, before=page.next)

    async def _send(self, pages: AsyncIterator[list[int]]) -> int:
        done = refused = 0
        array = JsonArray()
        try:
            async for ids in pages:
                instructions = [self.instruction(id) for id in ids]
                sent = await self.market.session.outbox.send(instructions, [self.attachment] if self.attachment else [])
                for id, outcome in zip(ids, sent.outcomes, strict=True):
                    done, refused = done + (outcome.code is None), refused + (outcome.code is not None)
                    if self.json:
                        array.add({self.noun: id, "code": outcome.code, "message": outcome.message})
                    elif outcome.message:
                        subject = f"{self.noun} {id}"
                        complain(outcome.message if subject in outcome.message else f"{subject}: {outcome.message}")
        except BaseException:
            if done:
                say(f"{counted(done, self.noun)} {self.done} so far.")
            raise
        if self.json:
            array.close()
        if done or not refused:
            say(f"{counted(done, self.noun)} {self.done}{f', {refused:,} refused' if refused else ''}.")
        return 1 if refused else 0


async def _in_pages(ids: list[int]) -> AsyncIterator[list[int]]:
    for start in range(0, len(ids), MAX_PAGE):
        yield ids[start : start + MAX_PAGE]
