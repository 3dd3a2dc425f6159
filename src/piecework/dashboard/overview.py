"""The overview: what needs the visitor, the runs, the jobs, the charts and the vaults."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Any, Final, NamedTuple

from aiohttp import web

from piecework.dashboard.charts import charts
from piecework.dashboard.lists import count_by_state
from piecework.dashboard.members import WorkerRow, worker_rows
from piecework.dashboard.page_request import ROOT, Context, PageRequest
from piecework.dashboard.rendering import redirect
from piecework.dashboard.runs import stuck
from piecework.engine.samples import SPANS, WHOLE_MARKET
from piecework.protocol.errors import Refused
from piecework.protocol.limits import HOUR, MINUTE
from piecework.protocol.queries import (
    ExplainWait,
    GetBalance,
    GetLedger,
    ListJobs,
    ListPresence,
    ListRuns,
    ListSchedules,
    ListTasks,
)
from piecework.protocol.records import Account, Job, Task
from piecework.protocol.replies import Ledger, Run
from piecework.protocol.wording import VAULT_PARTS, vault_parts
from piecework.rules.workers import has_access

_RUNS: Final = 4
# The kinds of the visitor's newest open work are checked for whether anyone will take them.
_NEWEST_OPEN: Final = 200
_MOST_EXPLAINED: Final = 5


class Notice(NamedTuple):
    """Something that needs the visitor. The template has the words for each `kind`."""

    kind: str
    number: int = 0
    queue: str = ""
    about: Any = None


async def overview(request: PageRequest) -> Context | web.Response:
    if request.service.access(request.key).is_removed:
        # It may not read the market's totals, and every error page leads here.
        return redirect(f"{ROOT}/keys/{request.me}")
    balance = None if request.me is None else await request.read(GetBalance(request.me))
    ledger = await request.read(GetLedger())
    genesis = request.service.engine.market.genesis
    chosen = request.params.get("queue", WHOLE_MARKET)
    queues = sorted((queue for queue in ledger.queues if chosen in (WHOLE_MARKET, queue.name)), key=lambda q: q.name)
    if chosen and not queues:
        raise Refused("not_found", f"there is no queue {chosen!r}.")
    age_ms = ledger.now_ms - genesis.started_ms
    span_name = request.params.get("span", "10m" if age_ms < 10 * MINUTE else "1h" if age_ms < 6 * HOUR else "24h")
    if span_name not in SPANS:
        raise Refused("invalid", f"a chart spans one of {', '.join(SPANS)}.")
    span = SPANS[span_name]
    with request.service.engine.serving() as now_ms:
        series = request.service.engine.samples.series(chosen, span, now_ms)
    rows = worker_rows(ledger.workers, (await request.read(ListPresence())).workers)
    staked = Counter(row.worker.queue for row in rows if row.worker.registered)
    online = Counter(row.worker.queue for row in rows if row.online)
    own_runs = (await request.read(ListRuns(request.me, chosen or None))).runs if request.me else []
    runs = own_runs or (await request.read(ListRuns(queue=chosen or None, limit=_RUNS))).runs
    notices: list[Notice] = []
    if balance is not None:
        notices += [notice async for notice in _creator_notices(request, balance.account, own_runs)]
        notices += _queue_notices(ledger, rows, request.me, is_operator=request.me == genesis.operator)
    return {
        "notices": notices,
        "is_empty": not (ledger.totals.last_job or ledger.totals.last_task),
        "runs": sorted(runs, key=lambda run: run.state != "running" or run.silent)[:_RUNS],
        "are_own_runs": bool(own_runs),
        "online": sum(online[queue.name] for queue in queues),
        "changes_unlogged": True,
        "balance": balance,
        "states": count_by_state(queues, "jobs"),
        "vaults": [(queue, vault_parts(queue), online[queue.name], staked[queue.name]) for queue in queues],
        "vault_labels": VAULT_PARTS,
        "supply": ledger.totals.supply,
        "in_wallets": sum(account.wallet for account in ledger.accounts),
        "in_vaults": sum(queue.vault for queue in ledger.queues),
        "reserves": request.node.reserves,
        "chosen": chosen,
        "spans": list(SPANS),
        "span": span_name,
        "charts": charts(series, span_name, genesis.token),
        "step_ms": span.step_ms,
    }


async def _creator_notices(request: PageRequest, account: Account, runs: list[Run]) -> AsyncIterator[Notice]:
    if account.disputes_open:
        yield Notice("disputed", account.disputes_open)
    for run in runs[:_RUNS]:
        if run.silent:
            yield Notice("silent_run", about=run)
    # Listing jobs forces a checkpoint, which slows a busy market, so do it only if the visitor may have some.
    if not account.escrowed:
        return
    me = account.address
    jobs = (await request.read(ListJobs(creator=me, states=("open",), limit=_NEWEST_OPEN))).jobs
    tasks = (await request.read(ListTasks(creator=me, states=("accepting_bids",), limit=_NEWEST_OPEN))).tasks
    ready: list[Job | Task] = [*(job for job in jobs if not (job.task or job.waiting_for)), *tasks]
    oldest_of_kind = {(work.queue, work.kind): work for work in ready}
    for work in islice(oldest_of_kind.values(), _MOST_EXPLAINED):
        asked = ExplainWait(job=work.id) if isinstance(work, Job) else ExplainWait(task=work.id)
        if wait := await stuck(request, asked):
            yield Notice("stuck_job" if isinstance(work, Job) else "stuck_task", about=(work, wait))
    for scheduled in (await request.read(ListSchedules(me))).schedules:
        if scheduled.problem:
            yield Notice("schedule", about=scheduled)


def _queue_notices(ledger: Ledger, rows: list[WorkerRow], me: str | None, *, is_operator: bool) -> Iterator[Notice]:
    queues = {queue.name: queue for queue in ledger.queues}
    for row in rows:
        worker, queue = row.worker, queues[row.worker.queue]
        if worker.address != me or not worker.registered:
            continue
        if not has_access(queue, worker):
            yield Notice("no_access", queue=queue.name)
        elif worker.stake < queue.terms.min_stake:
            yield Notice("low_stake", queue.terms.min_stake - worker.stake, queue.name)
        elif not row.online and queue.jobs["open"]:
            yield Notice("offline", queue.jobs["open"], queue.name)
    served = {row.worker.queue for row in rows if row.online or row.worker.active}
    for queue in ledger.queues if is_operator else ():
        if queue.paused:
            yield Notice("paused", queue=queue.name)
        elif queue.jobs["open"] and queue.name not in served:
            yield Notice("no_workers", queue.jobs["open"], queue.name)
