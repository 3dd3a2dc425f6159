"""`piecework post`."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.news import commentary
from piecework.cli.options import Amount, Id, Name, Text
from piecework.cli.output import json_text, print_json, say
from piecework.cli.values import TEXT_PAYLOAD, PayloadSource, SaveTo, value_json, write_value
from piecework.cli.views import record_json
from piecework.cli.waiting import undone_on_interrupt
from piecework.cli.work_options import NO_JOB_FLAGS, NO_SHARED_FLAGS, JobFlags, SharedFlags, given
from piecework.protocol.attachments import BadAttachment, WrongHash
from piecework.protocol.errors import PieceworkError, Refused, UsageError
from piecework.protocol.queries import ListJobs

if TYPE_CHECKING:
    from piecework.client.job import AsyncJob
    from piecework.client.market import AsyncMarket


def post(
    kind: Name,
    payload: str | None = None,
    /,
    *,
    reward: Amount,
    wait: bool = False,
    output: SaveTo = None,
    source: PayloadSource = TEXT_PAYLOAD,
    shared: SharedFlags = NO_SHARED_FLAGS,
    job_flags: JobFlags = NO_JOB_FLAGS,
    after: Annotated[tuple[Id, ...], Parameter(consume_multiple=True)] = (),
    idempotency_key: Text | None = None,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Post one job, and print its id or, with --wait, its result.

    Parameters
    ----------
    kind
        The kind of work, which workers choose by.
    payload
        The job's input, as text.
    reward
        What the worker is paid, in tokens.
    wait
        Show the job's progress and log, then print its result and approve it. Ctrl-C or SIGTERM cancels the job unless
        a worker holds it.
    after
        Start when these jobs are approved, with their results. If one fails, this job is cancelled and refunded.
    idempotency_key
        Posting again with the same key finds the first job, and pays nothing more.
    """
    if output and not wait:
        raise UsageError("-o needs --wait.")
    value = source.read(payload)

    async def run() -> None:
        async with client.connect_async() as market:
            options = given(shared, job_flags, after=after, idempotency_key=idempotency_key)
            posting = market.post(kind, value, reward=reward, **options)
            async with undone_on_interrupt(posting, _cancel) as job:
                if wait:
                    say(f"Posted job {job.id} for {market.token.show(job.record.reward)}.")
                    async with commentary(market, job):
                        result = await _result_of(job)
            if wait:
                await _deliver(market, job, result, output, json=json)
                return
            try:
                print(json_text(await _job_json(market, job), indent=2) if json else job.id, flush=True)
            except OSError:
                # The command fails, and whoever ran it must not take the job for unposted.
                say(f"Posted job {job.id}.")
                raise

    asyncio.run(run())


async def _result_of(job: "AsyncJob") -> Any:
    try:
        return await job.result()
    except WrongHash:
        raise
    except BadAttachment as error:
        way_out = f"It is paid for after the review unless you run: piecework job dispute {job.id}"
        raise PieceworkError(f"the result cannot be read: {error}\n{way_out}") from None


async def _job_json(market: "AsyncMarket", job: "AsyncJob") -> dict[str, Any]:
    page = await market.read(ListJobs(ids=(job.id,)))
    return record_json(page.jobs[0] if page.jobs else job.record, page, market.token)


async def _deliver(market: "AsyncMarket", job: "AsyncJob", result: Any, output: Path | None, *, json: bool) -> None:
    if output or not json:
        write_value(result, f"piecework job result {job.id}", output)
    if job.state == "submitted":
        try:
            await job.approve()
        except Refused:
            # A short review may have passed, which pays the worker too.
            if (await job.refresh()).state == "submitted":
                raise
    if json:
        print_json(await _job_json(market, job) | value_json("result", result))
    if job.state == "disputed":
        raise PieceworkError(f"this result is disputed. See: piecework job show {job.id}")
    say(f"Job {job.id} is approved, and its worker is paid.")


async def _cancel(job: "AsyncJob") -> None:
    with suppress(Refused):
        await job.cancel()
        say(f"Cancelled job {job.id}. Its reward is back in your wallet.")
        return
    if (await job.refresh()).state == "claimed":
        stop = f"To stop its worker, for a share of the reward: piecework job cancel {job.id} --running"
        say(f"Job {job.id} is claimed, so it cannot be cancelled for free, and goes on.\n{stop}")
    else:
        say(f"Job {job.id} is {job.state}, so it cannot be cancelled. See: piecework job show {job.id}")
