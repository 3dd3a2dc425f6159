"""Prometheus metrics. To keep commits fast, all but two are worked out from the queues' records at a scrape."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Final

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from piecework.engine.commit import Commit
from piecework.engine.node import Node
from piecework.engine.reserves import Reserves
from piecework.engine.service import Service
from piecework.local.home import KeyFileError
from piecework.protocol.errors import Unavailable
from piecework.protocol.limits import SECOND
from piecework.protocol.records import Queue
from piecework.server.wire import bearer_token, is_secret

# The scraper's bearer token is derived from the node key and this label.
TOKEN_PURPOSE: Final = "metrics token"

# Each member in a metric is a series that Prometheus has to keep.
_MOST_MEMBERS: Final = 20
_COMMIT_BUCKETS_S: Final = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_LAG_BUCKETS_S: Final = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)


class _Scrape(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def metrics_route(node: Node) -> web.RouteDef:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    commit_time = Histogram(
        "piecework_commit_seconds", "Time to put one log entry on disk.", buckets=_COMMIT_BUCKETS_S, registry=registry
    )
    crank_lag = Histogram(
        "piecework_crank_lag_seconds", "Time from a deadline to its crank.", buckets=_LAG_BUCKETS_S, registry=registry
    )

    def observe(commit: Commit) -> None:
        commit_time.observe(commit.write_s)
        if commit.crank_lag_ms is not None:
            crank_lag.observe(commit.crank_lag_ms / SECOND)

    node.observers.append(observe)

    async def metrics(request: web.Request) -> web.Response:
        if not _is_scraper(node, request):
            refusal = "/metrics needs a bearer token. The operator gets it with: piecework metrics-token\n"
            return web.Response(text=refusal, status=401, headers={"www-authenticate": "Bearer"})
        families: list[Metric] = []
        with suppress(Unavailable):
            service = node.service()
            oldest_ms = await _oldest_open(service)
            families += _market_families(service, oldest_ms, node.reserves)
        families.append(GaugeMetricFamily("piecework_writer", "1 on the market's writer.", int(node.is_writer)))
        body = generate_latest(_Scrape([*families, *registry.collect()]))
        return web.Response(body=body, headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4, "cache-control": "no-store"})

    return web.get("/metrics", metrics)


def _is_scraper(node: Node, request: web.Request) -> bool:
    try:
        return is_secret(bearer_token(request), node.secret(TOKEN_PURPOSE).hex())
    except KeyFileError:
        return False


async def _oldest_open(service: Service) -> dict[str, int]:
    """When each queue's oldest open job was posted: one look into an index for each."""
    names = [name for name, queue in service.engine.market.queues.items() if queue.jobs["open"]]
    if not names:
        return {}
    await service.catch_up()
    ids = await service.slow.run(lambda store: [store.jobs.oldest_id(name, "open") for name in names])
    with service.engine.serving():
        return {job.queue: job.created_ms for job in service.engine.writer.loader.jobs(list(filter(None, ids)))}


def _market_families(service: Service, oldest_ms: dict[str, int], reserves: Reserves | None) -> Iterator[Metric]:
    engine = service.engine
    market, now_ms = engine.market, engine.clock.now_ms()
    unit = 10**market.genesis.token.decimals

    for noun in ("jobs", "tasks"):
        depth = GaugeMetricFamily(f"piecework_{noun}", f"Unclosed {noun}.", labels=["queue", "state"])
        for queue in market.queues.values():
            for state, count in getattr(queue, noun).items():
                depth.add_metric([queue.name, state], count)
        yield depth

    def age_s(queue: Queue) -> float:
        return (now_ms - oldest_ms.get(queue.name, now_ms)) / SECOND

    online = Counter(seen.queue for seen in engine.presence.seen(None, None, now_ms) if seen.online)
    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    by_queue: list[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, Callable[[Queue], float]]] = [
        (gauge, "oldest_open_job_age_seconds", "Time since the oldest open job was posted.", age_s),
        (gauge, "vault_tokens", "What the vault holds.", lambda queue: queue.vault / unit),
        (gauge, "staked_tokens", "Workers' stakes.", lambda queue: queue.stakes / unit),
        (gauge, "workers_online", "Worker processes that are online.", lambda queue: online[queue.name]),
        (gauge, "paused", "1 if the queue is paused.", lambda queue: int(queue.paused)),
        (counter, "claims", "Jobs claimed.", lambda queue: queue.claims),
        (counter, "waited_seconds", "Time that claimed jobs had waited.", lambda queue: queue.waited_ms / SECOND),
        (counter, "settlements", "Payments to workers.", lambda queue: queue.payments),
        (counter, "settled_tokens", "Paid for work, fees included.", lambda queue: queue.paid / unit),
        (counter, "slashes", "Slashes of a stake.", lambda queue: queue.slashes),
        (counter, "slashed_tokens", "Taken from stakes.", lambda queue: queue.slashed / unit),
    ]
    for kind, name, meaning, measure in by_queue:
        family = kind(f"piecework_{name}", meaning, labels=["queue"])
        for queue in market.queues.values():
            family.add_metric([queue.name], measure(queue))
        yield family

    by_member = [
        ("logged_bytes", "What a member has been charged for the log.", engine.allowance.logged_bytes),
        ("over_allowance", "Transactions turned away for a spent allowance.", engine.allowance.turned_away),
    ]
    for name, meaning, counts in by_member:
        family = counter(f"piecework_{name}", meaning, labels=["member"])
        for member, count in counts.most_common(_MOST_MEMBERS):
            family.add_metric([member or "strangers"], count)
        yield family

    yield gauge("piecework_supply_tokens", "All wallets and vaults.", market.totals.supply / unit)
    yield gauge("piecework_log_position", "The last log entry.", engine.writer.position)
    if reserves is not None:
        yield gauge("piecework_reserves_tokens", "What the chain's vault holds.", reserves.tokens / unit)
        yield gauge("piecework_shortfall_tokens", "What the chain's vault lacks.", reserves.shortfall / unit)
