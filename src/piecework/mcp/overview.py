"""Tools that say what the key may spend, and what work there is."""

from typing import Final

from piecework.mcp.call import UNLIMITED_KEY, Call
from piecework.mcp.held_jobs import give_back_ms
from piecework.mcp.tool import Answer, Arguments, Offset, Tool, Word
from piecework.mcp.untrusted import REPLY_CHARS, untrusted
from piecework.protocol.queries import GetBalance, ListKinds
from piecework.protocol.replies import Kind

_KINDS_IN_PAGE: Final = 25
_MOST_KINDS: Final = 500
_SUMMARY_CHARS: Final = 200


async def allowance(call: Call, asked: Arguments) -> Answer:
    """What this key may do, how much it can still spend, and the jobs that you have claimed."""
    grant, connection = call.identity.grant, call.market.session.connection
    balance = await call.market.read(GetBalance(call.identity.account))
    now_ms, can_spend = connection.now_ms(), await call.read_spendable()
    answer: Answer = {"token": call.market.token.symbol, "rights": grant.can if grant else "all"}
    if grant and grant.cap is not None:
        answer |= {"cap": call.show(grant.cap), "spent": call.show(grant.spent_at(now_ms))}
    if grant and grant.per_ms:
        answer["cap_renews_in_s"] = (grant.period_at(now_ms) + grant.per_ms - now_ms) // 1000
    if grant and grant.expires_ms:
        answer["key_expires_in_s"] = (grant.expires_ms - now_ms) // 1000
    if call.is_only_reading:
        answer["note"] = UNLIMITED_KEY
    held = [{"job": job.id, "seconds_left": call.seconds_until(give_back_ms(job))} for job in call.held.jobs.values()]
    return answer | {"can_spend": call.show(can_spend), "staked": call.show(balance.staked), "holding": held}


class Catalogue(Arguments):
    queue: Word | None = None
    offset: Offset = 0


async def list_kinds(call: Call, asked: Catalogue) -> Answer:
    """The kinds of work that are wanted, offered or described, the most wanted first. To hire, look for
    `workers_online` and pay at least `lowest_ask`. To work, look for `open_jobs`."""
    end = asked.offset + _KINDS_IN_PAGE
    listed = await call.market.read(ListKinds(asked.queue, limit=min(end, _MOST_KINDS)))
    answer: Answer = {"kinds": [_row(call, kind) for kind in listed.kinds[asked.offset : end]]}
    if listed.more:
        answer |= {"more": listed.more} | ({"next_offset": end} if end < _MOST_KINDS else {})
    return answer


def _row(call: Call, kind: Kind) -> Answer:
    amounts = {"lowest_pay": kind.lowest_pay, "highest_pay": kind.highest_pay, "lowest_ask": kind.lowest_ask}
    row: Answer = {"kind": untrusted(kind.kind), "queue": kind.queue and untrusted(kind.queue), "open_jobs": kind.open}
    row |= {"running": kind.running, "longest_wait_s": kind.waited_ms // 1000, "workers_online": kind.online}
    row |= {name: call.show(units) for name, units in amounts.items() if units is not None}
    if kind.published:
        row["description"] = untrusted(kind.published[0].published.description, _SUMMARY_CHARS)
    return row


class OneKind(Arguments):
    kind: Word
    offset: Offset = 0


async def describe_kind(call: Call, asked: OneKind) -> Answer:
    """What members have published about a kind: descriptions, JSON Schemas and examples. Any member can publish."""
    listed = await call.market.read(ListKinds(kind=asked.kind))
    # A kind has a row for each of its queues, and each row has the same descriptions.
    by_publisher = {one.published.publisher: one for kind in listed.kinds for one in kind.published}
    fields = ("description", "payload_schema", "result_schema", "example", "link")
    published = [
        {"publisher": one.name or address} | {field: getattr(one.published, field) for field in fields}
        for address, one in by_publisher.items()
    ]
    return {"published": untrusted(published, REPLY_CHARS, asked.offset)}


TOOLS: Final = (Tool(allowance), Tool(list_kinds), Tool(describe_kind))
