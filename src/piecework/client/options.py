"""The options of a job, a task and a run. The SDK's checks, the command line's flags and the docs follow from these."""

from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Final, NamedTuple, TypedDict, TypeVar, cast, get_type_hints

import msgspec

from piecework.client.agreement import Same
from piecework.local.home import addresses_of
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import CreateJob, CreateSchedule, CreateTask
from piecework.protocol.transactions import build
from piecework.protocol.units import Seconds, Tokens, to_ms

if TYPE_CHECKING:
    from piecework.client.session import Session

Create = TypeVar("Create", CreateJob, CreateTask, CreateSchedule)
# Takes a payload and its result, and says whether to pay for it. It may be async.
Check = Callable[[Any, Any], object]
# A moment, or a delay from now.
When = datetime | Seconds
# Addresses, or the names of members or of local keys.
Accounts = Collection[str]
# What a machine has to offer, by name: the same text, or at least this number.
Needs = Mapping[str, str | float]

DEFAULT_QUEUE: Final = "default"


class Option(NamedTuple):
    """`field` is the instruction's, if its name is another. `default` is words for one that is not a plain value."""

    meaning: str
    field: str | None = None
    default: str | None = None


class Options(TypedDict, total=False):
    queue: Annotated[str, Option("The queue to post in.", default=DEFAULT_QUEUE)]
    timeout: Annotated[Seconds, Option("How long a worker has, once the work is its own.", "timeout_ms")]
    workers: Annotated[Accounts, Option("Only these may do the work: addresses or names.", default="any")]
    exclude: Annotated[Accounts, Option("These may not do the work.", default="none")]
    heartbeat: Annotated[
        Seconds, Option("How long a worker may be silent before it loses the work. 0 is no limit.", "heartbeat_ms")
    ]
    needs: Annotated[
        Needs, Option("What the machine has to offer: this text, or at least this number.", default="none")
    ]


class ScheduleOptions(Options, total=False):
    max_retries: Annotated[int, Option("How often the job reopens after it is given back or missed.")]
    priority: Annotated[int, Option("0 to 255. Among equal rewards, the highest is claimed first.")]
    review: Annotated[
        Seconds, Option("How long you have to dispute, before the worker is paid.", "review_ms", "the queue's longest")
    ]


class JobOptions(ScheduleOptions, total=False):
    not_before: Annotated[When, Option("Hold the job until this time, or for this long.", default="now")]


class TaskOptions(Options, total=False):
    seats: Annotated[int, Option("How many workers do the work, 1 to 3. Each is paid its own bid.")]
    agree: Annotated[int, Option("How many results have to agree. With 1, a lone result is believed.", "min_results")]
    bidding: Annotated[Seconds, Option("How long a round of bidding lasts.", "bidding_ms")]


class MapOptions(TypedDict, total=False):
    budget: Tokens | None
    name: str | None
    ordered: bool
    window: int


class MapJobOptions(MapOptions, JobOptions, total=False):
    check: Check | None
    verify: bool | float
    same: Same | None


class MapTaskOptions(MapOptions, TaskOptions, total=False):
    same: Same | None
    rounds: int


class Declared(NamedTuple):
    """An option with its type, and its default in the instruction's units or in words."""

    type: Any
    meaning: str
    field: str
    default: Any


_OPTIONS: Final = {CreateJob: JobOptions, CreateTask: TaskOptions, CreateSchedule: ScheduleOptions}


@cache
def options_of(instruction: type[CreateJob | CreateTask | CreateSchedule]) -> dict[str, Declared]:
    defaults = {field.name: field.default for field in msgspec.structs.fields(instruction)}
    found = {}
    for name, hint in get_type_hints(_OPTIONS[instruction], None, None, True).items():
        meaning, field, default = hint.__metadata__[0]
        found[name] = Declared(hint.__origin__, meaning, field or name, default or defaults[field or name])
    return found


async def with_addresses(session: "Session", options: Any) -> dict[str, Any]:
    """`options`, with an address in place of each account's name."""
    named = {name: options[name] for name in ("workers", "exclude") if options.get(name) is not None}
    return {**options, **{name: await session.names.addresses_of(whom, name) for name, whom in named.items()}}


def creation(session: "Session", instruction: type[Create], options: Any, **fields: Any) -> Create:
    """The checked instruction that makes a job or a task with these options and these other fields."""
    declared, fields["queue"] = options_of(instruction), DEFAULT_QUEUE
    for name, value in options.items():
        if name not in declared:
            raise TypeError(f"there is no option {name!r} here. There are: {', '.join(declared)}.")
        if value is not None:
            fields[declared[name].field] = _in_market_units(session, name, declared[name].type, value)
    if fields.get("workers") and set(fields["workers"]) <= set(fields.get("exclude", ())):
        raise Refused("invalid", "every worker that is named is also excluded, so nobody could take this.")
    return cast(Create, build(instruction.op(), fields))


def moment_ms(session: "Session", when: When) -> int:
    return to_ms(when.timestamp()) if isinstance(when, datetime) else session.connection.now_ms() + to_ms(when)


def _in_market_units(session: "Session", name: str, type: Any, value: Any) -> Any:
    if type == Accounts:
        return addresses_of(value, name)
    if type == Needs:
        if not isinstance(value, Mapping):
            raise TypeError(f'{name} takes a dict, such as {{"gpu": "a100", "vram_gb": 40}}.')
        return dict(value) or None
    if type == When:
        return moment_ms(session, value)
    return to_ms(value) if type == Seconds else value
