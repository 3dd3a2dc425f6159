"""How many of a run's items there is money for."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from math import inf
from operator import attrgetter
from typing import Any, NamedTuple

from piecework.client.errors import BudgetExceeded
from piecework.client.map.items import Item
from piecework.client.map.recovery import Leftover
from piecework.protocol.costs import Cost
from piecework.protocol.units import Token

_key = attrgetter("key")


class _Earlier(NamedTuple):
    """What an earlier start has in the market for an item. `id` is 0 if that cannot answer the item as it is."""

    id: int
    work: int
    rent: int


class Budget:
    """Counts each item at its price from its start, with whatever is bought for it, until its cost is known.

    `limit` is for all starts of a run together. In a run that closes its jobs as it goes the `rent_returns`, and so
    does not count against the limit.
    """

    def __init__(self, token: Token, limit: int | None, *, rent_returns: bool = False) -> None:
        self._show = token.show
        self.limit = limit
        self.rent_returns = rent_returns
        self._work = self._rent = 0
        # What the wallet would hold if nothing had been spent, if the run keeps to that.
        self._funds = inf
        self._earlier: dict[str | None, _Earlier] = {}

    @property
    def watches_wallet(self) -> bool:
        return self._funds != inf

    def note_wallet(self, wallet: int) -> None:
        self._funds = wallet + self._work + self._rent

    def count_paid(self, work: int) -> None:
        """Count money that has left the wallet before this start."""
        self._add(work, 0)

    def count_leftovers(self, leftovers: Iterable[Leftover]) -> None:
        """Count what earlier starts have in the market, before any of their items is reached."""
        for leftover in leftovers:
            self._add(*leftover.cost)
            # What a failure has cost stays spent when its item is bought again.
            work = 0 if leftover.has_failed else leftover.cost.work
            is_answer = leftover.goes_on or leftover.is_rejected
            self._earlier[leftover.key] = _Earlier(leftover.id * is_answer, work, leftover.cost.rent)

    def admit(self, items: Sequence[Item[Any]], price: Cost, spare: Cost, kept: Cost) -> int:
        """How many items at the front can be started, with `spare` left over for each of them, and `kept` besides.

        One that there is no money for is still admitted if an earlier start has paid for it. It gets `adopted` set,
        and nothing new is posted for it.
        """
        if self.limit is None and not self.watches_wallet:
            return len(items)
        in_limit = self._left() - self._counted(*kept)
        in_funds = self._funds - self._work - self._rent - sum(kept)
        count = 0
        for earlier, alike in groupby(map(self._earlier.get, map(_key, items))):
            work, rent = (max(0, price.work - earlier.work), max(0, price.rent - earlier.rent)) if earlier else price
            counted, total = self._counted(work + spare.work, rent + spare.rent), work + rent + sum(spare)
            end = count + len(list(alike))
            affordable = int(max(0, min(end - count, _times(in_limit, counted), _times(in_funds, total))))
            in_limit, in_funds = in_limit - affordable * counted, in_funds - affordable * total
            for at in range(count + affordable, end):
                items[at].adopted = items[at].adopted or (earlier.id if earlier else 0)
                if not items[at].adopted:
                    return at
            count = end
        return count

    def require_room(self, cost: Cost, purpose: str) -> None:
        if self.limit is not None and (needed := self._counted(*cost)) > self._left():
            spent, show = self._counted(self._work, self._rent), self._show
            with_rent = "" if self.rent_returns else f" ({show(self._rent)} of it on rent)"
            raise BudgetExceeded(
                f"{show(spent)} of the budget of {show(self.limit)} is spent{with_rent}, and {purpose} can cost "
                f"{show(needed)}. Raise --budget, or budget=, to go on."
            )

    def reserve(self, items: Sequence[Item[Any]]) -> None:
        """Count the `cost` of items that have started, in place of what an earlier start had for them."""
        for item in items if self._earlier else ():
            if earlier := self._earlier.pop(item.key, None):
                self._add(-earlier.work, -earlier.rent)
        self._add(*_total(items))

    def take(self, item: Item[Any], cost: Cost, purpose: str) -> None:
        """Count a check or a bond for an item that has started."""
        self.require_room(cost, purpose)
        self._add(*cost)
        item.cost = Cost(item.cost.work + cost.work, item.cost.rent + cost.rent)

    def take_over(self, item: Item[Any], key: str | None) -> None:
        """What an earlier start has under `key` is from now on a part of the item's cost."""
        if earlier := self._earlier.pop(key, None):
            item.cost = Cost(item.cost.work + earlier.work, item.cost.rent + earlier.rent)

    def settle(self, items: Sequence[Item[Any]], cost: Cost) -> None:
        """`cost` is what the items did cost, together."""
        reserved = _total(items)
        self._add(cost.work - reserved.work, cost.rent - reserved.rent)

    def return_rent(self, rent: int) -> None:
        self._rent -= rent

    def _add(self, work: int, rent: int) -> None:
        self._work += work
        self._rent += rent

    def _counted(self, work: int, rent: int) -> int:
        return work if self.rent_returns else work + rent

    def _left(self) -> float:
        return inf if self.limit is None else self.limit - self._counted(self._work, self._rent)


def _times(money: float, price: int) -> float:
    """How often `money` pays `price`."""
    return inf if money == inf or (not price and money >= 0) else money // (price or 1)


def _total(items: Sequence[Item[Any]]) -> Cost:
    return Cost(sum([item.cost.work for item in items]), sum([item.cost.rent for item in items]))
