"""A worker's handlers, called on the thread that asks, with the worker's own decoding, batches, files and errors."""

import asyncio
import inspect
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from typing import Any, Final

from piecework.client.blocking import Market
from piecework.client.news import Progress
from piecework.local.loop_thread import LoopThread
from piecework.protocol.attachments import digest, pack_reason
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import ClaimJob, Instruction, SubmitResult
from piecework.protocol.limits import MAX_KINDS, SECOND
from piecework.protocol.queries import JobNews, ListJobs, SendHeartbeat
from piecework.protocol.records import Job
from piecework.worker import messages
from piecework.worker.batches import Batches
from piecework.worker.calls import Callee, Invocation
from piecework.worker.context import JobContext, async_context
from piecework.worker.failures import Failure
from piecework.worker.job_files import JobFiles
from piecework.worker.logs import log
from piecework.worker.messages import Outcome, Work
from piecework.worker.plan import Plan
from piecework.worker.scratch import CallFolder, remove

# Runs what an async handler returned to its end, on some event loop.
Finish = Callable[[Awaitable[Any]], Any]

_HOLDER: Final = "inline"
_CACHE_GB: Final = 1.0


class Call(JobContext):
    """One call of a handler, as `current_job()` sees it."""

    def __init__(self, worker: "InlineWorker", works: list[Work], folder: CallFolder) -> None:
        super().__init__(worker.client.token)
        self.works, self.folder, self._worker = works, folder, worker
        # How many waits for other jobs the handler is in.
        self.waits = 0
        self._lines_sent = 0

    def clock_offset_ms(self) -> float:
        connection = self._worker.session.connection
        return time.time() * SECOND - connection.now_ms() + connection.outage_ms

    def refresh(self) -> None:
        """The clock stands still while a handler runs."""

    def tell(self, message: messages.Message) -> None:
        if isinstance(message, messages.Waiting):
            self.waits += message.step
        elif isinstance(message, messages.Progress):
            for id in message.jobs:
                self._worker.progress.setdefault(id, []).append(Progress(message.fraction, message.note))
            self._worker.send_news([JobNews(id, message.fraction, message.note) for id in message.jobs])
        elif isinstance(message, messages.Logged):
            first, self._lines_sent = self._lines_sent, self._lines_sent + 1
            self._worker.send_news([JobNews(id, first_line=first, lines=(message.line,)) for id in message.jobs])


class InlineWorker:
    """`client` has a stake in the plan's queue, and runs on `thread`. `progress` gets what the handlers report."""

    def __init__(self, plan: Plan, client: Market, thread: LoopThread, progress: dict[int, list[Progress]]) -> None:
        self.plan, self.client, self.session, self.progress = plan, client, client._inner.session, progress
        self._thread = thread
        self._batches = Batches({})
        self._ready: deque[Work] = deque()
        self._files: JobFiles | None = None
        # What the setups have put in context variables. None until they have run.
        self._context: Context | None = None

    def close(self) -> None:
        if self._files is not None:
            self._thread.run(self._files.close())

    def next_call(self, *, may_claim: bool) -> Call | None:
        self._batches.sizes = {kind: each.batch for kind, each in self.plan.handlers.items() if each.batch}
        if not self._ready and not (may_claim and self._claim_next()):
            return None
        self._files = self._files or self._thread.run(self._open_files())
        return Call(self, self._batches.take(self._ready), self._files.new_folder())

    async def _open_files(self) -> JobFiles:
        return JobFiles(self.session.connection, _CACHE_GB)

    def _claim_next(self) -> bool:
        by_reward: dict[int, list[str]] = {}
        for kind, handler in self.plan.handlers.items():
            by_reward.setdefault(self.client.token.to_units(handler.min_reward), []).append(kind)
        for reward, kinds in by_reward.items():
            for start in range(0, len(kinds), MAX_KINDS):
                if jobs := self._claim(kinds[start : start + MAX_KINDS], reward, 1):
                    if more := self._batches.sizes.get(jobs[0].kind, 1) - 1:
                        self._claim([jobs[0].kind], reward, more)
                    return True
        return False

    def _claim(self, kinds: list[str], min_reward: int, limit: int) -> list[Job]:
        plan = self.plan
        claim = ClaimJob(None, plan.queue, tuple(kinds), min_reward, limit, _HOLDER, offers=plan.offers)
        receipt = self._thread.run(self.session.connection.commit([claim]))
        for job in receipt.jobs:
            # A reply has room for only so many payloads.
            is_missing = job.payload_hash and job.id not in receipt.payloads
            page = self.client.read(ListJobs(ids=(job.id,), include=("payloads",))) if is_missing else receipt
            self._ready.append((job, page.payloads.get(job.id)))
        return receipt.jobs

    def run(self, call: Call, finish: Finish) -> None:
        """Call the handler, and answer for its jobs."""
        assert self._files is not None
        try:
            works = []
            for work in call.works:
                if failure := self._thread.run(self._files.fetch_for(work, call.folder)):
                    self._fail(work[0], failure)
                else:
                    works.append(work)
            outcomes = self._set_up(finish).run(self._invoke, call, works, finish) if works else []
            suspects = [work for work, outcome in zip(works, outcomes, strict=True) if outcome.is_shared]
            for (job, _), outcome in zip(works, outcomes, strict=True):
                if not outcome.is_shared:
                    self._answer(job, outcome)
            self._batches.limit(suspects, -(-len(suspects) // 2))
            self._ready.extendleft(reversed(suspects))
        finally:
            remove(call.folder.path)

    def _set_up(self, finish: Finish) -> Context:
        if self._context is None:
            context = copy_context()
            for setup in self.plan.setups:
                if inspect.isawaitable(outcome := context.run(setup)):
                    context.run(finish, outcome)
            self._context = context
        return self._context.copy()

    def _invoke(self, call: Call, works: list[Work], finish: Finish) -> list[Outcome]:
        async_context.set(call)
        handler = self.plan.handlers[works[0][0].kind]
        invocation = Invocation(Callee(handler.function, takes_batch=bool(handler.batch)), works, call.folder)
        if invocation.jobs:
            call.job, call.batch = invocation.jobs[0], invocation.jobs
            try:
                value = invocation.start()
                invocation.returned(finish(value) if inspect.isawaitable(value) else value)
            # Ctrl-C and `pytest.fail` are no `Exception`, and so end the test and not only the job.
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                invocation.raised(error)
            finally:
                call.job, call.batch = None, ()
        return invocation.outcomes

    def _answer(self, job: Job, outcome: Outcome) -> None:
        assert self._files is not None
        if failure := outcome.failure or (self._thread.run(self._files.upload(outcome)) if outcome.files else None):
            self._fail(job, failure)
        else:
            self._send(job, SubmitResult(job.id, digest(outcome.result), job.attempt), outcome.result)

    def _fail(self, job: Job, failure: Failure) -> None:
        log.warning("Gave back job %d: %s", job.id, failure.text)
        reason = pack_reason(failure.reason)
        self._send(job, failure.instruction(job, digest(reason)), reason)

    def _send(self, job: Job, answer: Instruction, attachment: bytes) -> None:
        try:
            self._thread.run(self.session.do(answer, attachment))
        except Refused as refusal:
            # It was cancelled while it ran, or its deadline passed while it waited for other jobs.
            log.warning("The market refused the answer to job %d: %s", job.id, refusal)

    def send_news(self, news: list[JobNews]) -> None:
        started = tuple(each.job for each in news)
        self.client.read(
            SendHeartbeat(self.plan.queue, (_HOLDER,), tuple(self.plan.handlers), started=started, news=news)
        )
