"""An audit from start to end, of a running market or of a database."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from piecework.audit.auditor import AuditFailure, Auditor
from piecework.audit.comparison import compare_served, compare_stored
from piecework.audit.heads import KeptHeads
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.log import Head, StoredEntry
from piecework.protocol.queries import GetLedger, GetLog, Query
from piecework.protocol.records import Genesis
from piecework.protocol.transactions import MALFORMED
from piecework.store.blobs import open_blobs
from piecework.store.database import FormatError
from piecework.store.files import FileTables
from piecework.store.store import Store


@dataclass(frozen=True)
class Source:
    """A market, held at the position `end`."""

    genesis: Genesis
    end: int
    page: Callable[[int, int], list[StoredEntry]]
    compare: Callable[[Auditor], None]
    head: Head | None = None
    # Whether it is a copy that has never been served, and so may well end before what was signed since.
    is_backup: bool = False


def served_source(genesis: Genesis, read: Callable[[Query[Any]], Any]) -> Source:
    ledger = read(GetLedger())
    return Source(
        genesis,
        ledger.head.position,
        lambda after, limit: read(GetLog(after, limit)).entries,
        lambda auditor: compare_served(auditor, ledger),
        ledger.head,
    )


@contextmanager
def stored_source(location: str) -> Iterator[Source]:
    """A database or a backup. It may be serving meanwhile."""
    with closing(Store.open(location)) as store:
        with _readable(1):
            genesis = store.log.genesis()
        if genesis is None:
            raise AuditFailure(1, "it is missing, or does not say what the market is.")
        blobs = open_blobs(FileTables(store.database).location(), store.database)
        with blobs.kept(genesis.id), store.database.read_transaction():
            last = store.log.last()
            assert last is not None
            compare = partial(compare_stored, store=store, blobs=blobs)
            yield Source(genesis, last[0], store.log.page, compare, is_backup=not store.has_been_served())


@contextmanager
def _readable(position: int) -> Iterator[None]:
    try:
        yield
    except (FormatError, *MALFORMED) as error:
        raise AuditFailure(position, f"what is stored cannot be read: {error}") from None


def audit(source: Source, auditor: Auditor, kept: Iterable[Head], on_progress: Callable[[int], None]) -> None:
    """Take `auditor` to the end of `source`. `kept` are heads that the node signed earlier."""
    if source.head is not None and not source.head.is_signed_for(source.genesis):
        raise AuditFailure(source.end, "the head that is served does not bear the node's signature.")
    kept = [head for head in kept if head.position <= source.end or not source.is_backup]
    heads = KeptHeads(source.genesis, source.end, [*kept, *filter(None, [source.head])])
    if auditor.position:
        for position in heads.positions(before=auditor.position):
            heads.check(position, _hash_at(source, position), source.genesis.node)
        if _hash_at(source, auditor.position) != auditor.hash:
            way_out = "If the market was restored from a backup, delete its file in PIECEWORK_HOME/audits."
            raise AuditFailure(auditor.position, f"it is not the entry that the last audit ended at. {way_out}")
        heads.check(auditor.position, auditor.hash, source.genesis.node)
    while auditor.position < source.end:
        for stored in _next_page(source, auditor):
            node = auditor.market.node if auditor.position else source.genesis.node
            auditor.check(stored)
            heads.check(stored.position, stored.hash, node)
        on_progress(auditor.position)
    if auditor.market.genesis != source.genesis:
        raise AuditFailure(1, "it describes another market than the one that is served.")
    heads.finish(auditor.market)
    if auditor.in_step:
        if source.head is not None and source.head.signer(source.genesis) != auditor.market.node:
            raise AuditFailure(source.end, f"the head that is served is not signed by {auditor.market.node}, the node.")
        with _readable(source.end):
            source.compare(auditor)


def _hash_at(source: Source, position: int) -> bytes | None:
    return next((entry.hash for entry in source.page(position - 1, 1) if entry.position == position), None)


def _next_page(source: Source, auditor: Auditor) -> list[StoredEntry]:
    try:
        page = source.page(auditor.position, min(MAX_PAGE, source.end - auditor.position))
    except FormatError:
        # One of the page's entries is damaged. Going singly names it.
        with _readable(auditor.position + 1):
            page = source.page(auditor.position, 1)
    if not page:
        raise auditor.failure(f"it is missing, though the market stands at entry {source.end}.")
    return page
