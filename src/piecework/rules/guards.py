"""Guards that several rules share."""

from piecework.protocol.delta import worker_key
from piecework.protocol.errors import Refused
from piecework.protocol.keys import short
from piecework.protocol.limits import DEFAULT_HEARTBEAT_MS, MAX_ACCOUNTS
from piecework.protocol.records import Account, Job, JobState, Queue, Task, TaskState
from piecework.protocol.units import show_duration
from piecework.rules.market import Market


def name_of(subject: Job | Task) -> str:
    return f"{'job' if isinstance(subject, Job) else 'task'} {subject.id}"


def require_operator(market: Market, signer: str) -> None:
    if signer != market.genesis.operator:
        raise Refused("not_allowed", f"only the operator ({short(market.operator)}) may. Use: --key operator")


def require_node(market: Market, signer: str) -> None:
    if signer != market.genesis.node:
        raise Refused("not_allowed", "only the node may, and the server does it by itself.")


def require_accounts(market: Market, *addresses: str) -> None:
    """Refuse unless each address has an account or can be given one."""
    if market.genesis.vault and len(market.accounts) + sum(a not in market.accounts for a in addresses) > MAX_ACCOUNTS:
        raise Refused("at_capacity", f"this market has its {MAX_ACCOUNTS:,} accounts. Use a key that has one.")


def require_own_key(market: Market, address: str) -> None:
    """Refuse a key that only signs for another account, since what it was given would be out of anyone's reach."""
    if (account := market.owner_of(address)) != address:
        raise Refused(
            "not_allowed", f"{short(address)} is a key of {market.who(account)}, not an account. Use {account}."
        )


def require_member(market: Market, signer: str, *, even_removed: bool = False) -> Account:
    account = market.accounts.get(signer)
    if account is None or not account.member or (account.removed and not even_removed):
        why = "was removed from this market" if account and account.removed else "is not a member"
        raise Refused("not_allowed", f"{market.who(signer)} {why}. Ask the operator to run: piecework invite {signer}")
    return account


def require_party(market: Market, queue: Queue, signer: str) -> Account:
    """The account of a member that may create or work in `queue`."""
    account = require_member(market, signer)
    if signer in queue.terms.arbiters:
        raise Refused(
            "conflict_of_interest",
            f"{market.who(signer)} is an arbiter of queue {queue.name}, so it cannot create or work there. "
            "Use another key.",
        )
    market.changed.accounts[signer] = account
    return account


def require_poster(market: Market, queue: Queue, signer: str) -> Account:
    """The account of a member that may post in `queue`."""
    account = require_party(market, queue, signer)
    known = market.workers.get(worker_key(queue.name, signer))
    by_invitation = queue.terms.invite_only and queue.terms.invite_creators
    if (known is not None and known.barred) or (by_invitation and not (known and known.allowed)):
        raise no_access(market, queue, signer)
    return account


def no_access(market: Market, queue: Queue, address: str) -> Refused:
    return Refused(
        "not_allowed",
        f"{market.who(address)} has no access to queue {queue.name}. "
        f"Ask the operator to run: piecework invite {address} --queue {queue.name}",
    )


def require_unpaused(queue: Queue) -> None:
    if queue.paused:
        raise Refused(
            "paused", f"queue {queue.name} is paused. Work under way can finish; the operator can unpause it."
        )


def require_timeout(queue: Queue, timeout_ms: int) -> None:
    if timeout_ms < queue.terms.min_timeout_ms:
        shortest = show_duration(queue.terms.min_timeout_ms)
        raise Refused(
            "invalid", f"a timeout in queue {queue.name} is at least {shortest}, not {show_duration(timeout_ms)}."
        )


def checked_heartbeat(queue: Queue, heartbeat_ms: int) -> int:
    """Silence is a missed deadline, so it has the same minimum. The default is raised to it, since nobody chose it."""
    least = queue.terms.min_timeout_ms
    if not 0 < heartbeat_ms < least:
        return heartbeat_ms
    if heartbeat_ms == DEFAULT_HEARTBEAT_MS:
        return least
    raise Refused(
        "invalid",
        f"a heartbeat in queue {queue.name} is at least {show_duration(least)}, not {show_duration(heartbeat_ms)}. "
        "Give 0 for none.",
    )


def require_creator(market: Market, subject: Job | Task, signer: str) -> None:
    if signer != subject.creator:
        raise Refused("not_allowed", f"only the creator of {name_of(subject)} ({market.who(subject.creator)}) may.")


def require_creator_until_due(market: Market, subject: Job | Task, signer: str, period: str) -> None:
    if signer != subject.creator and not market.has_passed(subject.due_ms):
        left = show_duration(subject.due_ms - market.due_in(0))
        raise Refused("not_allowed", f"only the creator of {name_of(subject)} may until its {period} ends, in {left}.")


def require_closer(market: Market, subject: Job | Task, signer: str) -> None:
    if signer != subject.creator and not (subject.close_ms and market.has_passed(subject.close_ms)):
        require_creator(market, subject, signer)


def require_standalone(job: Job) -> None:
    if job.task:
        raise Refused("part_of_task", f"job {job.id} belongs to task {job.task}. Act on the task.")


def wrong_state(subject: Job | Task, *wanted: JobState | TaskState) -> Refused:
    states = " or ".join(wanted)
    return Refused(
        "wrong_state", f"{name_of(subject)} is {subject.state}, and that can be done only while it is {states}."
    )


def require_passed(market: Market, subject: Job | Task, period: str) -> None:
    if not market.has_passed(subject.due_ms):
        left = show_duration(subject.due_ms - market.due_in(0))
        raise Refused("too_early", f"the {period} of {name_of(subject)} has {left} to run. Try again after that.")


def require_in_time(market: Market, subject: Job | Task, period: str) -> None:
    if market.has_passed(subject.due_ms):
        late = show_duration(market.due_in(0) - subject.due_ms)
        raise Refused("too_late", f"the {period} of {name_of(subject)} passed {late} ago.")
