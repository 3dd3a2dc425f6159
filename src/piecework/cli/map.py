"""`piecework map`."""

import asyncio
import gc
import json as json_module
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final

from cyclopts import Group, Parameter, validators

from piecework.cli.common import DEFAULT_CLIENT, Client
from piecework.cli.options import Amount
from piecework.cli.output import counted, json_text, print_json, say
from piecework.cli.progress import show_progress
from piecework.cli.waiting import alongside
from piecework.cli.work_options import (
    AUCTIONS,
    JOBS,
    NO_JOB_FLAGS,
    NO_SHARED_FLAGS,
    NO_TASK_FLAGS,
    JobFlags,
    SharedFlags,
    TaskFlags,
    given,
)
from piecework.files.readers import is_table
from piecework.files.text import STDIN, Format, Layout
from piecework.protocol.errors import UsageError
from piecework.protocol.units import Token

if TYPE_CHECKING:
    from piecework.client.map.durable import Quote
    from piecework.files.file_run import FileRun

_CHECKS: Final = Group("Checking results", sort_key=0.15)
_SHARE: Final = validators.Number(gte=0, lte=1)
_INPUT: Final = Group("Reading the input", sort_key=0.3)
_POSITIVE: Final = validators.Number(gte=1)
_STOP_SIGNALS: Final = (signal.SIGINT, signal.SIGTERM)
_SHOWN_CHARS: Final = 200


def map_rows(
    kind: str,
    file: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"], allow_leading_hyphen=True)] = None,
    shared: SharedFlags = NO_SHARED_FLAGS,
    budget: Amount | None = None,
    window: Annotated[int | None, Parameter(validator=_POSITIVE)] = None,
    dry_run: bool = False,
    json: bool = False,
    reward: Annotated[Amount | None, Parameter(group=JOBS)] = None,
    job: JobFlags = NO_JOB_FLAGS,
    verify: Annotated[float | None, Parameter(group=_CHECKS, metavar="SHARE", validator=_SHARE)] = None,
    no_verify: Annotated[bool, Parameter(group=_CHECKS)] = False,
    check: Annotated[str | None, Parameter(group=_CHECKS, metavar="PROGRAM")] = None,
    tolerance: Annotated[float | None, Parameter(group=_CHECKS, metavar="X")] = None,
    price: Annotated[Amount | None, Parameter(group=AUCTIONS)] = None,
    task: TaskFlags = NO_TASK_FLAGS,
    rounds: Annotated[int | None, Parameter(group=AUCTIONS)] = None,
    format: Annotated[Format | None, Parameter(group=_INPUT)] = None,
    encoding: Annotated[str, Parameter(group=_INPUT)] = "utf-8",
    delimiter: Annotated[str | None, Parameter(group=_INPUT)] = None,
    header_line: Annotated[int | None, Parameter(group=_INPUT, validator=_POSITIVE)] = None,
    columns: Annotated[str | None, Parameter(group=_INPUT)] = None,
    no_quotes: Annotated[bool, Parameter(group=_INPUT)] = False,
    sheet: Annotated[str | None, Parameter(group=_INPUT, metavar="NAME")] = None,
    as_file: Annotated[bool, Parameter(group=_INPUT)] = False,
    client: Client = DEFAULT_CLIENT,
) -> int:
    """Pay for the work on each row of a file, or each file of a folder. Run it again to go on where it stopped.

    Parameters
    ----------
    kind
        The kind of work.
    file
        JSON Lines, a JSON array, CSV, TSV or lines of text, each also as .gz; .xlsx; Parquet; a folder; or - for stdin.
    output
        A table if it ends in .csv or .tsv, and otherwise JSON Lines. A folder if the input is one. Default: stdout.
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
    verify
        The share of other accounts' results to buy again as a check, up to 1. Default: enough that a lie does not pay.
    no_verify
        Take every result as it comes.
    check
        Judge every result with this program instead. It gets {"input", "result"} on stdin, and exit 0 passes.
    tolerance
        Numbers in two results are the same within this relative or absolute difference.
    price
        The most that one seat may cost.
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
    sheet
        The sheet that holds the rows, if a workbook has several.
    as_file
        Send each file of a folder as a `File` with its name. Without this, those up to 8 MiB are sent as bytes.
    """
    if (reward is None) == (price is None):
        raise UsageError("give either --reward, for a job for each row, or --price, for an auction for each row.")
    if (verify is not None) + no_verify + (check is not None) > 1:
        raise UsageError("give only one of --verify, --no-verify and --check.")
    for_jobs = given(job, reward=reward, verify=False if no_verify else verify, check=check)
    for_auctions = given(task, price=price, rounds=rounds)
    if stray := next(iter(for_auctions if price is None else for_jobs), None):
        raise UsageError(f"--{stray.replace('_', '-')} goes with --{'price' if price is None else 'reward'}.")
    options = for_jobs | for_auctions | given(shared, budget=budget, as_file=as_file)
    if tolerance is not None and (no_verify or verify == 0 or check is not None or options.get("seats") == 1):
        raise UsageError(
            "--tolerance is for comparing two workers' results, and none are compared with --no-verify, --verify 0, "
            "--check or --seats 1."
        )
    if json and not dry_run:
        raise UsageError("--json goes with --dry-run. The output's name chooses its format.")
    layout = Layout(
        format=format,
        encoding=encoding,
        delimiter=delimiter,
        header_line=header_line,
        columns=columns,
        no_quotes=no_quotes,
        sheet=sheet,
    )
    output = None if output == STDIN else output
    if file.is_dir() and output is None and not dry_run:
        raise UsageError("the results for a folder go to a folder. Name it with -o.")
    if as_file and not file.is_dir():
        raise UsageError("--as-file is for the files of a folder.")

    # These are slow to import, and help and usage errors do not need them.
    import uvloop

    from piecework.client.agreement import close_enough
    from piecework.files.check_program import program_check
    from piecework.files.file_run import FileRun
    from piecework.files.source import checked_rows, require_output_fits

    options |= given(check=check if check is None else program_check(check))
    options |= given(same=None if tolerance is None else close_enough(tolerance))

    async def start(index: Any) -> int:
        async with (
            client.connect_async() as market,
            FileRun.open(market, kind, options, file, index, output or _print_lines) as run,
        ):
            quote = await run.engine.quote(run.rows - run.done)
            _print_quote(run, market.token, quote, has_columns=is_table(file, layout), json=json)
            await run.engine.require_funds(quote)
            return 0 if dry_run else await _go(run, market.token, quote, window)

    require_output_fits(file, layout, output)
    if file == STDIN and sys.stdin.isatty():
        say("Reading rows from the terminal. End them with Ctrl-D.")
    # Each collection would walk the libraries' objects, and thousands of rows are under way at once.
    gc.freeze()
    gc.set_threshold(50_000)
    with checked_rows(file, layout) as index:
        return uvloop.run(start(index))


def _print_lines(lines: list[bytes]) -> None:
    if sys.stdout.isatty():
        lines = [json_text(json_module.loads(line)).encode() for line in lines]
    sys.stdout.buffer.write(b"\n".join([*lines, b""]))
    sys.stdout.buffer.flush()


def _print_quote(run: "FileRun", token: Token, quote: "Quote", *, has_columns: bool, json: bool) -> None:
    first, to_do, each = run.output.index.first_input().decode(), run.rows - run.done, run.price.work
    say(f"{counted(run.rows, 'row')}. The first: {first[:_SHOWN_CHARS]}{'…' * (len(first) > _SHOWN_CHARS)}")
    if has_columns:
        say(f"Columns: {', '.join(map(repr, json_module.loads(first)))}")
    show = token.show
    checks = f", and about {show(quote.checks)} for checks" * bool(quote.checks)
    say(f"{run.done:,} done before, {to_do:,} to do at up to {show(each)} each: {show(to_do * each)}{checks}.")
    why = ", by the budget" if quote.is_cut_by_budget else ", if every result is disputed" * (quote.most > quote.work)
    say(f"This costs at most {show(quote.most)}{why}.")
    if quote.most < to_do * each + quote.checks:
        say("The budget will not cover every row.")
    if json:
        amounts = {name: token.to_text(getattr(quote, name)) for name in ("work", "checks", "most")}
        print_json({"rows": run.rows, "done": run.done, "to_do": to_do} | amounts)


async def _go(run: "FileRun", token: Token, quote: "Quote", window: int | None) -> int:
    from piecework.client.map.durable import Interrupted

    loop, received = asyncio.get_running_loop(), 0

    def on_signal(number: int) -> None:
        nonlocal received
        say("Stopping, and cancelling what no worker has begun. A second signal ends it at once.")
        received = number
        run.engine.interrupt()
        for other in _STOP_SIGNALS:
            signal.signal(other, signal.SIG_DFL)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, on_signal, number)
    try:
        async with alongside(show_progress(run, token.show)):
            with suppress(Interrupted):
                await run.go(quote.most, window)
    finally:
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
        _print_report(run, token)
    return 128 + received if received else int(bool(run.failed or run.output.printed_in_error))


def _print_report(run: "FileRun", token: Token) -> None:
    output, left, show = run.output, run.engine.leftovers, token.show
    rest = {"failed": run.failed, "not finished": run.rows - run.done - run.failed}
    counts = "".join(f", {count:,} {what}" for what, count in rest.items() if count)
    say(f"{run.done:,} of {counted(run.rows, 'row')} done{counts}. This run spent {show(run.engine.spent)}.")
    if (checks := run.engine.checks).results or checks.cost or checks.liars:
        say(checks.summary(token, has_own_check=getattr(run.order, "check", None) is not None))
    if output.printed_in_error:
        say(f"{counted(output.printed_in_error, 'printed line')} came from a liar. Run it again for the right lines.")
    if run.first_error:
        say(f"The first failure was {run.first_error}")
    if output.set_aside:
        say(f"Paid results that no row needs now: {output.set_aside:,}. They are kept in {output.aside.path}")
    if output.has_saved_files:
        say(f"The files in the results are saved in {output.files}")
    for path in output.rescued:
        say(f"The results that were paid for have been written again, to {path}")
    for path in output.edited:
        say(f"The table had been changed since it was written. That version is kept as {path}")
    if left:
        held, rent = sum(one.cost.work - one.spent for one in left), sum(one.cost.rent for one in left)
        amounts = [f"{show(units)} of {what}" for what, units in (("rewards", held), ("rent", rent)) if units]
        holding = f", holding {' and '.join(amounts)}" if amounts else ""
        unpaid = " Those rewards are not yet counted as spent." * bool(held)
        say(f"Still in the market: {counted(len(left), run.order.noun)}{holding}.{unpaid}")
    if disputed := [job for one in left for job in one.jobs if job.state == "disputed"]:
        at_stake = show(sum(job.reward + job.bond for job in disputed))
        say(f"Disputed: {len(disputed):,}. Of what was spent, {at_stake} comes back if the arbiters rule for you.")
    if left and run.done == run.rows:
        say("Once they are ruled on or answered, run the same command again: it closes them, and the rent comes back.")
    elif run.done < run.rows:
        say("Running it again goes on from here. No row that is done or under way is paid twice.")
