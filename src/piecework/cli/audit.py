"""`piecework audit`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from piecework.audit import AuditFailure, sources
from piecework.audit.report import Report, audit_source
from piecework.cli.chain import DEFAULT_CLUSTER, Cluster
from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.output import complain, print_json
from piecework.client.blocking import connect
from piecework.client.heads import Heads
from piecework.protocol.errors import UsageError


def audit(
    source: Annotated[str | None, Parameter(metavar="URL|DATABASE|BACKUP")] = None,
    /,
    *,
    resume: Annotated[bool, Parameter(name="--continue")] = False,
    heads: Path | None = None,
    trust_snapshots: bool = False,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
    cluster: Cluster = DEFAULT_CLUSTER,
) -> int:
    """Check every signature and hash, run the rules again, and compare the outcome with the log and the balances.

    Exits 1 at the first bad entry, and names it. With --rpc, it also holds a vault's reserves to the supply.

    Args:
        source: A market's URL, a SQLite file, a postgresql:// URL or a backup. Default: the market of --url.
        resume: Go on from the last audit that had this option, and save the progress for the next.
        heads: Somebody's file of signed heads to hold the log to, besides your own.
        trust_snapshots: Exit 0 even though entries made under other rules could not be run again.
    """
    if heads is not None and not heads.is_file():
        raise UsageError(f"there is no file {heads}.")
    try:
        with _opened(source or client.url, client.key) as market:
            kept = Heads(market.genesis).all() + (Heads(market.genesis, heads).all() if heads else [])
            with _progress(market.end) as on_progress:
                report = audit_source(market, kept, resume, on_progress)
    except AuditFailure as failure:
        if json:
            print_json({"status": "failed", "position": failure.position, "reason": failure.reason})
        raise
    if cluster.rpc and market.genesis.vault and report.auditor.in_step:
        report.reserves = cluster.reserves(report.auditor.market)
    if json:
        print_json(report.fields())
    else:
        _print(report)
    if objection := report.objection(trust_snapshots=trust_snapshots):
        complain(objection)
    return 1 if objection else 0


@contextmanager
def _opened(source: str | None, key: str | None) -> Iterator[sources.Source]:
    if source is None or source.startswith(("http://", "https://")):
        with connect(source, key) as market:
            yield sources.served_source(market.genesis, market.read)
    else:
        with sources.stored_source(source) as stored:
            yield stored


@contextmanager
def _progress(end: int) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Auditing", total=end)
        yield lambda position: progress.update(bar, completed=position)


def _print(report: Report) -> None:
    auditor, market, reserves = report.auditor, report.auditor.market, report.reserves
    verdict = f"{auditor.not_rerun:,} not re-run, of" if auditor.not_rerun else "Passed:"
    print(f"{verdict} {auditor.position:,} entries with {auditor.transactions:,} signed transactions.")
    if report.start:
        print(f"Entries up to {report.start:,} were checked by earlier audits.")
    if auditor.in_step:
        print(f"The balances are those that the log gives, and add up to {market.show(market.totals.supply)}.")
    print(f"The log holds to the {report.heads:,} signed heads that were kept. It ends in {auditor.hash.hex()}.")
    if reserves:
        print(
            f"The {'frozen ' if reserves.frozen else ''}vault holds {market.show(reserves.tokens)}, for that supply, "
            f"{market.show(reserves.uncollected)} uncollected and {market.show(reserves.uncredited)} uncredited."
        )
    elif market.genesis.vault:
        print("The vault's reserves were not checked. To do that, give --rpc.")
