"""When a schedule ticks. The rules never ask, since two machines' tables of time zones can differ."""

from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from piecework.protocol.errors import Refused
from piecework.protocol.limits import SECOND


@cache
def _zones() -> set[str]:
    # This one would mean something else on each node.
    return available_timezones() - {"localtime"}


def next_tick(cron: str, tz: str, after_ms: int) -> int:
    """The first tick after a time. Refuses a cron or a zone that cannot be read, or that has no further tick."""
    if tz not in _zones():
        raise Refused("invalid", f"{tz!r} is no time zone. Give an IANA name, such as Europe/Oslo or UTC.")
    try:
        ticks = CronSim(cron, datetime.fromtimestamp(after_ms // SECOND, ZoneInfo(tz)))
        # In an hour that comes twice, cronsim can give a time in the first, which has passed.
        return next(tick_ms for tick in ticks if (tick_ms := int(tick.timestamp()) * SECOND) > after_ms)
    except CronSimError as error:
        fault = str(error).lower()
    except StopIteration:
        fault = "no date matches it"
    raise Refused(
        "invalid",
        f"cannot use the cron {cron!r}: {fault}. Give minute, hour, day, month and weekday, as in '0 3 * * *'.",
    )
