"""What a new market starts with."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from piecework.local.home import KeySource, ensure_key, load_key
from piecework.protocol.instructions import CreateQueue, Instruction, Mint
from piecework.protocol.keys import Key
from piecework.protocol.records import Genesis
from piecework.protocol.units import Token

STARTING_CREDIT = 1000


@dataclass(frozen=True)
class Founding:
    """The operator signs `instructions`, which go in the first entry, so no market is ever half made."""

    operator: Key
    node: Key
    instructions: Sequence[Instruction] = ()
    token: Token = field(default_factory=Token)
    vault: str | None = None
    id: str = field(default_factory=lambda: os.urandom(32).hex())

    def genesis(self, now_ms: int) -> Genesis:
        return Genesis(self.id, self.operator.address, self.node.address, self.token, now_ms, self.vault)


def default_founding(node_key: KeySource | None = None) -> Founding:
    """The keys `operator`, `node` and `default`, the queue `default`, and credit for the key `default`."""
    operator, token = ensure_key("operator"), Token()
    instructions = [
        CreateQueue("default", (operator.address,)),
        Mint(ensure_key("default").address, token.to_units(STARTING_CREDIT)),
    ]
    return Founding(operator, load_key(node_key) if node_key else ensure_key("node"), instructions, token)
