"""`piecework audit`."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from piecework.audit import AuditFailure, Auditor, sources
from piecework.cli.chain import DEFAULT_CLUSTER, Cluster
from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.output import UsageError, complain, print_json
from piecework.client.blocking import connect
from piecework.client.heads import Heads
from piecework.engine.reserves import Reserves
from piecework.local.home import private_folder
from piecework.protocol.json_form import to_json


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

    Parameters
    ----------
    source
        A market's URL, a SQLite file, a postgresql:// URL or a backup. Default: the market of --url.
    resume
        Go on from the last audit that had this option, and save the progress for the next.
    heads
        Somebody's file of signed heads to hold the log to, besides your own.
    trust_snapshots
        Exit 0 even though entries made under other rules could not be run again.
    """
    if heads is not None and not heads.is_file():
        raise UsageError(f"there is no file {heads}.")
    try:
        with _opened(source or client.url, client.key) as market:
            kept = Heads(market.genesis).all() + (Heads(market.genesis, heads).all() if heads else [])
            saved = private_folder("audits") / f"{bytes.fromhex(market.genesis.id).hex()}.state" if resume else None
            auditor = Auditor.load(saved) if saved and saved.exists() else Auditor()
            start = auditor.position
            with _progress(start, market.end) as on_progress:
                sources.audit(market, auditor, kept, on_progress)
    except AuditFailure as failure:
        if json:
            print_json({"status": "failed", "position": failure.position, "reason": failure.reason})
        raise
    if saved:
        auditor.save(saved)
    reserves = cluster.reserves(auditor.market) if cluster.rpc and market.genesis.vault and auditor.in_step else None
    _report(auditor, start, len(kept), reserves, json)
    if reserves and reserves.shortfall:
        complain(f"the vault holds {auditor.market.show(reserves.shortfall)} less than the market owes.")
        return 1
    if auditor.not_rerun and not (trust_snapshots and auditor.in_step):
        complain(
            f"{auditor.not_rerun:,} entries were made under other rules, and were not run again. Audit them with the "
            "release that made them and --continue, or accept the snapshot after them with --trust-snapshots."
        )
        return 1
    return 0


@contextmanager
def _opened(source: str | None, key: str | None) -> Iterator[sources.Source]:
    if source is None or source.startswith(("http://", "https://")):
        with connect(source, key) as market:
            yield sources.served_source(market.genesis, market.read)
    else:
        with sources.stored_source(source) as stored:
            yield stored


@contextmanager
def _progress(start: int, end: int) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # The audit makes no cycles, and each collection would walk all that it holds.
    gc.disable()
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Auditing", total=end, completed=start)
            yield lambda position: progress.update(task, completed=position)
    finally:
        gc.enable()


def _report(auditor: Auditor, start: int, heads: int, reserves: Reserves | None, json: bool) -> None:
    market = auditor.market
    report = {
        "status": "not re-run" if auditor.not_rerun else "passed",
        "market": market.genesis.id,
        "position": auditor.position,
        "hash": auditor.hash.hex(),
        "continued_from": start,
        "transactions": auditor.transactions,
        "not_rerun": auditor.not_rerun,
        "heads": heads,
        "supply": market.genesis.token.to_text(market.totals.supply) if auditor.in_step else None,
    }
    if reserves:
        report["reserves"] = to_json(reserves, market.genesis.token.to_text)
        report["status"] = "short" if reserves.shortfall else report["status"]
    if json:
        print_json(report)
        return
    verdict = f"{auditor.not_rerun:,} not re-run, of" if auditor.not_rerun else "Passed:"
    print(f"{verdict} {auditor.position:,} entries with {auditor.transactions:,} signed transactions.")
    if start:
        print(f"Entries up to {start:,} were checked by earlier runs.")
    if auditor.in_step:
        print(f"The balances are those that the log gives, and add up to {market.show(market.totals.supply)}.")
    print(f"The log holds to the {heads:,} signed heads that were kept. It ends in {auditor.hash.hex()}.")
    if reserves:
        print(
            f"The {'frozen ' if reserves.frozen else ''}vault holds {market.show(reserves.tokens)}, for that supply, "
            f"{market.show(reserves.uncollected)} uncollected and {market.show(reserves.uncredited)} uncredited."
        )
    elif market.genesis.vault:
        print("The vault's reserves were not checked. To do that, give --rpc.")
