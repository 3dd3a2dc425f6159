"""How many rows may be in the market at once, given the wallet and the budget."""

import asyncio

from piecework.cli.map.order import Order
from piecework.client.errors import BudgetExceeded
from piecework.protocol.errors import PieceworkError, Refused
from piecework.protocol.units import Token


class Purse:
    """Rent comes back as rows are closed, so it narrows the window but does not count against the budget.

    `funds` is the wallet, with what an earlier run has in the market. `before` is what earlier runs paid for the rows.
    """

    def __init__(self, token: Token, order: Order, *, funds: int, budget: int | None, before: int) -> None:
        self._show = token.show
        self._order = order
        self._funds, self._budget, self._before = funds, budget, before
        self.spent = 0
        self._open = self._room = 0
        self._freed = asyncio.Event()

    def most_for(self, rows: int) -> int:
        most = rows * self._order.most
        return most if self._budget is None else min(most, max(0, self._budget - self._before))

    def require_funds(self, rows: int) -> None:
        most, rent, show = self.most_for(rows), self._order.rent, self._show
        if most and most + rent > self._funds:
            raise Refused(
                "insufficient_funds",
                f"this run can need {show(most + rent)} ({show(most)} for the work and {show(rent)} of rent), but "
                f"this key has {show(self._funds)}.\nAsk the operator for {show(most + rent - self._funds)} more, "
                "or do a part of it with --budget.",
            )

    def count_again(self, cost: int) -> None:
        """The next row takes up a job or task of an earlier run, and will settle its whole cost, `cost` included."""
        self._before -= cost

    def take(self) -> bool:
        """Count one more row as in the market, if there is money for it."""
        if self._room <= 0:
            self._room = min(self._wallet_allows(), self._budget_allows()) - self._open
            if self._room <= 0:
                return False
        self._room -= 1
        self._open += 1
        return True

    async def wait_and_take(self) -> None:
        while not self.take():
            if not self._open:
                raise self._shortage()
            self._freed.clear()
            await self._freed.wait()

    def settle(self, rows: int, cost: int, *, unclosed: int) -> None:
        self.spent += cost
        self._funds -= cost + unclosed * self._order.rent
        self._open -= rows
        self._room = 0
        self._freed.set()

    def _wallet_allows(self) -> int:
        return self._funds // (self._order.most + self._order.rent)

    def _budget_allows(self) -> int:
        if self._budget is None:
            return self._wallet_allows()
        return (self._budget - self._before - self.spent) // self._order.most

    def _shortage(self) -> PieceworkError:
        order, show = self._order, self._show
        if self._budget is not None and self._budget_allows() <= 0:
            return BudgetExceeded(
                f"{show(self._before + self.spent)} of the budget of {show(self._budget)} is spent, and the next row "
                f"can cost {show(order.most)}. Raise --budget to go on."
            )
        return Refused(
            "insufficient_funds",
            f"the next row needs {show(order.most + order.rent)}, and {show(max(0, self._funds))} is left: the rest "
            "is the rent of rows that wait for a ruling or a review. See: piecework balance",
        )
