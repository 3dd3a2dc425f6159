"""What each instruction does. There is no I/O, clock or randomness here, so an auditor can run it all again.

A rule is a list of guards and then its effect: nothing is changed until nothing can be refused.
"""

from itertools import groupby
from typing import Any, Final

from piecework.protocol.errors import Refused
from piecework.protocol.instructions import INSTRUCTIONS, Instruction
from piecework.protocol.transactions import Outcome
from piecework.rules import (
    bidding,
    claims,
    disputes,
    grants,
    jobs,
    matching,
    members,
    money,
    queues,
    retries,
    schedules,
    tasks,
    workers,
)
from piecework.rules.bulk import ByQueue, InBulk, OneByOne
from piecework.rules.market import Market
from piecework.rules.rights import apply_granted
from piecework.rules.versions import EARLIER_VERSIONS

# Raise this with any change that could give another outcome, event or record for the same log.
VERSION: Final = 2

Rule = OneByOne | ByQueue | InBulk[Any]

_SECTIONS = (
    money,
    queues,
    workers,
    matching,
    jobs,
    claims,
    retries,
    disputes,
    tasks,
    bidding,
    grants,
    members,
    schedules,
)


def _rule(op: str) -> Rule:
    rule = next(getattr(section, op) for section in _SECTIONS if hasattr(section, op))
    return rule if isinstance(rule, ByQueue | InBulk) else OneByOne(rule)


_RULES: Final[dict[type, Rule]] = {declared: _rule(op) for op, declared in INSTRUCTIONS.items()}
_RULES[Outcome] = OneByOne(lambda market, signer, refusal: refusal)


def can_run(version: int) -> bool:
    """Whether these rules give the entries of that version their outcomes and events."""
    return version == VERSION or version in EARLIER_VERSIONS


def apply(market: Market, key: str, orders: list[Instruction | Outcome]) -> list[Outcome]:
    """Carry out a transaction's instructions. A malformed one is passed in as its refusal.

    Keys end here: the signer that each rule is given is the account that the key acts for.
    """
    try:
        signer = market.account_of(key)
    except Refused as refusal:
        return [Outcome.of(refusal)] * len(orders)
    outcomes: list[Outcome] = []
    grant = market.acting = None if signer == key else market.grants.get(key)
    for declared, group in groupby(orders, type):
        if grant is None:
            _RULES[declared].apply(market, signer, group, outcomes)
        else:
            apply_granted(market, grant, _RULES[declared].apply, list(group), outcomes)
    market.acting = None
    return outcomes
