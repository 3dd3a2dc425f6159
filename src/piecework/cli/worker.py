"""`piecework worker`."""

import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Duration
from piecework.cli.output import UsageError
from piecework.protocol.limits import MAX_ACTIVE
from piecework.worker.context import ThisProcess
from piecework.worker.program import Output, Program
from piecework.worker.worker import Worker

_USAGE = "give MODULE:OBJECT, or a kind and a program: piecework worker --kind wc -- wc -w"

Amount = Annotated[str | None, Parameter(metavar="TOKENS")]


def worker(
    *target: Annotated[str, Parameter(metavar="MODULE:OBJECT | -- PROGRAM...")],
    kind: str | None = None,
    stake: Amount = None,
    concurrency: int | None = None,
    bid: Amount = None,
    min_reward: Amount = None,
    output: Output | None = None,
    grace: Duration | None = None,
    queue: str | None = None,
    max_active: int | None = None,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Stake in a queue, and do its jobs with Python handlers or with any program.

    A program gets the payload on stdin, and its stdout is the result. A non-zero exit gives the job back.
    Ctrl-C finishes the jobs in hand, and a second Ctrl-C gives them back.

    Args:
        target: A `piecework.Worker` as MODULE:OBJECT, or with --kind, a program and its arguments after `--`.
        kind: The kind of job that the program does.
        stake: What to stake when registering. Default: twice the queue's minimum.
        concurrency: How many jobs run at once. Default: 1.
        bid: Join auctions too, at this price.
        min_reward: Claim no job that pays less.
        output: How to read the program's stdout. Default: text.
        grace: How long SIGTERM lets running jobs go on. Default: 8s.
        queue: Default: the queue named `default`.
        max_active: Fix how many jobs and bids this key may hold. Default: raised as needed.
    """
    for name, count in (("--concurrency", concurrency), ("--max-active", max_active)):
        if count is not None and not 1 <= count <= MAX_ACTIVE:
            raise UsageError(f"{name} is 1 to {MAX_ACTIVE:,}, not {count}.")
    if kind is not None and target:
        chosen = Worker()
        chosen.handler(kind)(Program(target, output or "text"))
    elif kind is None and len(target) == 1 and output is None:
        chosen = _load(target[0])
    else:
        raise UsageError(_USAGE)

    settings: dict[str, Any] = {"stake": stake, "concurrency": concurrency, "queue": queue, "max_active": max_active}
    settings |= {"url": client.url, "key": client.key}
    plan = chosen.plan = replace(chosen.plan, **{name: value for name, value in settings.items() if value is not None})
    if grace is not None:
        plan.grace_s = grace.total_seconds()
    for name, handler in plan.handlers.items():
        plan.handlers[name] = handler._replace(min_reward=min_reward or handler.min_reward, bid=bid or handler.bid)
    chosen.run()


def _load(target: str) -> Worker:
    module_name, _, name = target.partition(":")
    module_name = module_name.removesuffix(".py")
    if not (name.isidentifier() and all(part.isidentifier() for part in module_name.split("."))):
        raise UsageError(_USAGE)
    sys.path.insert(0, str(Path.cwd()))
    ThisProcess.is_loading = True
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"there is no module {module_name!r} in this folder or among the installed ones.") from None
    finally:
        ThisProcess.is_loading = False
    if not isinstance(found := getattr(module, name, None), Worker):
        raise UsageError(f"{module_name} has no piecework.Worker named {name!r}.")
    return found
