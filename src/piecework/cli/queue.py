"""`piecework queue …`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Annotated, Any, Final

from cyclopts import App, Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Duration, Json
from piecework.cli.options import Amount, Member, Name, Who, as_operator
from piecework.cli.output import print_fields, print_json, print_table, say
from piecework.client.names import Names
from piecework.protocol.errors import UsageError
from piecework.protocol.json_form import to_json
from piecework.protocol.queries import ListQueues
from piecework.protocol.records import LIVE, Queue
from piecework.protocol.units import Token, to_ms
from piecework.protocol.wording import describe_disputes, describe_terms, describe_vault, queue_status

app = App(name="queue", help="List and show queues. The operator creates and pauses them, and says who has access.")

Rate = Annotated[int, Parameter(metavar="BPS")]
QueueName = Annotated[Name, Parameter(help="The queue's name.")]
InQueue = Annotated[Name, Parameter(help="The queue that this is about.")]


@app.command(name="list")
def list_queues(*, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """List the queues, with their jobs by state."""
    with client.connect() as market:
        queues, text = market.read(ListQueues()).queues, market.token.to_text
    if json:
        print_json(to_json(queues, text))
        return
    numbers = (*LIVE, "lapsed", "min stake", "vault")
    rows = [
        (
            *(queue.name, queue_status(queue), *map(queue.jobs.get, LIVE), queue.disputes_lapsed),
            *(text(queue.terms.min_stake), text(queue.vault)),
        )
        for queue in queues
    ]
    print_table(("name", "status", *numbers), rows, right=numbers)


@app.command
async def show(name: QueueName = "default", /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """Show a queue's terms and arbiters, its jobs and tasks by state, and its vault."""
    async with client.connect_async() as market:
        await market.session.terms(name)
        (queue,) = (await market.read(ListQueues(name))).queues
        await market.names.load()
    if json:
        print_json(to_json(queue, market.token.to_text))
    else:
        print_fields(_fields(queue, market.token, market.names))


def _counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items() if count) or "none"


def _fields(queue: Queue, token: Token, names: Names) -> dict[str, object]:
    return {
        "queue": queue.name,
        "status": queue_status(queue),
        "jobs": _counts(queue.jobs),
        "tasks": _counts(queue.tasks),
        "vault": describe_vault(queue, token),
        "paid so far": token.show(queue.paid),
        "slashed so far": token.show(queue.slashed),
        "disputes": describe_disputes(queue),
        **describe_terms(queue.terms, token, names.full),
    }


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class NewTerms:
    """Those that are left out get the market's defaults."""

    arbiter_threshold: int | None = None
    """Equal votes that decide a dispute. Default: a bare majority."""

    min_stake: Amount | None = None
    """The free stake that a worker needs. Default: 10."""

    slash_rate_bps: Rate | None = None
    """A job's slash, in basis points of the stake. Default: 1000, which is 10%."""

    slash_cap_bps: Rate | None = None
    """The most that a slash can be, in basis points of the reward. Default: 100000, which is ten times."""

    crank_reward_bps: Rate | None = None
    """The share of a slash for whoever reclaims the job. Default: 2000."""

    fail_slash_bps: Rate | None = None
    """The share of the slash that giving a job back costs. Default: 0."""

    dispute_bond_bps: Rate | None = None
    """The share of the reward that a creator puts up to dispute. Default: 10000, which is all of it."""

    lapse_cap_bps: Rate | None = None
    """Limits what lapsed disputes pay a worker, in basis points of a job's slash. Default: 100000, ten times."""

    cancel_pay_bps: Rate | None = None
    """The share of the reward that a worker gets if its running job is cancelled. Default: 5000."""

    fee_bps: Rate | None = None
    """The operator's share of each payment. Default: 0."""

    job_rent: Amount | None = None
    """The deposit for each job and task, returned on close. Default: 0.002."""

    min_timeout: Duration | None = None
    """The shortest timeout that a job may have. Default: 10s."""

    review: Duration | None = None
    """How long a creator has to approve or dispute. Default: 24h."""

    arbitration: Duration | None = None
    """How long the arbiters have. Default: 7d."""

    retry_backoff: Duration | None = None
    """The wait after a job is given back, which doubles each time. Default: 1s."""

    close_after: Duration | None = None
    """Close finished jobs and tasks after this long, or up to a minute more, deleting their results. Default: never."""

    invite_only: bool = False
    """Nobody can post or work here until the operator allows it."""

    def fields(self, token: Token) -> dict[str, Any]:
        fields = {}
        for name, value in asdict(self).items():
            if isinstance(value, timedelta):
                fields[f"{name}_ms"] = to_ms(value)
            elif value is not None:
                fields[name] = token.to_units(value) if isinstance(value, str) else value
        return fields


_DEFAULT_TERMS: Final = NewTerms()


@app.command
def create(
    name: QueueName,
    /,
    *,
    arbiter: tuple[Who, ...] = (),
    terms: NewTerms = _DEFAULT_TERMS,
    no_slash_cap: bool = False,
    no_lapse_cap: bool = False,
    no_fair_share: bool = False,
    no_others_first: bool = False,
    anyone_posts: bool = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """For the operator: open a queue. Its terms can never change.

    Args:
        arbiter: A member that rules on disputes. Give it again for a panel of up to 11. Default: the operator.
        no_slash_cap: Let a slash be any multiple of the reward.
        no_lapse_cap: Let every lapsed dispute pay the worker half of the reward.
        no_fair_share: Among equal rewards, do not let creators take turns.
        no_others_first: Let a worker that failed a job take it again as soon as others may.
        anyone_posts: With --invite-only: let every member post, so that only workers need to be allowed.
    """
    if anyone_posts and not terms.invite_only:
        raise UsageError("--anyone-posts goes with --invite-only. In any other queue every member can post.")
    changed: dict[str, Any] = {"fair_share": not no_fair_share, "others_first": not no_others_first}
    changed["invite_creators"] = not anyone_posts
    for cap, is_lifted in (("slash", no_slash_cap), ("lapse", no_lapse_cap)):
        if is_lifted and getattr(terms, f"{cap}_cap_bps") is not None:
            raise UsageError(f"give either --{cap}-cap-bps or --no-{cap}-cap, not both.")
        if is_lifted:
            changed[f"{cap}_cap_bps"] = None
    with as_operator(client).connect() as market:
        fields = terms.fields(market.token) | changed
        arbiters = [market.address_of(who) for who in arbiter] or [market.genesis.operator]
        market.send("create_queue", queue=name, arbiters=arbiters, **fields)
    say(f"Created queue {name}. See its terms with: piecework queue show {name}")


def _send(client: Client, op: str, done: str, **fields: Any) -> None:
    with as_operator(client).connect() as market:
        market.send(op, **fields)
    say(done)


@app.command
def pause(name: QueueName, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """For the operator: stop new jobs, claims, tasks and bids. Work under way can finish."""
    _send(client, "pause_queue", f"Queue {name} is paused.", queue=name, paused=True)


@app.command
def unpause(name: QueueName, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """For the operator: end a pause."""
    _send(client, "pause_queue", f"Queue {name} is running.", queue=name, paused=False)


def _set_access(client: Client, member: str, queue: str, **access: bool) -> str:
    """Returns how to show the member."""
    with as_operator(client).connect() as market:
        market.send("set_access", queue=queue, worker=(address := market.address_of(member)), **access)
        return market.names.full(address)


@app.command
def allow(member: Member, /, *, queue: InQueue = "default", client: Client = DEFAULT_CLIENT) -> None:
    """For the operator: let an account post and work in a queue. That makes it a member, even if it was removed."""
    say(f"{_set_access(client, member, queue, allowed=True)} can post and work in queue {queue}.")


@app.command
def deny(
    member: Member, /, *, queue: InQueue = "default", work_only: bool = False, client: Client = DEFAULT_CLIENT
) -> None:
    """For the operator: stop an account from posting and working in a queue. It can still finish, be paid and leave.

    Args:
        work_only: Stop it only from registering, claiming and bidding.
    """
    who = _set_access(client, member, queue, allowed=False, posting=not work_only)
    say(f"{who} can no longer {'work' if work_only else 'post or work'} in queue {queue}. Work under way can finish.")
