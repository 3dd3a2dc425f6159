"""`piecework auction`."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from cyclopts import Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.news import LOOK_S, Reasons
from piecework.cli.options import Amount, Name, Text
from piecework.cli.output import counted, print_json, safe, say
from piecework.cli.values import TEXT_PAYLOAD, PayloadSource, SaveTo, preview, value_json, write_value
from piecework.cli.views import record_json
from piecework.cli.waiting import alongside, undone_on_interrupt
from piecework.cli.work_options import NO_SHARED_FLAGS, NO_TASK_FLAGS, SharedFlags, TaskFlags, given
from piecework.client.errors import NoAgreement, TaskFailed
from piecework.protocol.errors import Refused, UsageError
from piecework.protocol.queries import ExplainWait, ListTasks
from piecework.protocol.records import Bid, Task
from piecework.protocol.units import show_duration

if TYPE_CHECKING:
    from piecework.client.market import AsyncMarket
    from piecework.client.task import AsyncTask


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Offer:
    price: Amount
    """The most that one seat may cost, in tokens."""

    shared: SharedFlags = NO_SHARED_FLAGS
    task: TaskFlags = NO_TASK_FLAGS

    idempotency_key: Text | None = None
    """Running again with the same key finds the first task."""

    def options(self) -> Any:
        return given(self.shared, self.task)


def auction(
    kind: Name,
    payload: str | None = None,
    /,
    *,
    offer: Offer,
    wait: bool = False,
    output: SaveTo = None,
    rounds: int = 1,
    source: PayloadSource = TEXT_PAYLOAD,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Auction one task to up to three workers, and show the bids as they come.

    Without --wait it prints the task's id and ends when the bidding does.

    Parameters
    ----------
    kind
        The kind of work, which workers choose by.
    payload
        The task's input, as text.
    wait
        Wait for every seat, print the answer that they agree on, approve those results and dispute the others.
        Ctrl-C or SIGTERM calls off the bidding.
    rounds
        With --wait: the most rounds of bidding, if one draws too few bids or results.
    """
    if rounds != 1 and not wait:
        raise UsageError("--rounds needs --wait, because this command opens the later rounds.")
    if output and not wait:
        raise UsageError("-o needs --wait.")
    value = source.read(payload)

    async def run() -> None:
        async with client.connect_async() as market:
            opening = market.auction(
                kind, value, price=offer.price, rounds=rounds, idempotency_key=offer.idempotency_key, **offer.options()
            )
            async with undone_on_interrupt(opening, _call_off if wait else _leave) as task:
                if wait:
                    await print_answer(market, task, output, json=json)
                else:
                    await _watch_bidding(market, task, json=json)

    asyncio.run(run())


class _Commentary:
    """Says what has changed in a task since it was last seen."""

    _UNSEEN: Final = (0, "")

    def __init__(self, market: "AsyncMarket", id: int) -> None:
        self._market = market
        self._id = id
        self._stage: tuple[int, str] = self._UNSEEN
        self._bids: tuple[Bid, ...] = ()

    async def look(self) -> tuple[Task | None, int]:
        await self._market.names.load()
        page = await self._market.read(ListTasks(ids=(self._id,)))
        for task in page.tasks:
            self._tell(task)
        return next(iter(page.tasks), None), page.position

    async def follow(self, *, bidding_only: bool = False) -> None:
        task, position = await self.look()
        async with aclosing(self._market.changes(position, only="tasks", creator=self._market.account)) as stream:
            while task is not None and (task.state == "accepting_bids" or not bidding_only):
                changes = await anext(stream)
                if self._id in changes.gone_tasks:
                    return
                task = next((changed for changed in changes.tasks if changed.id == self._id), task)
                self._tell(task)

    def _tell(self, task: Task) -> None:
        show, name = self._market.token.show, self._market.names.brief
        is_bidding = task.state == "accepting_bids"
        stage = (task.round, "bidding" if is_bidding else "working" if task.bids else "unwound")
        if task.round != self._stage[0]:
            self._bids = ()
            if is_bidding:
                again = f", round {task.round}" * (task.round > 1)
                seats = f"{counted(task.seats, 'seat')} at up to {show(task.price)}"
                say(f"Task {task.id} takes bids for {show_duration(task.bidding_ms)}{again}: {seats}.")
        for bid in task.bids:
            if bid not in self._bids:
                say(f"  {name(bid.worker)} bids {show(bid.price)}")
        for bid in self._bids if stage[1] != "unwound" else ():
            if all(bid.worker != seated.worker for seated in task.bids):
                say(f"  {name(bid.worker)} is out")
        if stage != self._stage and stage[1] == "working":
            total = show(sum(bid.price for bid in task.bids))
            say(f"Bidding has closed with {counted(len(task.bids), 'worker')}, for {total} in all.")
        self._stage, self._bids = stage, task.bids


async def _say_if_nobody_bids(market: "AsyncMarket", task: "AsyncTask") -> None:
    await asyncio.sleep(LOOK_S)
    Reasons("The bidding ends by itself.").tell(await market.read(ExplainWait(task=task.id)))


async def _task_json(market: "AsyncMarket", task: "AsyncTask") -> dict[str, Any]:
    page = await market.read(ListTasks(ids=(task.id,)))
    return record_json(page.tasks[0] if page.tasks else task.record, page, market.token)


async def _watch_bidding(market: "AsyncMarket", task: "AsyncTask", *, json: bool) -> None:
    if not json:
        print(task.id, flush=True)
    async with alongside(_say_if_nobody_bids(market, task)):
        await _Commentary(market, task.id).follow(bidding_only=True)
    if json:
        print_json(await _task_json(market, task))
    if not (await task.refresh()).bids:
        raise TaskFailed(f"the bidding on task {task.id} ended with no workers. See: piecework task show {task.id}")
    await _leave(task)


async def print_answer(market: "AsyncMarket", task: "AsyncTask", output: Path | None, *, json: bool) -> None:
    commentary = _Commentary(market, task.id)
    try:
        async with alongside(commentary.follow()), alongside(_say_if_nobody_bids(market, task)):
            answer = await task.result()
    except NoAgreement as error:
        results = "".join(f"\njob {id}: {safe(preview(result, 200))}" for id, result in error.results.items())
        raise TaskFailed(f"{error}{results}\nSee: piecework task show {task.id}") from None
    await commentary.look()
    if json:
        print_json(await _task_json(market, task) | value_json("result", answer))
    paid = [job.id for job in task.jobs if job.state == "completed"]
    if output or not json:
        write_value(answer, f"piecework task result {task.id}", output)
    disputed = [str(job.id) for job in task.jobs if job.state == "disputed"]
    say(f"{counted(len(paid), 'result')} approved." + f" Disputed: job {', '.join(disputed)}." * bool(disputed))


async def _leave(task: "AsyncTask") -> None:
    say(f"Task {task.id} goes on. Compare its results and get the answer with: piecework task result {task.id}")


async def _call_off(task: "AsyncTask") -> None:
    with suppress(Refused):
        await task.cancel()
        say(f"Called off task {task.id}. Its escrow is back in your wallet.")
        return
    await _leave(task)
