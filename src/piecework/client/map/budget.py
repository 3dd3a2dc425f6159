"""How many of a run's items there is money for."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any, NamedTuple

from piecework.client.errors import BudgetExceeded
from piecework.client.map.items import Item
from piecework.client.map.recovery import Leftover
from piecework.protocol.costs import Cost
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.units import Token


class _Earlier(NamedTuple):
    """What an earlier start has in the market for an item. `id` is 0 if that cannot answer the item as it is."""

    id: int
    work: int
    rent: int


class Budget:
    """Counts each item at the most that it can cost, until it is known what it did cost.

    `limit` is for all starts of a run together. A run that closes its jobs as it goes gives `funds`, the wallet. Its
    rent comes back, so that does not count against the limit, and only bounds how many items are in the market at once.
    """

    def __init__(self, token: Token, limit: int | None, *, funds: int | None = None, name: str = "the budget") -> None:
        self._show = token.show
        self._name = name
        self.limit = limit
        self._funds = funds
        self._work = self._rent = 0
        self._earlier: dict[str | None, _Earlier] = {}

    @property
    def rent_returns(self) -> bool:
        return self._funds is not None

    def count_paid(self, work: int) -> None:
        """Count money that has left the wallet before this start."""
        self._count_earlier(work, work, 0)

    def count_leftovers(self, leftovers: Iterable[Leftover]) -> None:
        """Count what earlier starts have in the market, before any of their items is reached."""
        for leftover in leftovers:
            bill = leftover.bill
            self._count_earlier(bill.cost, bill.most, bill.rent)
            # What a failure has cost stays spent when its item is bought again.
            work = 0 if leftover.has_failed else bill.most
            self._earlier[leftover.key] = _Earlier(leftover.id * leftover.goes_on, work, bill.rent)

    def _count_earlier(self, paid: int, most: int, rent: int) -> None:
        self._work += most
        self._rent += rent
        if self._funds is not None:
            self._funds += paid + rent

    def admit(self, items: Sequence[Item[Any]], most: Cost) -> int:
        """How many items at the front can be started.

        One that there is no money for is still admitted if an earlier start has paid for it. It gets `adopted` set,
        and nothing new may be bought for it.
        """
        if self.limit is None and self._funds is None:
            return len(items)
        in_limit, in_funds = self._room()
        rent_in_limit = not self.rent_returns
        for count, item in enumerate(items):
            work, rent = most
            if earlier := self._earlier.get(item.key):
                work, rent = max(0, work - earlier.work), max(0, rent - earlier.rent)
            if work + rent * rent_in_limit <= in_limit and work + rent <= in_funds:
                in_limit -= work + rent * rent_in_limit
                in_funds -= work + rent
            elif earlier and earlier.id:
                item.adopted = earlier.id
            elif not item.adopted:
                return count
        return len(items)

    def reserve(self, items: Sequence[Item[Any]]) -> None:
        """Count the `cost` of items that have started, in place of what an earlier start had for them."""
        for item in items if self._earlier else ():
            if earlier := self._earlier.pop(item.key, None):
                self._add(-earlier.work, -earlier.rent)
        self._add(*_total(items))

    def settle(self, items: Sequence[Item[Any]], cost: Cost) -> None:
        """`cost` is what the items did cost, together."""
        reserved = _total(items)
        self._add(cost.work - reserved.work, cost.rent - reserved.rent)

    def return_rent(self, rent: int) -> None:
        self._rent -= rent

    def _add(self, work: int, rent: int) -> None:
        self._work += work
        self._rent += rent

    def _used(self) -> int:
        return self._work + self._rent * (not self.rent_returns)

    def _room(self) -> tuple[float, float]:
        return (
            inf if self.limit is None else self.limit - self._used(),
            inf if self._funds is None else self._funds - self._work - self._rent,
        )

    def shortage(self, most: Cost) -> PieceworkError:
        """Why the next item is not admitted."""
        show, (in_limit, in_funds) = self._show, self._room()
        if self.limit is not None and (needed := most.work + most.rent * (not self.rent_returns)) > in_limit:
            return BudgetExceeded(
                f"{show(self._used())} of the budget of {show(self.limit)} is spent, and the next item can cost "
                f"{show(needed)}. Raise {self._name} to go on."
            )
        return Refused(
            "insufficient_funds",
            f"the next item needs {show(sum(most))}, and {show(max(0, int(in_funds)))} is left: the rest is the rent "
            "of items that wait for a ruling or a review. See: piecework balance",
        )


def _total(items: Sequence[Item[Any]]) -> Cost:
    return Cost(sum([item.cost.work for item in items]), sum([item.cost.rent for item in items]))
