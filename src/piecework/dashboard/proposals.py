"""What the dashboard's signer is asked to sign, checked against the market before a person sees it."""

from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import Meta, Struct

from piecework.client.market import AsyncMarket
from piecework.dashboard.evidence import EvidenceItem, gather
from piecework.dashboard.page_request import ROOT
from piecework.dashboard.review import MOST_AT_ONCE
from piecework.protocol.attachments import WrongHash, digest, pack_reason
from piecework.protocol.costs import share
from piecework.protocol.instructions import ApproveResult, DisputeResult, Instruction, ResolveDispute
from piecework.protocol.limits import MAX_REASON_CHARS
from piecework.protocol.queries import Ids, ListJobs, ListQueues
from piecework.protocol.records import Job, Terms

Action = Literal["approve", "dispute", "for_worker", "for_creator"]

_MOST_WITH_EVIDENCE: Final = 25


class SignRequest(Struct, forbid_unknown_fields=True):
    """What a dashboard page asks to have signed. The market's server wrote the link, so it is not trusted."""

    action: Action
    job: Ids = ()
    # In place of `job`: the newest results that wait for this key's review, other than those of tasks.
    all: bool = False
    back: Annotated[str, Meta(max_length=200, pattern=rf"^{ROOT}[\w/?=]*$(?!\n)")] = ROOT


@dataclass(frozen=True)
class Proposal:
    """What the user was shown and may confirm. The signer can make no other instructions than these."""

    action: Action
    jobs: tuple[int, ...]
    back: str

    def instructions(self, reason: bytes | None = None) -> list[Instruction]:
        if self.action == "approve":
            return [ApproveResult(job) for job in self.jobs]
        if self.action == "dispute":
            return [DisputeResult(job, digest(reason) if reason else None) for job in self.jobs]
        return [ResolveDispute(job, self.action == "for_worker") for job in self.jobs]


async def propose(market: AsyncMarket, asked: SignRequest) -> tuple[Proposal, dict[str, Any]]:
    """What can be signed of `asked`, and what the person is shown of it."""
    me = market.address
    if asked.all:
        jobs = (await market.read(ListJobs(creator=me, states=("submitted",), limit=MOST_AT_ONCE))).jobs
    else:
        jobs = (await market.read(ListJobs(ids=asked.job))).jobs if asked.job else []
    terms = {queue.name: queue.terms for queue in (await market.read(ListQueues())).queues}
    skipped = dict.fromkeys(sorted(set(asked.job) - {job.id for job in jobs}), "does not exist, or was closed")
    skipped |= {job.id: why for job in jobs if (why := _why_skipped(job, terms[job.queue], asked.action, me))}
    if asked.all:
        skipped |= {job.id: f"belongs to task {job.task}, whose results need comparing" for job in jobs if job.task}
    jobs = [job for job in jobs if job.id not in skipped]
    proposal = Proposal(asked.action, tuple(job.id for job in jobs), asked.back)
    evidence = await _evidence(market, proposal.jobs) if len(jobs) <= _MOST_WITH_EVIDENCE else {}
    pairs = zip(jobs, proposal.instructions(), strict=True)
    return proposal, {
        "cases": [(job, _as_call(instruction), evidence.get(job.id)) for job, instruction in pairs],
        "skipped": skipped,
        "rewards": sum(job.reward for job in jobs),
        "slashes": sum(job.slash for job in jobs),
        "bonds": sum(share(job.reward, terms[job.queue].dispute_bond_bps) for job in jobs),
        "most_reason_chars": MAX_REASON_CHARS,
    }


async def carry_out(market: AsyncMarket, proposal: Proposal, reason: str) -> dict[int, str]:
    """Sign and send one transaction. Returns the market's refusals, by job."""
    attachment = pack_reason(reason) if reason and proposal.action == "dispute" else None
    sent = await market.session.outbox.send(proposal.instructions(attachment), [attachment] if attachment else [])
    outcomes = zip(proposal.jobs, sent.outcomes, strict=True)
    return {job: str(outcome.refusal()) for job, outcome in outcomes if outcome.code}


def _why_skipped(job: Job, terms: Terms, action: Action, me: str) -> str | None:
    """Why the market would refuse this action, if the job shows it. It may still refuse one that is too late."""
    reviewing = action in ("approve", "dispute")
    if job.state != ("submitted" if reviewing else "disputed"):
        return f"is {job.state}"
    if reviewing:
        return None if job.creator == me else "is not yours"
    if me not in terms.arbiters:
        return "is in a queue that you do not arbitrate"
    return "has your vote already" if any(vote.arbiter == me for vote in job.votes) else None


async def _evidence(market: AsyncMarket, ids: tuple[int, ...]) -> dict[int, list[EvidenceItem]]:
    evidence = {job.id: evidence_items for job, evidence_items in await gather(market.read, ids)}
    for evidence_item in chain.from_iterable(evidence.values()):
        if evidence_item.attachment is not None and digest(evidence_item.attachment) != evidence_item.hash:
            raise WrongHash("the market served bytes that do not match the hash in its log. Run: piecework audit")
    return evidence


def _as_call(instruction: Instruction) -> str:
    fields = msgspec.to_builtins(instruction)
    return f"{fields.pop('op')}({', '.join(f'{name}={str(value).lower()}' for name, value in fields.items())})"
