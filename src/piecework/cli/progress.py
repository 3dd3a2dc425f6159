"""How far a run has got and what it has spent: a bar on a terminal, and a line now and then in a log."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Final

from piecework.cli.output import say
from piecework.cli.waiting import alongside

_DRAW_S: Final = 0.2
_LOG_S: Final = 10.0
_SILENCE_S: Final = 15.0


async def show_progress(
    kind: str, total: int, status: Callable[[], tuple[int, str]], last_error: Callable[[], Awaitable[str | None]]
) -> None:
    """Runs until it is cancelled. `status` gives the rows that have ended, and the rest in words."""

    async def say_if_stuck() -> None:
        at_start = status()[0]
        await asyncio.sleep(_SILENCE_S)
        if status()[0] == at_start:
            question = f"Is a worker running that takes the kind {kind} at this price, and that you have not blocked?"
            cause = f"A worker gave a job back: {error}" if (error := await last_error()) else question
            say(f"No result yet. {cause}\nCtrl-C cancels what is open.")

    async with alongside(say_if_stuck()):
        await (_draw if sys.stderr.isatty() else _log)(total, status)


async def _log(total: int, status: Callable[[], tuple[int, str]]) -> None:
    while True:
        await asyncio.sleep(_LOG_S)
        ended, words = status()
        say(f"{time.strftime('%H:%M:%S')} {ended:,}/{total:,} rows, {words}")


async def _draw(total: int, status: Callable[[], tuple[int, str]]) -> None:
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TextColumn("{task.description}", markup=False),
        rich.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with rich.Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=status()[0])
        while True:
            ended, words = status()
            bar.update(task, completed=ended, description=words, refresh=True)
            await asyncio.sleep(_DRAW_S)
