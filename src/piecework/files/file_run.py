"""The rows of a file on their way through the batch engine, with an output as its sink."""

import os
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, closing
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Raw

from piecework.client.map.durable import DurableRun, Finished
from piecework.client.map.items import Keyed, KeyedAs
from piecework.client.map.order import Order, TaskOrder, new_order
from piecework.client.map.recovery import Leftover
from piecework.client.market import AsyncMarket
from piecework.client.news import Progress, read_progress
from piecework.files.folder import Folder
from piecework.files.lines import Line, fingerprint, line_for, packed_row, with_plain_line_ends
from piecework.files.output import Output, Printed
from piecework.files.row_index import RowIndex
from piecework.files.run_note import RunNote, ensure_note, read_note
from piecework.files.table_output import TABLE_SUFFIXES, TableOutput
from piecework.local.home import private_folder
from piecework.protocol.costs import cost_of
from piecework.protocol.errors import Refused
from piecework.protocol.files import File
from piecework.protocol.queries import ExplainWait, ListJobs
from piecework.protocol.records import Task, Terms
from piecework.protocol.replies import Waiting
from piecework.protocol.units import show_duration

# A file, a folder if the input is one, or a function that prints lines.
Target = Path | Callable[[list[bytes]], None]


class FileRun:
    """One start of `piecework map`. Nothing is paid for or written before `go`."""

    def __init__(
        self, market: AsyncMarket, order: Order, terms: Terms, output: Output, note: RunNote, limit: int | None
    ) -> None:
        self.order, self.output = order, output
        self._market, self._token, self._note = market, market.token, note
        self._to_text = lru_cache(maxsize=1024)(market.token.to_text)
        # The number and the input of each row that is in the market, by its key.
        self._posted: dict[str | None, tuple[int, bytes]] = {}
        self._distrusted: list[int] | None = None
        self.engine = DurableRun(market, order, self, note.name, note.after, limit)
        self._terms, self.price = terms, order.price(terms)
        self.rows, self.done, self.failed = output.index.rows, output.index.count(done=True), 0
        self.first_error: str | None = None

    @classmethod
    @asynccontextmanager
    async def open(
        cls, market: AsyncMarket, kind: str, options: dict[str, Any], source: Path, index: RowIndex, target: Target
    ) -> AsyncIterator[Self]:
        """`options` are those of the SDK's `map`, and `as_file` for a folder.

        This refuses what the market would, so that a dry run does too.
        """
        options = dict(options)
        as_files = options.pop("as_file", False)
        limit = None if (budget := options.pop("budget", None)) is None else market.token.to_units(budget)
        order = new_order(market.session, kind, options)
        terms = await market.session.terms(order.queue)
        if order.template.timeout_ms < terms.min_timeout_ms:
            shortest = show_duration(terms.min_timeout_ms)
            raise Refused("invalid", f"the shortest --timeout in queue {order.queue} is {shortest}.")
        if (getattr(order.template, "review_ms", None) or 0) > terms.review_ms:
            longest = show_duration(terms.review_ms)
            raise Refused("invalid", f"the longest --review in queue {order.queue} is {longest}.")
        with closing(_open_output(market, order, source, index, target, as_files)) as output:
            note = read_note(output.note_path, output.origin, order.queue, market.account)
            if note is None:
                page = await market.read(order.listing(creator=market.account, kind=kind, limit=1))
                newest = max([record.id for record in page.tasks or page.jobs], default=0)
                note = RunNote(os.urandom(16).hex(), newest, output.origin, kind, order.queue, market.account)
            output.load()
            run = cls(market, order, terms, output, note, limit)
            run.engine.describe(source.name, str(output.journal.path), run.rows, run.done)
            yield run

    async def go(self, most: int, window: int | None) -> None:
        output = self.output
        output.begin()
        ensure_note(output.note_path, self._note)
        try:
            await output.show()
            await self.engine.go(self._items, most, window)
        finally:
            output.rescue()
            if self.engine.has_left_nothing:
                output.note_path.unlink(missing_ok=True)
            else:
                ensure_note(output.note_path, self._note)
            await output.finish()

    async def _items(self) -> AsyncIterator[Keyed | KeyedAs]:
        """First every row that has no result, and from then on those whose results have been distrusted since."""
        only, self._distrusted = self._distrusted, []
        for n, key, input, packed in self.output.index.pending(only):
            self._posted[key] = n, input
            payload = await self.output.payload(key, input, packed)
            if self.output.index.has_cells and b"\\r" in input:
                yield KeyedAs(key, payload, with_plain_line_ends(payload))
            else:
                yield Keyed(key, payload)

    async def running(self, most: int) -> dict[int, Progress | None]:
        """The progress of some of the jobs that workers hold, by id."""
        connection, note = self._market.session.connection, self._note
        held = ListJobs(queue=note.queue, kind=note.kind, creator=note.creator, states=("claimed",), limit=most)
        return {job.id: await read_progress(connection, job.id) for job in (await connection.read(held)).jobs}

    async def why_waiting(self) -> Waiting | None:
        """Why the newest row that no worker has taken is waiting."""
        note = self._note
        states: Any = ("open",) if self.order.noun == "job" else ("accepting_bids",)
        listing = self.order.listing(creator=note.creator, kind=note.kind, states=states, limit=1)
        page = await self._market.read(listing)
        found: list[dict[str, Any]] = [{self.order.noun: record.id} for record in page.tasks or page.jobs]
        return await self._market.read(ExplainWait(**found[0])) if found else None

    # The engine's sink

    def paid(self, besides: Collection[int]) -> int:
        index, to_units = self.output.index, self._token.to_units
        done = sum([to_units(cost) * rows for cost, rows in index.costs_of_done()])
        return done + sum([to_units(cost) for id, cost in index.paid_failures() if id not in besides])

    def saved(self, leftovers: Sequence[Leftover]) -> set[int]:
        records = {leftover.id: leftover.record for leftover in leftovers}
        recorded = self.output.recorded(list(records))
        return {id for id, line, is_safe in recorded if is_safe or _has_every_result(line, records[id])}

    async def store(self, finished: Sequence[Finished]) -> set[int]:
        rows, origin = [], self.output.origin
        for work in finished:
            n, input = self._posted.pop(work.key)
            rows.append((n, line_for(work, Raw(input), f"{origin}.{work.key}", self._cost_text(work))))
        await self.output.record(rows)
        failures = [(n, line) for n, line in rows if not line.is_done]
        self.done += len(rows) - len(failures)
        self.failed += len(failures)
        if failures and self.first_error is None:
            self.first_error = f"row {failures[0][0]}: {failures[0][1].error}"
        await self.output.show()
        return {line.id for _, line in rows if not line.is_undecided}

    async def store_unasked(self, finished: Sequence[Finished]) -> set[int]:
        output, lines = self.output, []
        for work in finished:
            input = Raw(msgspec.json.encode(None if isinstance(work.payload, bytes | File) else work.payload))
            key = f"{output.origin}.{output.index.spare_key(fingerprint(packed_row(work.payload)))}"
            lines.append(line_for(work, input, key, self._cost_text(work)))
        await output.record_aside(lines)
        return {line.id for line in lines if not line.is_undecided}

    def _cost_text(self, work: Finished) -> str:
        return self._to_text(sum([cost_of(job.record, self._terms) for job in work._billed]))

    async def distrust(self, workers: Collection[str]) -> int:
        if ids := self.output.index.jobs_with_no_worker():
            found = self._market.session.tracker.pages(partial(ListJobs, closed=True), ids)
            self.output.index.set_workers({job.id: job.worker async for _, page in found for job in page.jobs})
        rows = self.output.distrust(workers)
        self.done -= len(rows)
        if self._distrusted is not None:
            self._distrusted += rows
        return len(rows)

    def require_intact(self) -> None:
        self.output.require_intact()


def _open_output(
    market: AsyncMarket, order: Order, source: Path, index: RowIndex, target: Target, as_files: bool
) -> Output:
    bought_as = "job"
    if isinstance(order, TaskOrder):
        bought_as = "agreement" if order.template.min_results > 1 else "auction"
    origin = fingerprint(f"{market.genesis.id} {order.kind} {bought_as}".encode())[:8]
    if not isinstance(target, Path):
        name = fingerprint(f"{origin} {order.queue} {market.account} {index.fingerprint()}".encode())
        return Printed(private_folder("maps") / f"{name}.jsonl", index, origin, target)
    path = Path(os.path.realpath(target))
    if source.is_dir():
        return Folder(source, path, index, origin, as_files)
    if target.suffix.lower() in TABLE_SUFFIXES:
        return TableOutput(path, index, origin, order.noun)
    return Output(path, index, origin)


def _has_every_result(line: Line, record: object) -> bool:
    """A task may have had another round since a line said that its results did not agree."""
    results = line.results or {}
    if not isinstance(record, Task):
        return False
    return record.state == "completed" and record.standing == len(results) and str(record.jobs[-1]) in results
