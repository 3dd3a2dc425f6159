"""The words for a queue's terms, for vaults, endings and causes, which all the fronts share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Final

from piecework.protocol.costs import has_lapsed
from piecework.protocol.events import Event
from piecework.protocol.records import Account, Job, Queue, Setback, Task, Terms
from piecework.protocol.units import Token, show_duration

VAULT_PARTS: Final = {
    "rewards": "rewards",
    "stakes": "stakes",
    "bidding": "bidding escrow",
    "scheduled": "schedules",
    "bonds": "dispute bonds",
    "rents": "rents",
}
FROZEN: Final = "frozen for good. Get your tokens out: piecework vault escape"
_SETBACKS: Final[dict[Setback | None, str]] = {
    "failed": "failed",
    "rejected": "rejected",
    "timed_out": "timed out",
    "silent": "went silent",
    "released": "never started",
}


def ending(work: Job | Task, terms: Terms) -> str | None:
    """How a job or a task ended, in plain words, or None if it has not. Of several attempts, the last one counts."""
    if work.state == "completed":
        return "completed"
    if isinstance(work, Task):
        cancelled = "cancelled" if work.called_off else "too few bids"
        return {"cancelled": cancelled, "failed": "too few results"}.get(work.state)
    if work.state == "cancelled":
        if work.task:
            return "its bidding was stopped"
        return "a dependency failed" if work.failed_after else "cancelled while running" if work.worker else "cancelled"
    if work.state != "expired":
        return None
    if work.contested:
        return "dispute lapsed" if has_lapsed(work, terms) else "lost a dispute"
    # A server of an earlier release does not say which it was.
    return _SETBACKS.get(work.setback, "expired")


def with_causes(
    events: Iterable[tuple[int, Event]], work: Job | Task | None, terms: Terms | None
) -> Iterator[tuple[int, Event, str | None]]:
    """The timed events of a job or a task, each with its cause if the market brought it about in the creator's name.

    An event names whose money moved, and not who sent the instruction, so this goes by the record and the times.
    """
    job, keep_ms, ended_ms = work if isinstance(work, Job) else None, terms and terms.close_after_ms, 0
    for time_ms, event in events:
        cause = None
        if event.what in ("closed", "task_closed"):
            # Until that time has passed, only the creator can close it.
            if keep_ms and time_ms > ended_ms + keep_ms:
                cause = f"its queue keeps finished work for {show_duration(keep_ms)}"
        else:
            ended_ms = time_ms
        if job and event.what == "cancelled" and job.failed_after:
            cause = f"job {job.failed_after} has no result"
        elif job and event.what == "posted" and job.schedule:
            cause = f"the schedule {job.schedule} was due"
        yield time_ms, event, cause


def queue_status(queue: Queue) -> str:
    return "paused" if queue.paused else "invite-only" if queue.terms.invite_only else "running"


def vault_parts(queue: Queue) -> dict[str, int]:
    """What a queue's vault holds, under the keys of `VAULT_PARTS`."""
    others = {"stakes": queue.stakes, "bidding": queue.bidding, "bonds": queue.bonds, "rents": queue.rents}
    others["scheduled"] = queue.scheduled
    return {"rewards": queue.vault - sum(others.values()), **others}


def describe_vault(queue: Queue, token: Token) -> str:
    parts = [f"{VAULT_PARTS[part]} {token.to_text(units)}" for part, units in vault_parts(queue).items() if units]
    return token.show(queue.vault) + (f" ({', '.join(parts)})" if parts else "")


def has_disputes(account: Account) -> bool:
    return any((account.disputes_won, account.disputes_lost, account.disputes_open, account.disputes_lapsed))


def describe_disputes(record: Account | Queue) -> str:
    """A creator's record, or that of a queue's arbiters."""
    if isinstance(record, Queue):
        ruled = f"{record.disputes_ruled:,} ruled on"
    else:
        ruled = f"{record.disputes_won:,} won, {record.disputes_lost:,} lost"
    return f"{ruled}, {record.disputes_open:,} open, {record.disputes_lapsed:,} lapsed"


def describe_terms(terms: Terms, token: Token, show_address: Callable[[str], object] = str) -> dict[str, str]:
    """Every term, by its label."""
    cap = "" if terms.slash_cap_bps is None else f", and at most {_percent(terms.slash_cap_bps)} of the reward"
    lapse_cap = ""
    if terms.lapse_cap_bps is not None:
        most = _percent(terms.lapse_cap_bps)
        lapse_cap = f", and in all at most its stake or {most} of the slash, beyond what it has since earned"
    return {
        **{f"arbiter {number}": str(show_address(arbiter)) for number, arbiter in enumerate(terms.arbiters, 1)},
        "votes needed": str(terms.arbiter_threshold),
        "min stake": token.show(terms.min_stake),
        "slash": f"{_percent(terms.slash_rate_bps)} of the stake{cap}, for a missed deadline or a lost dispute",
        "crank reward": f"{_percent(terms.crank_reward_bps)} of a slash",
        "giving back": f"costs {_percent(terms.fail_slash_bps)} of the slash" if terms.fail_slash_bps else "free",
        "cancelling": f"a running job pays its worker {_percent(terms.cancel_pay_bps)} of the reward",
        "dispute bond": f"{_percent(terms.dispute_bond_bps)} of the reward",
        "fee": f"{_percent(terms.fee_bps)} of each payment",
        "rent": token.show(terms.job_rent),
        "min timeout": show_duration(terms.min_timeout_ms),
        "review": f"{show_duration(terms.review_ms)}, after which an undisputed result is paid",
        "arbitration": show_duration(terms.arbitration_ms),
        "no ruling": f"the worker gets half of the reward{lapse_cap}",
        "retry back-off": show_duration(terms.retry_backoff_ms),
        "retries": "go to other workers first" if terms.others_first else "go to any worker",
        "fair share": "at equal reward, creators take turns" if terms.fair_share else "no",
        "invite only": ("yes" if terms.invite_creators else "for workers") if terms.invite_only else "no",
        "finished jobs": f"are deleted after {show_duration(terms.close_after_ms)}"
        if terms.close_after_ms
        else "stay until their creator closes them",
    }


def _percent(bps: int) -> str:
    return f"{Token(decimals=2).to_text(bps)}%"
