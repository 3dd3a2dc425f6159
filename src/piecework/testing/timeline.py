"""What is due in a sandbox, and when something next will be. Call these on the engine's thread."""

from collections.abc import Iterable, Iterator

from piecework.client.job import UNANSWERED
from piecework.client.sandboxing import Awaited
from piecework.engine.engine import Engine
from piecework.protocol.due import due_for_job, due_for_task
from piecework.protocol.instructions import Instruction
from piecework.protocol.records import Job, Task
from piecework.rules.market import Market


def due_now(engine: Engine) -> list[Instruction]:
    """What a server would send by itself."""
    market = engine.market
    market.advance(engine.clock.now_ms())
    running_ms = market.due_in(0)
    due = [due_for_task(task, running_ms) for task in market.tasks.values()]
    due += [due_for_job(job, running_ms) for job in market.jobs.values()]
    return [*filter(None, due), *engine.schedules.take()]


def unanswered(market: Market, awaited: Awaited) -> Iterator[Job | Task]:
    for task in filter(None, map(market.tasks.get, awaited.tasks)):
        if task.state == "accepting_bids":
            yield task
        yield from unanswered(market, Awaited(task.jobs))
    yield from (job for job in filter(None, map(market.jobs.get, awaited.jobs)) if job.state in UNANSWERED)


def with_earlier_jobs(market: Market, work: Iterable[Job | Task]) -> list[Job | Task]:
    """These, and every job that one of them is waiting for."""
    found, seen = list(work), set[int]()
    for each in found:
        if isinstance(each, Job) and each.waiting_for:
            earlier = [id for id in each.after if id not in seen]
            seen.update(earlier)
            found += [job for job in map(market.jobs.get, earlier) if job and job.state != "completed"]
    return found


def next_change(engine: Engine, work: Iterable[Job | Task]) -> int | None:
    """The next time at which any of these can be claimed, or falls due."""
    now_ms, outage_ms, moments = engine.clock.now_ms(), engine.market.totals.outage_ms, []
    for each in work:
        moments.append(each.due_ms and each.due_ms + outage_ms + 1)
        if isinstance(each, Job) and each.state == "open":
            moments += [each.not_before, each.delay.until_ms if each.delay else 0]
    return min([moment for moment in moments if moment > now_ms], default=None)


def stop_before(engine: Engine, until_ms: int) -> int:
    """How far the clock can go towards `until_ms` without passing over a deadline or a schedule's tick."""
    market, now_ms = engine.market, engine.clock.now_ms()
    ticks = [engine.schedules.described(key, now_ms).next_ms for key in market.schedules]
    change = next_change(engine, [*market.jobs.values(), *market.tasks.values()])
    return min([until_ms, *(moment for moment in (change, *ticks) if moment and moment > now_ms)])
