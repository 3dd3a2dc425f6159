"""`piecework worker`."""

from typing import Annotated

from cyclopts import Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Duration
from piecework.cli.options import Pairs, Whom
from piecework.protocol.errors import UsageError
from piecework.protocol.limits import MAX_ACTIVE
from piecework.worker.loading import NoSuchWorker, load_worker
from piecework.worker.plan import DEFAULT_GRACE_S
from piecework.worker.program import Output, Program
from piecework.worker.reloading import run_until_interrupted
from piecework.worker.worker import Worker

Amount = Annotated[str | None, Parameter(metavar="TOKENS")]
Target = Annotated[str, Parameter(metavar="MODULE:OBJECT | -- PROGRAM...")]


def worker(
    *target: Target,
    kind: str | None = None,
    stake: Amount = None,
    concurrency: int | None = None,
    bid: Amount = None,
    min_reward: Amount = None,
    output: Output | None = None,
    grace: Duration | None = None,
    queue: str | None = None,
    max_active: int | None = None,
    avoid: Whom = (),
    offers: Pairs = (),
    cache_gb: Annotated[float | None, Parameter(metavar="GB")] = None,
    rate: Annotated[str | None, Parameter(metavar="JOBS/UNIT")] = None,
    reload: bool = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Stake in a queue, and do its jobs with Python handlers or with any program.

    A program gets the payload on stdin, and its stdout is the result. In its arguments, {input} and {output} stand for
    files that take their places. A non-zero exit gives the job back: for good with 65, and for a minute with 75.
    Ctrl-C finishes the jobs in hand, and a second Ctrl-C gives them back.

    Args:
        target: A `piecework.Worker` as MODULE:OBJECT, or with --kind, a program and its arguments after `--`.
        kind: The kind of job that the program does.
        stake: What to stake when registering. Default: twice the queue's minimum.
        concurrency: How many jobs run at once. Default: 1.
        bid: Join auctions too, at this price.
        min_reward: Claim no job that pays less.
        output: How to read the program's output. Default: text, or with {output}, file.
        grace: How long SIGTERM lets running jobs go on. Default: 8s.
        queue: Default: the queue named `default`.
        max_active: Fix how many jobs and bids this key may hold. Default: raised as needed.
        avoid: Take no work from this creator, an address or a name. Give it again for each.
        offers: What this machine has, for jobs with needs, such as gpu=a100. Give it again for each.
        cache_gb: How much of the downloaded files to keep for later jobs. Default: 10.
        rate: Start no more jobs of each kind than this, such as 10/s or 100/m.
        reload: For development: start again when the code changes.
    """
    require_count("--concurrency", concurrency)
    require_count("--max-active", max_active)
    grace_s = None if grace is None else grace.total_seconds()
    if reload:
        return run_until_interrupted(target, DEFAULT_GRACE_S if grace_s is None else grace_s)
    chosen = choose("worker", target, kind, output)
    settings = {"stake": stake, "concurrency": concurrency, "queue": queue, "max_active": max_active}
    chosen.plan.override(
        min_reward, bid, rate, cache_gb=cache_gb, url=client.url, key=client.key, grace_s=grace_s, **settings
    )
    chosen.plan.add_avoided(avoid)
    chosen.plan.add_offers(dict(offers))
    return chosen.run()


def require_count(name: str, count: int | None) -> None:
    if count is not None and not 1 <= count <= MAX_ACTIVE:
        raise UsageError(f"{name} is 1 to {MAX_ACTIVE:,}, not {count}.")


def choose(command: str, target: tuple[str, ...], kind: str | None, output: Output | None) -> Worker:
    """The handlers that a command line names."""
    if kind is not None and target:
        chosen = Worker()
        chosen.handler(kind)(Program(target, output))
        return chosen
    module_name, _, name = target[0].partition(":") if len(target) == 1 else ("", "", "")
    module_name = module_name.removesuffix(".py")
    if output is not None or not all(part.isidentifier() for part in (name, *module_name.split("."))):
        raise UsageError(f"give MODULE:OBJECT, or a kind and a program: piecework {command} --kind wc -- wc -w")
    try:
        return load_worker(module_name, name)
    except NoSuchWorker as error:
        raise UsageError(str(error)) from None
