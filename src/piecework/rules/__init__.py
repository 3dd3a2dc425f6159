"""What each instruction does. There is no I/O, clock or randomness here, so an auditor can run it all again.

A rule is a run of guards and then its effect: nothing is changed until nothing can be refused.
"""

from collections.abc import Callable
from typing import Any, Final

from piecework.protocol.errors import Refused
from piecework.protocol.instructions import INSTRUCTIONS, Instruction
from piecework.protocol.transactions import DONE, Outcome
from piecework.rules import bidding, claims, disputes, jobs, money, queues, tasks, workers
from piecework.rules.market import Market

# Raise this with any change that could give another outcome, event or record for the same log.
VERSION: Final = 1

Rule = Callable[[Market, str, Any], Outcome | None]

_SECTIONS = (money, queues, workers, jobs, claims, disputes, tasks, bidding)
_RULES: Final[dict[type, Rule]] = {
    instruction: next(getattr(section, op) for section in _SECTIONS if hasattr(section, op))
    for op, instruction in INSTRUCTIONS.items()
}
_RULES[Outcome] = lambda market, signer, refusal: refusal


def apply(market: Market, signer: str, orders: list[Instruction | Outcome]) -> list[Outcome]:
    """Carry out a transaction's instructions. One that was malformed stands as its refusal."""
    outcomes = []
    for order in orders:
        try:
            outcomes.append(_RULES[type(order)](market, signer, order) or DONE)
        except Refused as refusal:
            outcomes.append(Outcome(code=refusal.code, message=refusal.message))
    return outcomes
