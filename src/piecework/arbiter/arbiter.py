"""The life of an arbiter: it takes disputes, has them redone, and votes or says why it cannot."""

import asyncio
import logging
import time
from contextlib import closing, suppress
from typing import Final

import uvloop

from piecework.arbiter.decision import decide
from piecework.arbiter.disputes import Case, Disputes
from piecework.arbiter.redo import Answer, Redoer
from piecework.client.agreement import close_enough
from piecework.client.background import Background
from piecework.client.session import Session
from piecework.protocol.attachments import digest
from piecework.protocol.instructions import ResolveDispute
from piecework.protocol.limits import MIB
from piecework.worker.connecting import open_session
from piecework.worker.failures import Failure
from piecework.worker.grant import require_right
from piecework.worker.job_files import JobFiles
from piecework.worker.logs import log_to_stderr_by_default, printable
from piecework.worker.plan import Plan
from piecework.worker.processes.fresh import serve_if_ordered
from piecework.worker.processes.launcher import Launcher
from piecework.worker.program import Program
from piecework.worker.signals import stop_on_signals

log = logging.getLogger("piecework.arbiter")

# Disputes whose answers have to be repeated are gathered, up to these bounds, to share the cost of a new process.
_GATHER_S: Final = 5.0
_GATHER_BYTES: Final = 32 * MIB
# An answer that holds the time of day must not look repeatable.
_REPEAT_AFTER_S: Final = 1.1


def arbitrate(plan: Plan, tolerance: float | None = None, only_queue: str | None = None) -> None:
    """Rule with the handlers of `plan` until a signal. Its stake, queue and prices play no part."""
    plan.require_handlers()
    if tolerance is not None:
        close_enough(tolerance)
    plan.is_all_in_processes = True
    serve_if_ordered(plan.number, plan.code())
    log_to_stderr_by_default()
    # The votes are this command's output, wherever the handlers' module sends its own logging.
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    # Forks share the order of their sets, so an answer that depends on it would look repeatable.
    is_python = any(type(handler.function) is not Program for handler in plan.handlers.values())
    with closing(
        Launcher(plan, needs=["a new hash seed (which shows answers that depend on the order of a set)"] * is_python)
    ) as launcher:
        uvloop.run(_until_signalled(plan, launcher, tolerance, only_queue))


async def _until_signalled(plan: Plan, launcher: Launcher, tolerance: float | None, only_queue: str | None) -> None:
    async def rule() -> None:
        session = await open_session(plan)
        try:
            await require_right(session.connection, "rule")
            await Arbiter(plan, session, launcher, tolerance, only_queue).run()
        finally:
            await session.close()

    def stop(_: float) -> None:
        # Nothing is at stake, and the next start finds whatever is unfinished.
        task.get_loop().call_soon_threadsafe(task.cancel)

    task = asyncio.create_task(rule())
    with stop_on_signals(stop, 0, pass_on=False), suppress(asyncio.CancelledError):
        await task


class Arbiter:
    """Rules on `concurrency` disputes at a time. It stores nothing: the market knows which jobs have its vote."""

    def __init__(
        self, plan: Plan, session: Session, launcher: Launcher, tolerance: float | None, only_queue: str | None
    ) -> None:
        self._plan, self._session, self._tolerance = plan, session, tolerance
        self._disputes = Disputes(session.connection, only_queue)
        self._files = JobFiles(session.connection, plan.cache_gb)
        self._redoers = [Redoer(launcher, self._files, session.token, plan.grace_s) for _ in range(plan.concurrency)]

    async def run(self) -> None:
        errors: asyncio.Queue[BaseException] = asyncio.Queue()
        background = Background(errors.put_nowait)
        try:
            queues = ", ".join(queue.name for queue in await self._disputes.queues())
            await asyncio.gather(*[redoer.start() for redoer in self._redoers])
            await self._session.names.load()
            me = self._session.names.full(self._session.account)
            log.info("Ruling on %s as %s, in: %s.", ", ".join(self._plan.handlers), me, queues)
            background.start(self._disputes.follow())
            for redoer in self._redoers:
                background.start(self._rule_with(redoer))
            raise await errors.get()
        finally:
            await background.cancel()
            await asyncio.gather(*[redoer.stop() for redoer in self._redoers])
            await self._files.close()

    async def _rule_with(self, redoer: Redoer) -> None:
        while True:
            if undecided := await self._first_answers(redoer):
                # In a new process, so that neither a cache nor a seed makes an answer repeat.
                await asyncio.gather(redoer.stop(), asyncio.sleep(_REPEAT_AFTER_S))
                while undecided:
                    case, answers = undecided.pop(0)
                    while await self._try_once(redoer, case, answers, holds_others=bool(undecided)):
                        pass

    async def _first_answers(self, redoer: Redoer) -> list[tuple[Case, list[Answer]]]:
        """Settle what one answer settles, and return the other cases, each with its answer."""
        undecided, size = list[tuple[Case, list[Answer]]](), 0
        case, until = await self._disputes.next_case(), time.monotonic() + _GATHER_S
        while True:
            answers: list[Answer] = []
            if case and await self._try_once(redoer, case, answers, holds_others=bool(undecided)):
                undecided.append((case, answers))
                size += len(case.payload or b"") + len(case.result or b"") + answers[0].size
            if not self._disputes.has_waiting or size > _GATHER_BYTES or time.monotonic() > until:
                return undecided
            case = await self._disputes.next_case()

    async def _try_once(self, redoer: Redoer, case: Case, answers: list[Answer], *, holds_others: bool) -> bool:
        """Add an answer, and vote or abstain if that is enough. Returns whether another is needed."""
        (job, payload, result, turn_s), disputes = case, self._disputes
        if job.kind not in self._plan.handlers:
            return _abstain(case, f"the arbiter has no handler for the kind {job.kind}")
        if result is None or digest(result) != job.result_hash or (payload and digest(payload)) != job.payload_hash:
            return _abstain(case, "the market did not serve what was signed for. Run: piecework audit")
        answer = await redoer.run(job, payload, lambda ran_s: ran_s > turn_s and (holds_others or disputes.has_waiting))
        if answer is None:
            log.info("Job %d takes long, so the other disputes go first.", job.id)
            disputes.put_off(case)
            return False
        if isinstance(answer, Failure):
            return _abstain(case, f"the arbiter's handler failed: {answer.text}")
        answers.append(answer)
        if isinstance(theirs := await redoer.read_result(job, result), Failure):
            return _abstain(case, f"the worker's result cannot be fetched: {theirs.text}")
        # Comparing large results takes seconds, in which a signal still has to be heard.
        decision = await asyncio.to_thread(decide, theirs.value, [each.value for each in answers], self._tolerance)
        if decision.worker_wins is None:
            return decision.needs_more or _abstain(case, f"{decision.reason}.")
        (outcome,), _ = await self._session.outbox.send([ResolveDispute(job.id, decision.worker_wins)])
        if outcome.code is None:
            side = "worker" if decision.worker_wins else "creator"
            log.info("Voted for the %s on job %d: %s.", side, job.id, decision.reason)
        else:
            log.info("No vote on job %d: %s", job.id, outcome.message)
        return False


def _abstain(case: Case, reason: str) -> bool:
    log.warning("Abstained on job %d: %s", case.job.id, printable(reason))
    return False
