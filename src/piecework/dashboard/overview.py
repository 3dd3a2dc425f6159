"""The overview: what needs the visitor, the jobs, the charts and the vaults."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, get_args

from piecework.dashboard.charts import charts
from piecework.dashboard.page_request import Context, PageRequest
from piecework.dashboard.review import MOST_COUNTED
from piecework.engine.samples import SPANS, WHOLE_MARKET
from piecework.protocol.errors import Refused
from piecework.protocol.limits import HOUR, MINUTE
from piecework.protocol.queries import GetBalance, GetLedger, ListJobs, ListQueues
from piecework.protocol.records import JobState
from piecework.protocol.replies import Balance, Ledger
from piecework.protocol.wording import VAULT_PARTS, vault_parts
from piecework.rules.workers import has_access


class Notice(NamedTuple):
    """Something that needs the visitor. The template has the words for each `kind`."""

    kind: str
    number: int = 0
    queue: str = ""


async def overview(request: PageRequest) -> Context:
    notices = []
    # Listing jobs forces a checkpoint, which slows a busy market, so do it only if some queue has a dispute.
    if request.me is not None and any(queue.jobs["disputed"] for queue in (await request.read(ListQueues())).queues):
        disputed = (await request.read(ListJobs(creator=request.me, states=("disputed",), limit=MOST_COUNTED))).jobs
        notices += [Notice("disputed", len(disputed))] if disputed else []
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
    worker_counts = Counter(worker.queue for worker in ledger.workers if worker.registered)
    if balance is not None:
        notices += _notices(balance, ledger, worker_counts, is_operator=request.me == genesis.operator)
    return {
        "notices": notices,
        "balance": balance,
        "states": {state: sum(queue.jobs[state] for queue in queues) for state in get_args(JobState)},
        "queue_names": sorted(queue.name for queue in ledger.queues),
        "vaults": [(queue, vault_parts(queue), worker_counts[queue.name]) for queue in queues],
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


def _notices(balance: Balance, ledger: Ledger, worker_counts: Counter[str], *, is_operator: bool) -> Iterator[Notice]:
    queues = {queue.name: queue for queue in ledger.queues}
    for worker in balance.workers:
        queue = queues[worker.queue]
        if worker.registered and not has_access(queue, worker):
            yield Notice("no_access", queue=queue.name)
        elif worker.registered and worker.stake < queue.terms.min_stake:
            yield Notice("low_stake", queue.terms.min_stake - worker.stake, queue.name)
    for queue in ledger.queues:
        if queue.paused and (is_operator or queue.jobs["open"]):
            yield Notice("paused", queue=queue.name)
        elif queue.jobs["open"] and not worker_counts[queue.name]:
            yield Notice("no_workers", queue.jobs["open"], queue.name)
