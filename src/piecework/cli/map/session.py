"""One `piecework map` from start to end: check, quote, run, clear up and report."""

import asyncio
import gc
import json
import os
import signal
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import uvloop

from piecework.cli.common import Client
from piecework.cli.map.folder import Folder, folder_rows
from piecework.cli.map.leftovers import Leftovers
from piecework.cli.map.lines import encode_json, fingerprint, row_key
from piecework.cli.map.order import Order
from piecework.cli.map.output import Output, Printed
from piecework.cli.map.plan import Plan
from piecework.cli.map.progress import show_progress
from piecework.cli.map.purse import Purse
from piecework.cli.map.readers import is_table, read_rows
from piecework.cli.map.run import Run
from piecework.cli.map.source import STDIN, BadRow, Layout
from piecework.cli.output import counted, print_json, say
from piecework.client.errors import OutcomeUnknown
from piecework.client.market import AsyncMarket
from piecework.local.home import private_folder
from piecework.protocol.errors import PieceworkError, Refused, Unavailable
from piecework.protocol.queries import GetBalance

_STOP_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM)
_SHOWN_CHARS: Final = 200


@dataclass(frozen=True, kw_only=True)
class Request:
    kind: str
    source: Path
    layout: Layout
    # None is stdout.
    output: Path | None
    queue: str
    options: dict[str, Any]
    budget: str | None
    window: int | None
    dry_run: bool
    json: bool


def carry_out(request: Request, client: Client) -> int:
    # Each collection would walk the libraries' objects, and thousands of rows are under way at once.
    gc.freeze()
    gc.set_threshold(50_000)
    try:
        with closing(Plan()) as plan:
            _check_input(request, plan)
            return uvloop.run(_with_market(request, plan, client))
    except sqlite3.OperationalError as error:
        raise PieceworkError(
            f"cannot keep a temporary copy of the input: {error}. Make room, or set TMPDIR to a larger disk."
        ) from None


def _check_input(request: Request, plan: Plan) -> None:
    source = request.source
    name = "stdin" if source == STDIN else source
    if source == STDIN and sys.stdin.isatty():
        say("Reading rows from the terminal. End them with Ctrl-D.")
    try:
        plan.take_rows(folder_rows(source) if source.is_dir() else _file_rows(source, request.layout))
    except BadRow as error:
        raise PieceworkError(f"{name}, {error}\nNothing was posted.") from None
    if not plan.rows:
        raise PieceworkError(f"{name} has no {'files' if source.is_dir() else 'rows'}. Nothing was posted or changed.")


def _file_rows(path: Path, layout: Layout) -> Iterator[tuple[str, bytes]]:
    for line, payload in read_rows(path, layout):
        try:
            yield row_key(payload), encode_json(payload)
        except Refused as refusal:
            raise BadRow(line, str(refusal)) from None


async def _with_market(request: Request, plan: Plan, client: Client) -> int:
    async with client.connect_async() as market:
        order = await Order.checked(market, request.kind, request.queue, request.options)
        with closing(_open_output(request, plan, order, market.address)) as output:
            return await _Session(request, market, order, output).go()


def _open_output(request: Request, plan: Plan, order: Order, address: str) -> Output:
    if request.output is None:
        name = fingerprint(f"{order.origin} {order.queue} {address} {plan.fingerprint()}".encode())
        return Printed(private_folder("maps") / f"{name}.jsonl", plan, order.origin)
    path = Path(os.path.realpath(request.output))
    return (
        Folder(request.source, path, plan, order.origin)
        if request.source.is_dir()
        else Output(path, plan, order.origin)
    )


class _Session:
    def __init__(self, request: Request, market: AsyncMarket, order: Order, output: Output) -> None:
        self._request, self._market, self._order, self._output = request, market, order, output
        self._show = market.token.show
        self._leftovers = Leftovers(market, order, output)
        output.load()
        self._rows, self._done_before = output.plan.rows, output.plan.count(done=True)
        self._stop = asyncio.Event()
        self._signal = 0

    async def go(self) -> int:
        await self._leftovers.find()
        purse, to_do = await self._purse(), self._rows - self._done_before
        self._quote(purse, to_do)
        purse.require_funds(to_do)
        if self._request.dry_run:
            return 0
        with ExitStack() as handlers:
            for number in _STOP_SIGNALS:
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
                handlers.callback(asyncio.get_running_loop().remove_signal_handler, number)
            self._output.begin()
            await self._leftovers.clear_for_start()
            run = Run(self._market, self._order, self._output, self._leftovers, purse)
            await self._run(run, purse, await self._leftovers.name_the_run())
        return 128 + self._signal if self._signal else int(run.failed > 0)

    async def _purse(self) -> Purse:
        market, budget = self._market, self._request.budget
        wallet, token = (await market.read(GetBalance(market.address))).account.wallet, market.token
        plan = self._output.plan
        done = sum([token.to_units(cost) * rows for cost, rows in plan.costs_of_done()])
        return Purse(
            token,
            self._order,
            funds=wallet + self._leftovers.worth(),
            budget=None if budget is None else token.to_units(budget),
            before=done + sum([token.to_units(cost) for _, _, cost in plan.paid_failures()]),
        )

    def _quote(self, purse: Purse, to_do: int) -> None:
        first, most = self._output.plan.first_input().decode(), purse.most_for(to_do)
        say(f"{counted(self._rows, 'row')}. The first: {first[:_SHOWN_CHARS]}{'…' * (len(first) > _SHOWN_CHARS)}")
        if is_table(self._request.source, self._request.layout):
            say(f"Columns: {', '.join(map(repr, json.loads(first)))}")
        say(
            f"{self._done_before:,} done before, {to_do:,} to do at up to {self._show(self._order.most)} each. "
            f"This costs at most {self._show(most)}{', by the budget' * (most < to_do * self._order.most)}."
        )
        if self._request.json:
            print_json(
                {
                    "rows": self._rows,
                    "done": self._done_before,
                    "to_do": to_do,
                    "most": self._market.token.to_text(most),
                }
            )

    def _on_signal(self, number: int) -> None:
        say("Stopping, and cancelling what no worker has begun. A second signal ends it at once.")
        self._signal = number
        self._stop.set()
        for other in _STOP_SIGNALS:
            signal.signal(other, signal.SIG_DFL)

    async def _run(self, run: Run, purse: Purse, name: str) -> None:
        def status() -> tuple[int, str]:
            failed = f"{run.failed:,} failed, " if run.failed else ""
            return self._done_before + run.done + run.failed, f"{failed}{self._show(purse.spent)} spent"

        progress = asyncio.create_task(show_progress(self._order.kind, self._rows, status))
        is_through, is_reachable = False, True
        try:
            is_through = not self._stop.is_set() and await run.go(name, self._request.window, self._stop)
        except (Unavailable, OutcomeUnknown):
            is_reachable = False
            raise
        finally:
            progress.cancel()
            with suppress(asyncio.CancelledError):
                await progress
            try:
                if is_reachable:
                    await self._leftovers.clear_at_end(run.unclosed, run.undecided, every_row_was_posted=is_through)
                    self._leftovers.forget_if_none()
            finally:
                await self._output.finish()
                self._report(run, purse)

    def _report(self, run: Run, purse: Purse) -> None:
        output, done = self._output, self._done_before + run.done
        rest = {"failed": run.failed, "not finished": self._rows - done - run.failed}
        counts = "".join(f", {count:,} {what}" for what, count in rest.items() if count)
        say(f"{done:,} of {counted(self._rows, 'row')} done{counts}. This run spent {self._show(purse.spent)}.")
        if run.first_error:
            say(f"The first failure was {run.first_error}")
        if output.set_aside:
            say(f"Paid results that no row needs now: {output.set_aside:,}. They are kept in {output.aside.path}")
        if left := len(self._leftovers.records):
            noun = "tasks" if self._order.is_auction else "jobs"
            say(f"Still in the market, with a worker or waiting for a ruling or a review: {left:,} {noun}.")
        if left or done < self._rows:
            say("Run the same command again to go on. No row that is done or under way is paid twice.")
