"""The jobs or tasks that a run has left in the market: finding them, saving their results and closing them."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct

from piecework.cli.map.lines import Line, Work, cost_of, encode_json, fill_in, inline, row_key
from piecework.cli.map.order import Order
from piecework.cli.map.output import Output
from piecework.client.items import key_prefix
from piecework.client.market import AsyncMarket
from piecework.local.atomic import sync_folder
from piecework.protocol import instructions as op
from piecework.protocol.attachments import BadAttachment
from piecework.protocol.errors import PieceworkError
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import ListJobs, ListTasks
from piecework.protocol.records import LIVE, Job, Task

Record = Job | Task

_SAVE_AT_ONCE: Final = 100


class Note(Struct):
    """Written before anything is posted. The run's jobs or tasks all have ids above `after`."""

    name: str
    after: int
    origin: str
    kind: str
    queue: str
    creator: str


class Leftovers:
    def __init__(self, market: AsyncMarket, order: Order, output: Output) -> None:
        self._market, self._order, self._output = market, order, output
        self._note = self._read_note()
        # What `find` last saw.
        self.records: list[Record] = []

    def _read_note(self) -> Note | None:
        path, order = self._output.note_path, self._order
        try:
            note = msgspec.json.decode(path.read_bytes(), type=Note)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            raise PieceworkError(f"{path} is damaged. Delete it; rows that were under way are paid again.") from None
        if (note.origin, note.queue, note.creator) != (order.origin, order.queue, self._market.address):
            raise PieceworkError(
                f"this output belongs to an unfinished run of the kind {note.kind} in queue {note.queue}, by the key "
                f"{note.creator}.\nFinish that run with its market and options, or give another -o. To give up its "
                f"jobs, delete {path}"
            )
        return note

    async def name_the_run(self) -> str:
        if self._note is None:
            order, path = self._order, self._output.note_path
            newest, _ = await self._page(None, limit=1)
            after = newest[0].id if newest else 0
            note = Note(os.urandom(16).hex(), after, order.origin, order.kind, order.queue, self._market.address)
            draft = path.with_name(f"{path.name}.new")
            with draft.open("wb") as file:
                file.write(encode_json(note))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            sync_folder(path.parent)
            self._note = note
        return self._note.name

    async def find(self) -> None:
        self.records = []
        if (note := self._note) is None:
            return
        prefix = key_prefix(self._market.session, note.kind, note.name)
        before = None
        while True:
            records, before = await self._page(before, limit=MAX_PAGE)
            self.records += [r for r in records if r.id > note.after and (r.idempotency_key or "").startswith(prefix)]
            if before is None or before <= note.after:
                return

    async def _page(self, before: int | None, *, limit: int) -> tuple[Sequence[Record], int | None]:
        listing = ListTasks if self._order.is_auction else ListJobs
        page = await self._market.read(
            listing(creator=self._market.address, kind=self._order.kind, before=before, limit=limit)
        )
        return page.tasks or page.jobs, page.next

    def worth(self) -> int:
        """The money in them that comes back, or that has already bought a row's result."""
        order, ids = self._order, [record.id for record in self.records]
        safe = {line.id for line, is_safe in self._output.recorded(ids) if is_safe}
        unsaved = [record for record in self.records if record.id not in safe and not _is_dead(record)]
        rewards = [record.reward if isinstance(record, Job) else order.most for record in unsaved]
        return sum(rewards) + order.rent * len(self.records)

    async def clear_for_start(self) -> None:
        """Close what is saved already, and withdraw what no worker has begun, since its row may be gone."""
        lines = {line.id: (line, safe) for line, safe in self._output.recorded([r.id for r in self.records])}
        await self._clear({r.id for r in self.records if r.id in lines and _adds_nothing(r, *lines[r.id])})
        await self.find()

    def costs_to_resume(self) -> dict[str, int]:
        """What each failed row has cost so far, by its key, if its job or task is still in the market."""
        ids, to_units = {record.id for record in self.records}, self._market.token.to_units
        return {key: to_units(cost) for key, id, cost in self._output.plan.paid_failures() if id in ids}

    async def clear_at_end(self, written: set[int], undecided: set[int], *, every_row_was_posted: bool) -> None:
        """`written` are those that this run recorded and could not close then. `undecided` are left to the next."""
        await self.find()
        saved = written | {line.id for line, safe in self._output.recorded([r.id for r in self.records]) if safe}
        if every_row_was_posted:
            # No row has asked for these, so their rows were edited away while they were in the market.
            asked_for = saved | undecided
            orphans = [record for record in self.records if record.id not in asked_for and _has_ended_well(record)]
            for start in range(0, len(orphans), _SAVE_AT_ONCE):
                saved |= await self._save(orphans[start : start + _SAVE_AT_ONCE])
        await self._clear(saved)
        await self.find()

    def forget_if_none(self) -> None:
        if not self.records:
            self._output.note_path.unlink(missing_ok=True)

    async def close(self, ids: list[int]) -> set[int]:
        """Returns those that cannot be closed yet. Nothing is approved here, so no unjudged result is paid."""
        outcomes = await self._market.send_all(
            [(op.CloseTask if self._order.is_auction else op.CloseJob)(id) for id in ids]
        )
        return {id for id, outcome in zip(ids, outcomes, strict=True) if outcome.code not in (None, "not_found")}

    async def _clear(self, saved: set[int]) -> None:
        waiting = [record.id for record in self.records if record.state in ("open", "accepting_bids")]
        cancel = op.CancelBid if self._order.is_auction else op.CancelJob
        outcomes = await self._market.send_all([cancel(id) for id in waiting])
        withdrawn = {id for id, outcome in zip(waiting, outcomes, strict=True) if outcome.code is None}
        unpaid = {r.id for r in self.records if _is_dead(r) or (r.id in withdrawn and not _has_results(r))}
        await self._market.send_all(
            [step for r in self.records if r.id in saved and _awaits_the_crank(r) for step in completion(r.id)]
        )
        await self.close([record.id for record in self.records if record.id in saved or record.id in unpaid])

    async def _save(self, orphans: list[Record]) -> set[int]:
        market, output, texts, saved = self._market, self._output, [], set()
        for record in orphans:
            work: Work = await (market.task if self._order.is_auction else market.job)(record.id)
            if isinstance(work.record, Job) and work.record.state == "submitted":
                await _review(work)
            payload = work.payload
            input = Raw(encode_json(None if isinstance(payload, bytes) else payload))
            key = f"{output.origin}.{output.plan.spare_key(row_key(payload))}"
            line = Line(input=input, state="completed", result=None, cost="0", key=key)
            line.cost = market.token.to_text(await fill_in(line, work))
            inline(line)
            texts.append(encode_json(line))
            if not line.is_undecided:
                saved.add(record.id)
        output.keep_aside(texts)
        output.set_aside += len(texts)
        return saved


def completion(task: int) -> list[op.Instruction]:
    """What the crank would send a moment later, for a task whose results have all been judged."""
    return [op.MarkAsSubmitted(task), op.CompleteTask(task)]


async def _review(job: Any) -> None:
    # The review may pass at this very moment, which settles the job anyway.
    with suppress(PieceworkError):
        try:
            await job.result()
        except BadAttachment as error:
            await job.dispute(str(error))
        else:
            await job.approve()
    await job.refresh()


def _has_results(record: Record) -> bool:
    return bool(record.standing) if isinstance(record, Task) else cost_of(record) > 0


def _is_dead(record: Record) -> bool:
    if isinstance(record, Task):
        return record.at_rest and not record.standing
    return record.state in ("expired", "cancelled")


def _has_ended_well(record: Record) -> bool:
    if isinstance(record, Task):
        return record.standing > 0 and record.state != "accepting_bids" and not record.count("claimed")
    return record.state in ("submitted", "completed")


def _awaits_the_crank(record: Record) -> bool:
    return isinstance(record, Task) and not record.at_rest and not record.count(*LIVE)


def _adds_nothing(record: Record, line: Line, is_safe: bool) -> bool:
    """Whether `line` has all that the market has. A task may have had another round since a line said it failed."""
    if is_safe or not isinstance(record, Task):
        return is_safe
    results = line.results or {}
    return record.state == "completed" and record.standing == len(results) and str(record.jobs[-1]) in results
