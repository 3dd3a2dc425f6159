"""Comparing what a market serves or stores with what its log gives."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, Final

from msgspec import Struct

from piecework.audit.auditor import AuditFailure, Auditor
from piecework.audit.conservation import vault_complaint
from piecework.audit.files import file_complaints
from piecework.protocol.attachments import StoredRole, digest
from piecework.protocol.delta import Delta, worker_key
from piecework.protocol.records import Job, Task
from piecework.protocol.replies import Ledger
from piecework.protocol.tally import Tallies, merged
from piecework.rules.market import Market
from piecework.rules.versions import with_history_of
from piecework.store.blobs import Blobs
from piecework.store.store import RECORD_KINDS, Store

_KEYS_PER_QUERY: Final = 10_000


def compare_served(auditor: Auditor, ledger: Ledger) -> None:
    """`ledger` was read at the auditor's position."""
    served = Delta(
        ledger.totals,
        {account.address: account for account in ledger.accounts},
        {queue.name: queue for queue in ledger.queues},
        {worker_key(worker.queue, worker.address): worker for worker in ledger.workers},
    )
    _raise_first(auditor, _balance_complaints(auditor, served, ("account", "queue", "worker")))


def compare_stored(auditor: Auditor, store: Store, blobs: Blobs) -> None:
    """`store` is held at the auditor's position."""
    _raise_first(auditor, chain(_stored_complaints(auditor, store), file_complaints(store, blobs)))


def _raise_first(auditor: Auditor, complaints: Iterator[str]) -> None:
    if complaint := next(complaints, None):
        raise AuditFailure(auditor.position, complaint)


def _balance_complaints(auditor: Auditor, found: Delta, kinds: Iterable[str]) -> Iterator[str]:
    market = auditor.market
    if complaint := vault_complaint(market):
        yield complaint
    for kind in kinds:
        field, _ = RECORD_KINDS[kind]
        yield from _record_differences(auditor, kind, getattr(market, field), getattr(found, field).items())
    yield from _differences("market's", {"totals": market.totals}, [("totals", found.totals)])


def _stored_complaints(auditor: Auditor, store: Store) -> Iterator[str]:
    market, stored = auditor.market, Market(auditor.market.genesis)
    if records := store.records():
        stored.install(records)
    jobs: dict[int, Job | None] = {}
    tasks: dict[int, Task | None] = {}
    tallies: list[Tallies] = []
    for _, pending in store.pending():
        tallies.append(pending.tallies)
        stored.install(pending.delta)
        jobs |= pending.delta.jobs
        tasks |= pending.delta.tasks
    yield from _balance_complaints(auditor, stored.standing_records(), RECORD_KINDS)
    yield from _record_differences(auditor, "job", market.jobs, _current(store.jobs.checked(market.jobs), jobs))
    yield from _differences("task", market.tasks, _current(store.tasks.checked(market.tasks), tasks))
    keys = list(market.keys)
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        some = keys[start : start + _KEYS_PER_QUERY]
        found = store.find_keys(some)
        if any(stored.keys.get(key, found.get(key, 0)) != market.keys[key] for key in some):
            yield "an idempotency key does not lead to the job or task that the log gives it."
    if (sums := auditor.tallies) is not None and not auditor.awaits_upgrade:
        written = (part for _, part in store.tallies.between(0, 2**63 - 1, lambda _: None))
        given = {group: sums.tally(group) for group in sums}
        yield from _differences("report's row", given, merged(chain(written, tallies)).items())
    tables = store.attachment_tables()
    for role, hashes in _attachment_hashes(market).items():
        yield from _differences(f"attachment in {role} of", hashes, tables[role].each(digest) if role in tables else ())


def _current(stored: Iterable[list[Any]], pending: Mapping[int, Any]) -> Iterator[tuple[int, Any]]:
    for row in stored:
        yield from [(record.id, record) for record in row if record.id not in pending]
    yield from ((id, record) for id, record in pending.items() if record is not None)


def _attachment_hashes(market: Market) -> dict[StoredRole, dict[int, bytes]]:
    jobs = market.jobs.values()
    return {
        "payloads": {job.id: job.payload_hash for job in jobs if job.payload_hash and not job.task},
        "results": {job.id: job.result_hash for job in jobs if job.result_hash},
        "errors": {job.id: job.error_hash for job in jobs if job.error_hash},
        "reasons": {job.id: job.reason_hash for job in jobs if job.reason_hash},
        "task_payloads": {task.id: task.payload_hash for task in market.tasks.values() if task.payload_hash},
        "schedule_payloads": {one.id: hash for one in market.schedules.values() if (hash := one.job.payload_hash)},
    }


def _record_differences(
    auditor: Auditor, noun: str, expected: Mapping[Any, Any], found: Iterable[tuple[Any, Any]]
) -> Iterator[str]:
    if auditor.awaits_upgrade:
        found = ((name, with_history_of(expected.get(name), record)) for name, record in found)
    return _differences(noun, expected, found)


def _differences(noun: str, expected: Mapping[Any, Any], found: Iterable[tuple[Any, Any]]) -> Iterator[str]:
    missing = dict(expected)
    for name, value in found:
        given = missing.pop(name, None)
        if given is None:
            yield f"the {noun} {name} is there, and the log does not give it."
        elif value != given:
            yield f"the {noun} {name} {_first_difference(value, given)}."
    if missing:
        yield f"the {noun} {min(missing)} is missing, and the log gives it."


def _first_difference(found: Any, expected: Any) -> str:
    if not isinstance(found, Struct):
        return "does not match its hash in the log"
    field = next(name for name in found.__struct_fields__ if getattr(found, name) != getattr(expected, name))
    return f"has {field} {getattr(found, field)!r}, and the log gives {getattr(expected, field)!r}"
