"""Charts, as shapes in a box of 100 by 100. Floats place the shapes; labels come from the integers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Final, NamedTuple

from piecework.dashboard.wording import money
from piecework.engine.samples import Interval
from piecework.protocol.limits import DAY, HOUR, MINUTE, SECOND
from piecework.protocol.tally import Tally
from piecework.protocol.units import Token, show_duration

_ROUND_DURATIONS_MS: Final = (
    *(10, 20, 50, 100, 200, 500),
    *(unit * size for unit in (SECOND, MINUTE) for size in (1, 2, 4, 6, 8, 10, 20, 40)),
    *(HOUR * size for size in (1, 2, 4, 8, 12)),
    DAY,
)


class Point(NamedTuple):
    start_ms: int
    label: str
    x: float
    height: float
    # A second amount, drawn on top of the first.
    extra: float


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    figure: str
    caption: str
    points: list[Point]
    # The labels of the vertical axis, from the top down.
    ticks: list[str]
    is_level: bool = False

    @property
    def width(self) -> float:
        return 100 / len(self.points)

    @property
    def outline(self) -> str:
        return " ".join(
            f"{p.x:.2f},{100 - p.height:.2f} {p.x + self.width:.2f},{100 - p.height:.2f}" for p in self.points
        )


def _round_up(most: int) -> int:
    """The top of an axis: a round number of at least `most`, and even, since the middle tick is half of it."""
    tops: Iterator[int] = (size * 10**power for power in count() for size in (2, 3, 4, 6, 8, 10, 12, 16))
    return next(top for top in tops if top >= most and top % 2 == 0)


def _round_up_ms(most: int) -> int:
    return next((top for top in _ROUND_DURATIONS_MS if top >= most), _round_up(-(-most // DAY)) * DAY)


def _wait(ms: int) -> str:
    return f"{ms / SECOND:.1f}s" if SECOND <= ms < MINUTE else show_duration(ms)


def _plot(
    starts: list[int],
    values: list[int],
    show: Callable[[int], str],
    *,
    labels: list[str] | None = None,
    extras: list[int] | None = None,
    round_up: Callable[[int], int] = _round_up,
) -> tuple[list[Point], list[str]]:
    extras = extras or [0] * len(values)
    most = max(map(sum, zip(values, extras, strict=True)))
    top = round_up(most)
    rows = zip(starts, labels or map(show, values), values, extras, strict=True)
    points = [
        Point(start_ms, label, 100 * at / len(starts), 100 * value / top, 100 * extra / top)
        for at, (start_ms, label, value, extra) in enumerate(rows)
    ]
    return points, [show(top), show(top // 2), "0"] if most else ["", "", "0"]


def _tokens(token: Token, units: int) -> str:
    return f"{money(token, units)} {token.symbol}"


def earnings_chart(days: dict[int, Tally], token: Token) -> Chart:
    """`days` are by their start."""
    tokens = partial(_tokens, token)
    earned, slashed = [day.earned for day in days.values()], [day.slashed for day in days.values()]
    labels = [f"{tokens(day.earned)} earned, {tokens(day.slashed)} slashed" for day in days.values()]
    plot = _plot(list(days), earned, partial(money, token), labels=labels, extras=slashed)
    return Chart("paid", "Earned by day", tokens(sum(earned)), f"and {tokens(sum(slashed))} slashed", *plot)


def charts(series: list[Interval], span: str, token: Token) -> list[Chart]:
    def growth(total: str) -> list[int]:
        return [interval.growth(total) for interval in series]

    tokens, bare = partial(_tokens, token), partial(money, token)
    starts = [interval.start_ms for interval in series]
    payments, claims, waited, paid, slashed = map(growth, ("payments", "claims", "waited_ms", "paid", "slashed"))
    waits = [total // (jobs or 1) for total, jobs in zip(waited, claims, strict=True)]
    held = [interval.closing.vault for interval in series]
    wait_labels = [_wait(wait) if jobs else "no claims" for wait, jobs in zip(waits, claims, strict=True)]
    money_labels = [f"{tokens(one)} paid, {tokens(other)} slashed" for one, other in zip(paid, slashed, strict=True)]
    return [
        Chart(
            "throughput",
            "Throughput",
            f"{sum(payments):,} job{'s' * (sum(payments) != 1)}",
            f"paid in the last {span}",
            *_plot(starts, payments, "{:,}".format, labels=[f"{jobs:,} paid" for jobs in payments]),
        ),
        Chart(
            "waiting",
            "Waiting time",
            _wait(sum(waited) // sum(claims)) if any(claims) else "No claims",
            "on average, until a claim",
            *_plot(starts, waits, show_duration, labels=wait_labels, round_up=_round_up_ms),
        ),
        Chart(
            "paid",
            "Paid for work",
            tokens(sum(paid)),
            f"and {tokens(sum(slashed))} slashed",
            *_plot(starts, paid, bare, labels=money_labels, extras=slashed),
        ),
        Chart(
            "held",
            "Held in vaults",
            tokens(held[-1]),
            "now",
            *_plot(starts, held, bare, labels=list(map(tokens, held))),
            is_level=True,
        ),
    ]
