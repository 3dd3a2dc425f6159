"""Holding a log to the heads that its node has signed, with whichever key it had."""

from collections.abc import Iterable

from piecework.audit.auditor import AuditFailure
from piecework.protocol.log import Head
from piecework.protocol.records import Genesis
from piecework.rules.market import Market


class KeptHeads:
    """A head is evidence only if the log made its signer the node's key, and had not replaced it before that entry.

    Otherwise anyone with a key of their own, or with one that leaked and was replaced, could make a market look false.
    """

    def __init__(self, genesis: Genesis, end: int, heads: Iterable[Head]) -> None:
        self._genesis, self._end = genesis, end
        self._by_position: dict[int, list[Head]] = {}
        for head in heads:
            self._by_position.setdefault(head.position, []).append(head)
        # Heads that differ from the log, with its hash and the node's key there. Their own key may come later.
        self._undecided: list[tuple[Head, bytes | None, str]] = []

    def positions(self, *, before: int) -> list[int]:
        return [position for position in self._by_position if position < before]

    def check(self, position: int, hash: bytes | None, node: str) -> None:
        """`node` is the node's key as that entry began."""
        for head in self._by_position.pop(position, ()):
            if head.hash != hash and head.is_signed_for(self._genesis):
                if head.signer(self._genesis) == node:
                    raise self._failure(head, hash)
                self._undecided.append((head, hash, node))

    def finish(self, market: Market) -> None:
        for position in sorted(self._by_position):
            self.check(position, None, market.node)
        keys = [self._genesis.node, *(rotation.key for rotation in market.rotations if rotation.role == "node")]
        for head, hash, node in self._undecided:
            if head.signer(self._genesis) in keys[keys.index(node) :]:
                raise self._failure(head, hash)

    def _failure(self, head: Head, hash: bytes | None) -> AuditFailure:
        now = f"the log ends at entry {self._end}" if hash is None else f"the log has {hash.hex()}"
        return AuditFailure(
            head.position,
            f"the node signed for the hash {head.hash.hex()}, with the signature {head.signature.hex()}, "
            f"and {now}. History was rewritten or rolled back.",
        )
