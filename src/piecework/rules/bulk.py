"""Carrying out a group, which is consecutive instructions of one type, one by one or in bulk."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import groupby
from operator import attrgetter
from typing import Any, Generic, TypeVar

from piecework.protocol.errors import Refused
from piecework.protocol.instructions import OnJob
from piecework.protocol.records import Job
from piecework.protocol.transactions import DONE, Outcome
from piecework.rules.market import Market

Order = TypeVar("Order", bound=OnJob)

_queue_of = attrgetter("queue")


class OneByOne:
    """A rule that is a plain function of one instruction."""

    def __init__(self, rule: Callable[[Market, str, Any], Outcome | None]) -> None:
        self._rule = rule

    def apply(self, market: Market, signer: str, orders: Iterable[Any], outcomes: list[Outcome]) -> None:
        rule = self._rule
        for order in orders:
            try:
                outcomes.append(rule(market, signer, order) or DONE)
            except Refused as refusal:
                outcomes.append(Outcome.of(refusal))


class ByQueue:
    """A rule that checks and updates a queue once for all the consecutive instructions that name it.

    `begin` is a context manager. It runs the queue's guards, gives the function that carries out each instruction, and
    on exit applies the shared part of their effect, which must refuse nothing.
    """

    def __init__(self, begin: Callable[[Market, str, str], AbstractContextManager[Callable[[Any], Outcome]]]) -> None:
        self._begin = begin

    def apply(self, market: Market, signer: str, orders: Iterable[Any], outcomes: list[Outcome]) -> None:
        for queue, alike in groupby(orders, _queue_of):
            group = list(alike)
            try:
                with self._begin(market, signer, queue) as rule:
                    for order in group:
                        try:
                            outcomes.append(rule(order))
                        except Refused as refusal:
                            outcomes.append(Outcome.of(refusal))
            except Refused as refusal:
                outcomes += [Outcome.of(refusal)] * len(group)


class InBulk(Generic[Order]):
    """A rule whose guards look at nothing but the time and the job, so that many jobs can share one effect.

    `accept` runs the guards, copies to the job what the instruction gives it, and returns it. The result is the same
    as if each had had its effect at once.
    """

    def __init__(
        self, accept: Callable[[Market, str, Order], Job], effect: Callable[[Market, Iterable[Job]], None]
    ) -> None:
        self._accept = accept
        self._effect = effect

    def apply(self, market: Market, signer: str, orders: Iterable[Order], outcomes: list[Outcome]) -> None:
        accept = self._accept
        accepted: dict[int, Job] = {}
        for order in orders:
            if order.job in accepted:
                self._effect(market, accepted.values())
                accepted = {}
            try:
                accepted[order.job] = accept(market, signer, order)
                outcomes.append(DONE)
            except Refused as refusal:
                outcomes.append(Outcome.of(refusal))
        self._effect(market, accepted.values())
