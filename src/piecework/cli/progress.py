"""How far a run has got and what it has spent: a bar on a terminal, and a line now and then in a log."""

import asyncio
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from piecework.cli.news import Reasons, progress_text
from piecework.cli.output import say
from piecework.cli.waiting import alongside

if TYPE_CHECKING:
    from piecework.files.file_run import FileRun

_DRAW_S: Final = 0.2
_LOG_S: Final = 10.0
_QUIET_S: Final = 3.0
_SILENCE_S: Final = 15.0
_JOBS_SHOWN: Final = 3
_NOTE_CHARS: Final = 30


async def show_progress(run: "FileRun", show: Callable[[int], str]) -> None:
    """Runs until it is cancelled. `show` writes an amount."""
    reports: list[str] = []

    def status() -> tuple[int, str]:
        failed = f"{run.failed:,} failed, " if run.failed else ""
        return run.done + run.failed, "; ".join([f"{failed}{show(run.engine.spent)} spent", *reports])

    async def look_when_quiet() -> None:
        """While results flow there is nothing to explain, and the market is spared the questions."""
        reasons = Reasons("Ctrl-C cancels what is open.", "A job of this run has not started. ")
        while True:
            before = status()[0]
            await asyncio.sleep(_QUIET_S)
            running = await run.running(_JOBS_SHOWN) if status()[0] == before else None
            texts = {id: progress_text(progress) for id, progress in (running or {}).items()}
            reports[:] = [f"job {id}: {text[:_NOTE_CHARS]}" for id, text in texts.items() if text]
            if running == {} and (waiting := await run.why_waiting()):
                reasons.tell(waiting)

    async def say_if_failing() -> None:
        at_start = status()[0]
        await asyncio.sleep(_SILENCE_S)
        if status()[0] == at_start and (error := await run.engine.last_error()):
            say(f"No result yet. A worker gave a job back: {error}\nCtrl-C cancels what is open.")

    async with alongside(look_when_quiet()), alongside(say_if_failing()):
        await (_draw if sys.stderr.isatty() else _log)(run.rows, status)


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
