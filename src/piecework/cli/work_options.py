"""The flags for a job's and a task's options, made from their declarations in the SDK."""

from dataclasses import field, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any, Final, TypeAlias

from cyclopts import Group, Parameter

from piecework.cli.common import Duration
from piecework.cli.options import Future, Name, Pairs, Whom
from piecework.client.options import Accounts, Needs, Options, When, options_of
from piecework.protocol.instructions import CreateJob, CreateSchedule, CreateTask
from piecework.protocol.units import Seconds, show_duration

JOBS: Final = Group("A job's options", sort_key=0.1)
AUCTIONS: Final = Group("An auction's options", sort_key=0.2)
_FLAG_TYPES: Final[dict[Any, Any]] = {Seconds: Duration, When: Future, str: Name, Accounts: Whom, Needs: Pairs}


def _flags(instruction: type[CreateJob | CreateTask | CreateSchedule], group: Group | None) -> Any:
    """With no `group`, the options that jobs and tasks share. With one, the others."""
    fields = []
    for name, option in options_of(instruction).items():
        if (name in Options.__annotations__) == (group is None):
            is_duration = option.type == Seconds and isinstance(option.default, int)
            default = show_duration(option.default) if is_duration else option.default
            meaning = option.meaning + " Give it again for each." * (option.type in (Accounts, Needs))
            described = Parameter(help=f"{meaning} Default: {default}.", group=group or "Parameters")
            hint: Any = Annotated[_FLAG_TYPES.get(option.type, option.type) | None, described]
            fields.append((name, hint, field(default=None)))
    # Cyclopts does not look into a class that seems to come from the standard library.
    return Parameter(name="*")(make_dataclass("Flags", fields, namespace={"__module__": __name__}, frozen=True))


if TYPE_CHECKING:
    SharedFlags: TypeAlias = Any
    JobFlags: TypeAlias = Any
    TaskFlags: TypeAlias = Any
    ScheduleFlags: TypeAlias = Any
else:
    SharedFlags, JobFlags, TaskFlags = _flags(CreateJob, None), _flags(CreateJob, JOBS), _flags(CreateTask, AUCTIONS)
    ScheduleFlags = _flags(CreateSchedule, JOBS)


# A flag that is left out takes the SDK's default.
NO_SHARED_FLAGS, NO_JOB_FLAGS, NO_TASK_FLAGS = SharedFlags(), JobFlags(), TaskFlags()
NO_SCHEDULE_FLAGS = ScheduleFlags()


def given(*flags: object, **more: object) -> dict[str, Any]:
    """The options that the user has set, as the SDK takes them."""
    options: dict[str, Any] = more | {name: value for some in flags for name, value in vars(some).items()}
    return {name: dict(value) if name == "needs" else value for name, value in options.items() if value is not None}
