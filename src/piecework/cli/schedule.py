"""`piecework schedule …`."""

from typing import Annotated, Any

from cyclopts import App, Parameter

from piecework.cli.common import DEFAULT_CLIENT, Client, Json
from piecework.cli.options import Amount, Member, Name
from piecework.cli.output import print_fields, print_json, print_json_array, print_table, say
from piecework.cli.values import TEXT_PAYLOAD, PayloadSource
from piecework.cli.views import show_time
from piecework.cli.work_options import NO_SCHEDULE_FLAGS, NO_SHARED_FLAGS, ScheduleFlags, SharedFlags, given
from piecework.protocol.json_form import to_json
from piecework.protocol.queries import ListSchedules
from piecework.protocol.replies import Scheduled
from piecework.protocol.units import Token

app = App(name="schedule", help="Have the market post a job at set times, while you are away.")

ScheduleName = Annotated[Name, Parameter(help="What your account calls the schedule.")]


@app.command
def add(
    name: ScheduleName,
    kind: Name,
    payload: str | None = None,
    /,
    *,
    cron: str,
    reward: Amount,
    budget: Amount,
    tz: Annotated[str, Parameter(metavar="ZONE")] = "UTC",
    source: PayloadSource = TEXT_PAYLOAD,
    shared: SharedFlags = NO_SHARED_FLAGS,
    job_flags: ScheduleFlags = NO_SCHEDULE_FLAGS,
    json: Json = False,
    client: Client = DEFAULT_CLIENT,
) -> None:
    """Escrow a budget, from which the market posts a job at each tick. The same command again changes nothing.

    Args:
        kind: The kind of work, which workers choose by.
        payload: Each job's input, as text.
        cron: Minute, hour, day, month and weekday, such as "0 3 * * *". Ticks missed in an outage become one.
        reward: What each job pays, in tokens.
        budget: The most that all of its jobs may pay. It is escrowed now, with a rent for each job.
        tz: The time zone of --cron, such as Europe/Oslo.
    """
    value, options = source.read(payload), given(shared, job_flags)
    with client.connect() as market:
        made = market.schedule(name, kind, value, cron=cron, tz=tz, reward=reward, budget=budget, **options)
    if json:
        print_json(_json(made, market.token))
    else:
        print_fields(_fields(made, market.token))


@app.command(name="list")
def list_schedules(account: Member | None = None, /, *, json: Json = False, client: Client = DEFAULT_CLIENT) -> None:
    """List your account's schedules, or another's, with the next tick and what is left of each budget."""
    with client.connect() as market:
        query, token = ListSchedules(market.address_of(account) if account else market.account), market.token
        found = [one for page in market.pages(query) for one in page.schedules]
    if json:
        print_json_array(_json(one, token) for one in found)
    elif found:
        rows = [_fields(one, token) for one in found]
        print_table(list(rows[0]), [list(row.values()) for row in rows], right=("posted", "last job"))
    else:
        say("There is no schedule. See: piecework schedule add --help")


@app.command
def remove(name: ScheduleName, /, *, client: Client = DEFAULT_CLIENT) -> None:
    """Delete a schedule, and take back what is left of its budget. The jobs that it has posted go on."""
    with client.connect() as market:
        market.unschedule(name)
    say(f"Removed schedule {name}. What was left of its budget is back in your wallet.")


def _fields(scheduled: Scheduled, token: Token) -> dict[str, object]:
    schedule = scheduled.schedule
    return {
        "name": schedule.name,
        "kind": schedule.job.kind,
        "queue": schedule.job.queue,
        "cron": f"{schedule.cron} ({schedule.tz})",
        "reward": token.show(schedule.job.reward),
        "budget left": token.show(schedule.left),
        "posted": schedule.fired,
        "last job": schedule.last_job or None,
        "next": scheduled.problem or (show_time(scheduled.next_ms) if scheduled.next_ms else "never"),
    }


def _json(scheduled: Scheduled, token: Token) -> dict[str, Any]:
    return {**to_json(scheduled.schedule, token.to_text), "next_ms": scheduled.next_ms, "problem": scheduled.problem}
