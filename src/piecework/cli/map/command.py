"""The options of `piecework map`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Final

from cyclopts import Group, Parameter, validators

from piecework.cli.common import DEFAULT_CLIENT, Client, Duration
from piecework.cli.map.source import STDIN, Format, Layout
from piecework.cli.output import UsageError

_JOBS: Final = Group("A job for each row", sort_key=0.1)
_AUCTIONS: Final = Group("An auction for each row", sort_key=0.2)
_INPUT: Final = Group("Reading the input", sort_key=0.3)
_POSITIVE: Final = validators.Number(gte=1)


def map_rows(
    kind: str,
    file: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"], allow_leading_hyphen=True)] = None,
    queue: str = "default",
    timeout: Duration | None = None,
    budget: Annotated[str | None, Parameter(metavar="AMOUNT")] = None,
    window: Annotated[int | None, Parameter(validator=_POSITIVE)] = None,
    dry_run: bool = False,
    json: bool = False,
    reward: Annotated[str | None, Parameter(group=_JOBS, metavar="AMOUNT")] = None,
    max_retries: Annotated[int | None, Parameter(group=_JOBS)] = None,
    priority: Annotated[int | None, Parameter(group=_JOBS)] = None,
    price: Annotated[str | None, Parameter(group=_AUCTIONS, metavar="AMOUNT")] = None,
    seats: Annotated[int | None, Parameter(group=_AUCTIONS)] = None,
    agree: Annotated[int | None, Parameter(group=_AUCTIONS)] = None,
    bidding: Annotated[Duration | None, Parameter(group=_AUCTIONS)] = None,
    rounds: Annotated[int | None, Parameter(group=_AUCTIONS)] = None,
    format: Annotated[Format | None, Parameter(group=_INPUT)] = None,
    encoding: Annotated[str, Parameter(group=_INPUT)] = "utf-8",
    delimiter: Annotated[str | None, Parameter(group=_INPUT)] = None,
    header_line: Annotated[int | None, Parameter(group=_INPUT, validator=_POSITIVE)] = None,
    columns: Annotated[str | None, Parameter(group=_INPUT)] = None,
    no_quotes: Annotated[bool, Parameter(group=_INPUT)] = False,
    client: Client = DEFAULT_CLIENT,
) -> int:
    """Pay for the work on each row of a file, or each file of a folder. Run it again to go on where it stopped.

    Parameters
    ----------
    kind
        The kind of work.
    file
        JSON Lines, a JSON array, CSV, TSV, lines of text, a folder, or - for stdin.
    output
        A JSON Lines file, or a folder if the input is one. Default: stdout.
    queue
        The queue to post in.
    timeout
        How long a worker has for one row. Default: 5m.
    budget
        The most that the output's rows may cost together, over all runs. Rent comes back, and does not count.
    window
        The most rows that are in the market at once.
    dry_run
        Check the input, show the most that it can cost, and stop.
    json
        With --dry-run, print the figures as JSON.
    reward
        What a row's result is paid.
    max_retries
        How often a job reopens after a worker has failed it. Default: 3.
    priority
        0 to 255. Among equal rewards, the highest is claimed first.
    price
        The most that one seat may cost.
    seats
        How many workers do each row, 1 to 3. Default: 3.
    agree
        How many results have to be equal. Default: 1.
    bidding
        How long bids are taken. Default: 10s.
    rounds
        How often a row may be auctioned, if it draws too few bids or results. Default: 1.
    format
        Default: by the file's name, and jsonl for stdin.
    encoding
        Such as utf-16 or cp1252.
    delimiter
        What separates cells: one character, or the word tab.
    header_line
        The line that names the columns. The lines above it are skipped.
    columns
        Names with commas between, for a table with no header. With --header-line they replace the header's.
    no_quotes
        Take quotes in a table as ordinary characters.
    """
    for_jobs = {"reward": reward, "max_retries": max_retries, "priority": priority}
    for_auctions = {"price": price, "seats": seats, "agree": agree, "bidding": bidding, "rounds": rounds}
    if (reward is None) == (price is None):
        raise UsageError("give either --reward, for a job for each row, or --price, for an auction for each row.")
    options, others = (for_jobs, for_auctions) if price is None else (for_auctions, for_jobs)
    if stray := next((name for name, value in others.items() if value is not None), None):
        raise UsageError(f"--{stray.replace('_', '-')} goes with --{next(iter(others))}.")
    if json and not dry_run:
        raise UsageError("--json goes with --dry-run. The results are always JSON Lines.")
    layout = Layout(
        format=format,
        encoding=encoding,
        delimiter=delimiter,
        header_line=header_line,
        columns=columns,
        no_quotes=no_quotes,
    )
    output = None if output == STDIN else output
    if file.is_dir():
        _require_folders(file, output, layout, dry_run=dry_run)
    elif output is not None:
        _require_file(file, output)

    # The client is slow to import, and help and usage errors do not need it.
    from piecework.cli.map.session import Request, carry_out

    request = Request(
        kind=kind,
        source=file,
        layout=layout,
        output=output,
        queue=queue,
        options={**options, "timeout": timeout},
        budget=budget,
        window=window,
        dry_run=dry_run,
        json=json,
    )
    return carry_out(request, client)


def _require_folders(source: Path, output: Path | None, layout: Layout, *, dry_run: bool) -> None:
    if layout != Layout():
        raise UsageError("a folder's files are sent as they are, so the options for reading the input do not apply.")
    if output is None:
        if not dry_run:
            raise UsageError("the results for a folder go to a folder. Name it with -o.")
        return
    source, output = Path(os.path.realpath(source)), Path(os.path.realpath(output))
    if source.is_relative_to(output) or output.is_relative_to(source):
        raise UsageError(f"results in {output} would mix with the input in {source}. Give a folder beside it with -o.")


def _require_file(source: Path, output: Path) -> None:
    if not output.parent.is_dir():
        raise UsageError(f"there is no folder {output.parent}. Make it, or give another -o.")
    if not output.exists():
        return
    if not output.is_file():
        raise UsageError(f"{output} is not a file. Give a file with -o, or leave -o out for stdout.")
    if os.path.samestat(os.fstat(sys.stdin.fileno()) if source == STDIN else source.stat(), output.stat()):
        raise UsageError(f"{output} is the input. Give another file with -o.")
