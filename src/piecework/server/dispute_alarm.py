"""Logs that disputes are waiting. One that nobody rules on pays the worker half, even for a wrong result."""

import asyncio
import logging
from typing import Final

from piecework.engine.commit import Commit
from piecework.engine.node import Node

log = logging.getLogger("piecework.disputes")

_QUIET_S: Final = 60.0
_REMINDER_S: Final = 3600.0


class DisputeAlarm:
    """A line when more disputes wait than were last reported, at most one a minute, and a reminder every hour."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._reported: dict[str, int] = {}
        self._quiet_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def observe(self, commit: Commit) -> None:
        for name, queue in commit.delta.queues.items():
            if queue.jobs["disputed"] > self._reported.get(name, 0):
                self._check_at(self._quiet_until)
            self._reported[name] = queue.jobs["disputed"]

    def check(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        now = asyncio.get_running_loop().time()
        queues = self._node.service().engine.market.queues if self._node.is_writer else {}
        self._reported = {name: queue.jobs["disputed"] for name, queue in queues.items() if queue.jobs["disputed"]}
        if self._reported:
            self._quiet_until = now + _QUIET_S
            log.warning(
                "disputes are waiting for a ruling: %s. See: piecework job list --state disputed",
                ", ".join(f"{count} in queue {name}" for name, count in self._reported.items()),
            )
        self._check_at(now + _REMINDER_S)

    def _check_at(self, when: float) -> None:
        if self._timer is None or when < self._timer.when():
            if self._timer is not None:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(when, self.check)
