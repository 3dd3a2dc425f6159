"""Saying why a job or a task has not started."""

import json
import shlex
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Final, NamedTuple

from msgspec.structs import replace

from piecework.engine.presence import Presence, Process
from piecework.protocol.attachments import PARTS_NEED
from piecework.protocol.fields import meets, read_trait
from piecework.protocol.instructions import ClaimJob
from piecework.protocol.limits import SECOND
from piecework.protocol.records import LIVE, Job, Task, Worker
from piecework.protocol.replies import Waiting, WaitReason
from piecework.protocol.text import visible
from piecework.protocol.units import show_duration
from piecework.rules.market import Market
from piecework.rules.matching import Claimant, is_welcome, wants
from piecework.rules.workers import may_work

_MOST_NAMED: Final = 5
_MOST_LINKS: Final = 20_000
# Of the jobs that another waits for, the one to name is that which its creator can do most about.
_URGENCY: Final = ("submitted", "disputed", "open", "claimed")


class _Candidate(NamedTuple):
    worker: Worker
    process: Process
    takes: ClaimJob


def explain_wait(market: Market, presence: Presence, work: Job | Task, now_ms: int) -> Waiting:
    if isinstance(work, Job) and work.state == "open" and work.waiting_for:
        return _waits_for_others(market, presence, work, now_ms)
    reason, message = _held_up(market, work, now_ms) or _not_taken(market, presence, work, now_ms)
    return Waiting(reason=reason, message=message)


def _waits_for_others(market: Market, presence: Presence, job: Job, now_ms: int) -> Waiting:
    if job.failed_after:
        return Waiting(reason="after", message=f"Job {job.failed_after} has no result, so it is being cancelled.")
    first = min(_first_unfinished(market, job), key=lambda one: (_URGENCY.index(one.state), one.id), default=None)
    waits = f"It waits for {job.waiting_for} of the jobs that it comes after."
    if first is None:
        return Waiting(reason="after", message=waits)
    if first.state == "submitted":
        left = _rough(first.due_ms + market.totals.outage_ms - now_ms)
        message = (
            f"Job {first.id} awaits your review, for up to {left} more. Approve it with: piecework job approve "
            f"{first.id}. To go on without you, post such jobs with review=0."
        )
        return Waiting(reason="review", message=f"{waits} {message}")
    if first.state == "open":
        message = f"Job {first.id} has not started. {explain_wait(market, presence, first, now_ms).message}"
    else:
        message = f"Job {first.id} is {'running' if first.state == 'claimed' else 'disputed, and awaits the arbiters'}."
    return Waiting(reason="after", message=f"{waits} {message}")


def _first_unfinished(market: Market, job: Job) -> Iterator[Job]:
    """The jobs that `job` waits for, directly or not, and that themselves wait for none. The search is bounded."""
    to_visit, seen, links = [job], set(), 0
    while to_visit and links < _MOST_LINKS:
        after = to_visit.pop().after
        links += len(after)
        for id in after:
            if id not in seen and (earlier := market.jobs.get(id)) is not None and earlier.state in LIVE:
                seen.add(id)
                if earlier.waiting_for:
                    to_visit.append(earlier)
                else:
                    yield earlier


def _held_up(market: Market, work: Job | Task, now_ms: int) -> tuple[WaitReason, str] | None:
    """The reasons that have nothing to do with who is online."""
    if work.state not in ("open", "accepting_bids"):
        state = "not open for bids" if work.state == "created" else work.state.replace("_", " ")
        return "not_waiting", f"It is {state}, so it is not waiting for a worker."
    if isinstance(work, Job) and work.task:
        return "starting", f"It is a bid on task {work.task}, and starts if it still has its seat when bidding closes."
    if isinstance(work, Task) and len(work.bids) >= work.needed:
        return "starting", "It has the bids that it needs, and starts when bidding closes."
    if market.queues[work.queue].paused:
        return "paused", f"Queue {work.queue} is paused. Ask its operator to resume it."
    if isinstance(work, Job) and work.not_before > now_ms:
        why = "It is retried" if work.retry_count else "It was posted to start"
        return "not_before", f"{why} in {_rough(work.not_before - now_ms)}."
    return None


def _not_taken(market: Market, presence: Presence, work: Job | Task, now_ms: int) -> tuple[WaitReason, str]:
    """Narrows down the workers that are online, and names the first condition that leaves none."""
    queue = market.queues[work.queue]
    reward = work.reward if isinstance(work, Job) else work.ceiling
    known = [
        _Candidate(worker, process, replace(process.as_claim(), min_reward=process.min_reward_for(work.kind)))
        for worker in market.workers.values()
        if worker.queue == queue.name and may_work(queue, worker)
        for process in presence.processes_of(worker)
    ]
    online = [one for one in known if one.process.is_online(now_ms) or _may_be_busy(one)]

    of_kind = [one for one in online if _does(one, work.kind)]
    if not of_kind:
        return "no_worker", _no_worker(work, known, online, now_ms)
    fitting = [one for one in of_kind if meets(one.takes.offers, work.needs)]
    if not fitting:
        return "no_machine", _no_machine(work, of_kind)
    content = [one for one in fitting if one.takes.min_reward <= reward]
    if not content:
        least = market.show(min(one.takes.min_reward for one in fitting))
        return "low_reward", f"It pays {market.show(reward)}, and the cheapest worker asks {least}. Post it for that."
    allowed = [one for one in content if _may_take(market, work, reward, one)]
    if isinstance(work, Task):
        bidders = {bid.worker for bid in work.bids}
        if len(accounts := {one.worker.address for one in allowed} | bidders) < work.needed and allowed:
            return "no_worker", (
                f"It needs bids from {work.needed} accounts, and only {len(accounts)} online can bid. "
                "Start more workers, each with a key of its own, or ask for fewer results."
            )
        allowed = [one for one in allowed if one.worker.address not in bidders]
    if not allowed and isinstance(work, Job) and work.rejected_by:
        return "kept_from", (
            f"{market.who(work.rejected_by)} has rejected it. Unless another account takes it soon, it is refunded."
        )
    if not allowed and any((work.creator, work.kind) in one.takes.avoid_kinds for one in content):
        return "kept_from", (
            f"Its creator's {work.kind} jobs keep failing, so the workers have paused them. A pause ends by itself, "
            "and is longer each time. Take the inputs that fail out of the work."
        )
    if not allowed:
        return "kept_from", (
            "The workers online that could do it are kept from it: by its `workers` or `exclude`, a block, their own "
            "wish to avoid this creator or job, or results of theirs that await review. Allow one, or start another."
        )
    if all(_is_full(market, one) for one in allowed):
        return "busy", "Every worker that could do it is busy, or has no stake free. Wait, or start more workers."
    return "starting", "A worker that could do it is online, and takes better paid and older work first."


def _may_be_busy(one: _Candidate) -> bool:
    """A process that sends no heartbeats is not heard while it works."""
    return one.process.heartbeat is None and one.worker.active > 0


def _does(one: _Candidate, kind: str) -> bool:
    return one.takes.kinds is None or kind in one.takes.kinds


def _may_take(market: Market, work: Job | Task, reward: int, one: _Candidate) -> bool:
    address = one.worker.address
    if not (is_welcome(market, work, address) and wants(one.takes, work.creator, work.kind, reward, work.needs)):
        return False
    if isinstance(work, Task):
        return address not in work.delivered
    return Claimant(market, market.queues[work.queue], address, one.takes).may_take(work)


def _is_full(market: Market, one: _Candidate) -> bool:
    worker, beat = one.worker, one.process.heartbeat
    if worker.active >= worker.max_active or worker.free_stake < market.queues[worker.queue].terms.min_stake:
        return True
    return worker.active > 0 if beat is None else one.process.running_for(worker) >= beat.slots


def _no_worker(work: Job | Task, known: list[_Candidate], online: list[_Candidate], now_ms: int) -> str:
    message = f"No worker for {work.kind} is online in queue {work.queue}."
    if heard := [one.process.heard_ms for one in known if _does(one, work.kind)]:
        message += f" The last was seen {_rough(now_ms - max(heard))} ago."
    elif kinds := {kind for one in online for kind in one.takes.kinds or ()}:
        # The kind may have been mistyped, so the most similar come first.
        similar = get_close_matches(work.kind, kinds)
        message += f" Those online take {_some(similar + sorted(kinds.difference(similar)))}."
        message += " If its kind is mistyped, cancel it and post it again." * bool(similar)
    in_queue = f" --queue {work.queue}" * (work.queue != "default")
    needs = [_as_option(name, need) for name, need in (work.needs or {}).items() if name not in PARTS_NEED]
    offers = "".join(f" --offers {shlex.quote(need)}" for need in needs)
    return f"{message} Start one with: piecework worker --kind {work.kind}{in_queue}{offers} -- PROGRAM"


def _no_machine(work: Job | Task, of_kind: list[_Candidate]) -> str:
    needs = work.needs or {}
    unmet = min((_unmet(one.takes.offers, needs) for one in of_kind), key=len)
    if unmet.keys() == {"piecework"}:
        return f"Its payload needs a newer Piecework than the workers for {work.kind} run. Upgrade one of them."
    wanted = [_as_option(name, need) for name, need in unmet.items() if name != "piecework"]
    return (
        f"No worker for {work.kind} has all that it needs. The closest lacks {', '.join(wanted)}. "
        "Start one with --offers on a machine that fits, or post it with fewer needs."
    )


def _as_option(name: str, need: str | float) -> str:
    """As `--offers` takes it. Text that it would read as a number, or not at all, goes in double quotes."""
    is_plain = not isinstance(need, str) or (need and read_trait(need) == need)
    return visible(f"{name}={need if is_plain else json.dumps(need)}", lines=False)


def _unmet(offers: Mapping[str, str | float] | None, needs: Mapping[str, str | float]) -> dict[str, str | float]:
    return {name: need for name, need in needs.items() if not meets(offers, {name: need})}


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more} more" * (more > 0)


def _rough(ms: int) -> str:
    return show_duration(max(SECOND, ms // SECOND * SECOND))
