"""`piecework arbiter`."""

from typing import Annotated

from cyclopts import Parameter

from piecework.arbiter.arbiter import arbitrate
from piecework.cli.common import DEFAULT_CLIENT, Client
from piecework.cli.options import Name, as_operator
from piecework.cli.worker import Target, choose, require_count
from piecework.worker.program import Output


def arbiter(
    *target: Target,
    kind: str | None = None,
    tolerance: Annotated[float | None, Parameter(metavar="X")] = None,
    output: Output | None = None,
    concurrency: int = 1,
    queue: Name | None = None,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """For an arbiter: redo each disputed job, with Python handlers or with any program, and vote.

    It votes for the worker if its own result is the same, and for the creator if it gets another, three times. When it
    cannot tell, it abstains and says why. Without --key it uses the operator's key.

    Args:
        target: A `piecework.Worker` as MODULE:OBJECT, or with --kind, a program and its arguments after `--`.
        kind: The kind of job that the program does.
        tolerance: Numbers are the same within this relative or absolute difference, such as 1e-6.
        output: How to read the program's output. Default: text, or with {output}, file.
        concurrency: How many jobs are redone at once.
        queue: Only in this queue. Default: every queue in which the key is an arbiter.
    """
    require_count("--concurrency", concurrency)
    plan = choose("arbiter", target, kind, output).plan
    # A key that the module names is a worker's, and a worker is never an arbiter of its own queue.
    plan.key, plan.url, plan.concurrency = as_operator(client).key, client.url or plan.url, concurrency
    arbitrate(plan, tolerance, queue)
