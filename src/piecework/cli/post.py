"""`piecework post`."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Amount, Name, Text
from piecework.cli.output import counted, json_text, print_json, say
from piecework.cli.values import TEXT_PAYLOAD, PayloadSource, value_json, write_value
from piecework.cli.views import record_json
from piecework.cli.waiting import alongside, undone_on_interrupt
from piecework.cli.work_options import NO_JOB_FLAGS, NO_SHARED_FLAGS, JobFlags, SharedFlags, given
from piecework.protocol.attachments import BadAttachment, WrongHash
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.limits import MAX_PAGE
from piecework.protocol.queries import CountTakers, ListJobs, ListWorkers

if TYPE_CHECKING:
    from piecework.client.job import AsyncJob
    from piecework.client.market import AsyncMarket

# An idle worker claims within milliseconds, and one that is between two jobs within this.
_UNCLAIMED_S: Final = 1.5


def post(
    kind: Name,
    payload: str | None = None,
    /,
    *,
    reward: Amount,
    wait: bool = False,
    source: PayloadSource = TEXT_PAYLOAD,
    shared: SharedFlags = NO_SHARED_FLAGS,
    job_flags: JobFlags = NO_JOB_FLAGS,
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
        Wait for the result, print it and approve it. Ctrl-C or SIGTERM cancels the job unless a worker holds it.
    idempotency_key
        Posting again with the same key finds the first job, and pays nothing more.
    """
    value = source.read(payload)

    async def run() -> None:
        async with client.connect_async() as market:
            options = given(shared, job_flags, idempotency_key=idempotency_key)
            posting = market.post(kind, value, reward=reward, **options)
            async with undone_on_interrupt(posting, _cancel) as job:
                if wait:
                    say(f"Posted job {job.id} for {market.token.show(job.record.reward)}.")
                    async with alongside(_say_if_nobody_takes(market, job)):
                        result = await _result_of(job)
            if wait:
                await _deliver(market, job, result, json=json)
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


async def _deliver(market: "AsyncMarket", job: "AsyncJob", result: Any, *, json: bool) -> None:
    if not json:
        write_value(result, f"piecework job result {job.id}")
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
    say(f"Job {job.id} is {(await job.refresh()).state}, so it cannot be cancelled. See: piecework job show {job.id}")


async def _say_if_nobody_takes(market: "AsyncMarket", job: "AsyncJob") -> None:
    posted = job.record
    await asyncio.sleep(_UNCLAIMED_S)
    if (await job.refresh()).state != "open":
        return
    if (await market.read(CountTakers(posted.queue, posted.kind, posted.reward))).waiting:
        return
    workers = (await market.read(ListWorkers(queue=posted.queue, limit=MAX_PAGE))).workers
    wanted = f"{posted.kind} jobs at {market.token.show(posted.reward)}"
    if busy := sum(worker.active > 0 for worker in workers):
        say(f"No idle worker takes {wanted}. Queue {posted.queue} has {counted(busy, 'busy worker')}.")
    else:
        start = f"piecework worker --kind {posted.kind}{f' --queue {posted.queue}' * (posted.queue != 'default')}"
        say(f"No worker is there for {wanted}. Start one with: {start} -- PROGRAM")
    say("Still waiting. Ctrl-C cancels the job.")
