"""Which transactions have been committed, so that one sent again gets its first outcome."""

from collections import deque

from piecework.engine.requests import Decision
from piecework.protocol.transactions import transaction_id
from piecework.store.pending import CommittedTransaction
from piecework.store.store import Store


class TransactionIndex:
    """Memory has every transaction that has not expired or is not checkpointed. The tables have the rest."""

    def __init__(self, store: Store, now_ms: int) -> None:
        self._store = store
        self._order = deque(sorted(store.unexpired_transactions(now_ms), key=lambda seen: seen.position))
        self._positions = {seen.id: seen.position for seen in self._order}

    def note(self, transactions: list[CommittedTransaction]) -> None:
        self._order += transactions
        for seen in transactions:
            self._positions[seen.id] = seen.position

    def forget(self, now_ms: int, first_unwritten: int | None) -> None:
        order = self._order
        while order and order[0].expires_ms < now_ms and order[0].position < (first_unwritten or 2**63):
            del self._positions[order.popleft().id]

    def find(self, id: bytes, *, may_have_expired: bool) -> Decision | None:
        position = self._positions.get(id)
        if position is None and may_have_expired:
            position = self._store.find_transaction(id)
        entry = None if position is None else self._store.log.entry(position)
        if entry is None:
            return None
        logged = next(logged for logged in entry.transactions if transaction_id(logged.message) == id)
        return Decision(logged.outcomes, position)
