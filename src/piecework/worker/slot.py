"""A slot runs one job or one batch at a time: an async handler itself, and a plain one in its process."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import Context, copy_context
from functools import partial
from typing import Final

from piecework.local.forks import notify_after_fork
from piecework.local.threads import in_thread
from piecework.protocol.attachments import PARTS, SALT_BYTES, pack, salts, unpack
from piecework.protocol.limits import MIB, SECOND
from piecework.protocol.records import Job
from piecework.worker.calls import Invocation, outcome_of
from piecework.worker.children import end_forked_child, kill_family
from piecework.worker.context import JobContext, async_context
from piecework.worker.failures import Failure
from piecework.worker.held_jobs import HeldJobs
from piecework.worker.job_files import has_foreign_files
from piecework.worker.messages import (
    Call,
    Chunk,
    Deadline,
    DeadlineWanted,
    Logged,
    Message,
    Order,
    Outcome,
    Progress,
    Waiting,
    Work,
)
from piecework.worker.processes.channel import MOST_JOBS, NOT_STARTED
from piecework.worker.processes.handler_process import HandlerProcess, ProcessDied, set_up_process
from piecework.worker.processes.launcher import Launcher
from piecework.worker.watchdog.watchdog import Watchdog

# How long a slot keeps the event loop, and a process its chunk.
_TURN_S: Final = 0.005
_CHUNK_S: Final = 0.02
_CHUNK_BYTES: Final = 4 * MIB


class Slot(JobContext):
    """One unit of `concurrency`. A slot whose handler has to be stopped is retired, and the pool makes a new one.

    A job that needs nothing but its payload's value runs in a tight loop with others like it. A batch, or a job with
    parts, inputs or a rate, gets a *call* of its own, which first fetches what it needs.
    """

    def __init__(
        self, held: HeldJobs, launcher: Launcher | None, watchdog: Watchdog, on_wait: Callable[[], None]
    ) -> None:
        super().__init__(held.session.token)
        self._held, self._watchdog, self._on_wait = held, watchdog, on_wait
        self._callees = held.plan.code(asynchronous=True).callees()
        # The handlers of the two tight loops.
        looped = held.plan.handlers.keys() - held.batches.sizes.keys() - held.rates.keys()
        self._functions = {kind: each.for_one_payload() for kind, each in self._callees.items() if kind in looped}
        self._chunked = looped - self._callees.keys()
        self._salts = salts()
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self.folder = held.files.new_folder()
        self.process: HandlerProcess | None = None
        self.is_up = self.is_retired = self.wants_deadline = self.is_downloading = False
        self.started_at = 0.0
        self._waits = 0
        # It is changed in place, since `batches` counts it.
        self._call = held.batches.running[self] = list[Work]()
        self._chunk: list[Work] = []
        self._collected = 0
        self._done_at_last_look: int | None = None
        self._chunk_size = 1
        self.task = held.background.start(self._work(launcher))
        self.task.add_done_callback(lambda _: held.batches.running.pop(self))
        self._is_in_forked_child = False
        notify_after_fork(self)

    def after_fork(self) -> None:
        self._is_in_forked_child = self.is_retired = True

    # What the handler says

    def clock_offset_ms(self) -> float:
        return time.time() * SECOND - self._held.running_ms()

    def refresh(self) -> None:
        self.wants_deadline |= self.is_time_to_ask()

    def tell(self, message: Message) -> None:
        if threading.get_ident() != self._loop_thread:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self.tell, message)
        elif isinstance(message, DeadlineWanted):
            self.wants_deadline = True
        elif isinstance(message, Waiting):
            self._waits += message.step
            if self._chunk:
                # So that `running` is the job that waits, and not one before it.
                self._collect()
            self._on_wait()
        elif isinstance(message, Progress | Logged):
            # A thread that a handler left behind may speak of a job that has ended.
            for id in {job.id for job in (*self.started, *(job for job, _ in self._chunk))}.intersection(message.jobs):
                if isinstance(message, Progress):
                    self._held.news.progress(id, message.fraction, message.note)
                else:
                    self._held.news.log(id, message.line)

    def tell_deadline(self, job: Job) -> None:
        """An async handler needs no telling, since it reads the same record as the worker."""
        if self.process is not None and job.kind not in self._callees:
            self.process.send(Deadline(job.id, job.due_ms, self.clock_offset_ms()))

    # Running jobs

    def _new_process(self, launcher: Launcher) -> HandlerProcess:
        self.process = HandlerProcess(launcher, self.tell)
        return self.process

    async def _work(self, launcher: Launcher | None) -> None:
        held = self._held
        if launcher is not None:
            await set_up_process(launcher, self.token, lambda: self._new_process(launcher))
        self.is_up = True
        held.changed()
        async_context.set(self)
        try:
            while not self.is_retired:
                if not held.has_work:
                    await held.more_work()
                    continue
                job, payload = held.ready[0]
                is_simple = not job.after and not (payload and payload[SALT_BYTES] == PARTS)
                if is_simple and job.kind in self._functions:
                    await self._run_async_jobs()
                elif is_simple and job.kind in self._chunked:
                    await self._run_chunk()
                else:
                    await self._run_call()
        finally:
            held.files.discard(self.folder, lambda: self.process is not None and self.process.ending is None)

    async def _run_async_jobs(self) -> None:
        """Every job starts with clean context variables. A task for each would see to that, at many times the cost."""
        clean, self.until = copy_context(), time.monotonic() + _TURN_S
        while await self._watchdog.watch(self._run_while_clean(clean), clean.copy(), self):
            pass
        if not self.until:
            await self._settle([], [])
        if self._held.ready:
            # If a handler blocked the loop, the watchdog may have released these, which the worker has to see first.
            self._held.changed()
            await asyncio.sleep(0)

    async def _run_while_clean(self, clean: Context) -> bool:
        """Returns whether it ended because a job set a context variable."""
        held, running, clock, salt = self._held, self._watchdog.pulse.running, time.monotonic, self._salts.__next__
        functions, ready, meters, deliver = self._functions, held.ready, held.prefetch.meters, held.deliver
        now, room = clock(), held.result_room_bytes
        while ready:
            job, payload = ready[0]
            if not (function := functions.get(job.kind)) or job.after or (payload and payload[SALT_BYTES] == PARTS):
                break
            ready.popleft()
            self.job, self.started_at, running[0] = job, now, job.id
            try:
                value = await function(payload and unpack(payload, job.payload_hash))
            except BaseException as error:
                self._raise_if_stopped(error)
                self.job = None
                held.fail(job, Failure.of(error))
                break
            if self.is_retired:
                self._end_if_forked()
                break
            try:
                result = pack(value, salt(), may_block=False)
            except Exception:
                outcome = await in_thread(partial(outcome_of, value, self.folder))
                self.job = None
                await self._settle([(job, payload)], [outcome])
                break
            self.job = None
            deliver(job, result)
            now, meter = clock(), meters[job.kind]
            meter.new_jobs += 1
            meter.new_seconds += now - self.started_at
            room -= len(result)
            if now > self.until or room < 0:
                break
            try:
                if copy_context() != clean:
                    return True
            except Exception:
                # The new value cannot be compared, like an array.
                return True
        return False

    def _end_if_forked(self, error: BaseException | None = None) -> None:
        if self._is_in_forked_child:
            end_forked_child(error)

    def _raise_if_stopped(self, error: BaseException) -> None:
        self._end_if_forked(error)
        if self.is_retired or self.task.cancelling() or isinstance(error, GeneratorExit):
            raise asyncio.CancelledError from None

    async def _run_chunk(self) -> None:
        """Quick jobs go to the process many at a time, because a round trip costs more than they do."""
        held, ready, chunked = self._held, self._held.ready, self._chunked
        fair_share = -(-len(ready) // held.plan.concurrency)
        size = min(self._chunk_size, fair_share, 1 + _CHUNK_BYTES // (held.prefetch.payload_bytes + 1))
        chunk = self._chunk = []
        for _ in range(size):
            job, payload = ready[0]
            if job.kind not in chunked or job.after or (payload and payload[SALT_BYTES] == PARTS):
                break
            chunk.append(ready.popleft())
        kinds, size = {job.kind for job, _ in chunk}, len(chunk)
        self._collected, self._done_at_last_look, self.started_at = 0, None, time.monotonic()
        folder, until = os.fsencode(self.folder.path), self.started_at + _CHUNK_S
        order = Chunk(chunk, self.clock_offset_ms(), folder, until, held.result_room_bytes)
        outcomes = await self._ask_process(order, 1)
        done = self._collect()
        left, self._chunk = self._chunk[done:], []
        last = left[: len(outcomes)]
        if done and not last:
            for kind in kinds:
                held.prefetch.meters[kind].new_jobs += done
                held.prefetch.meters[kind].new_seconds += time.monotonic() - self.started_at
        self._chunk_size = min(max(self._chunk_size, 4 * done), MOST_JOBS) if done == size else done + 1
        held.put_back(left[len(last) :])
        await self._settle(last, outcomes[: len(last)])

    async def _ask_process(self, order: Order, at_once: int) -> list[Outcome]:
        """`at_once` is how many jobs the process runs together. There is no outcome if it died before it began."""
        assert self.process is not None
        try:
            return await self.process.run(order)
        except ProcessDied as death:
            self.is_retired = True
            died = Outcome(failure=Failure(f"the handler's process {death}."), is_shared=at_once > 1)
            return [died] * at_once if self.process.results.done[0] != NOT_STARTED else []

    async def _run_call(self) -> None:
        held, kind = self._held, self._held.ready[0][0].kind
        self._call[:] = held.batches.take(held.ready)
        self.started_at = time.monotonic()
        with rate.promising(len(self._call)) if (rate := held.rates.get(kind)) else nullcontext():
            await self._download()
            if rate:
                await rate.start(len(self._call))
        works, outcomes = list(self._call), list[Outcome]()
        if works and kind in self._callees:
            invocation = await in_thread(partial(Invocation, self._callees[kind], works, self.folder))
            if invocation.jobs:
                await self._watchdog.watch(self._invoke(invocation), copy_context(), self)
            outcomes = invocation.outcomes
        elif works:
            order = Call(works, self.clock_offset_ms(), os.fsencode(self.folder.path))
            if not (outcomes := await self._ask_process(order, len(works))):
                held.put_back(self._call)
        # Some may have been cancelled meanwhile.
        wanted = {job.id for job, _ in self._call}
        self._call.clear()
        kept = [at for at in range(len(outcomes)) if works[at][0].id in wanted]
        await self._settle([works[at] for at in kept], [outcomes[at] for at in kept])

    async def _download(self) -> None:
        self.is_downloading = True
        for work in list(self._call):
            if (failure := await self._held.files.fetch_for(work, self.folder)) and work in self._call:
                self._call.remove(work)
                self._held.fail(work[0], failure)
        self.is_downloading = False

    async def _invoke(self, invocation: Invocation) -> bool:
        self.job, self.batch = invocation.jobs[0], invocation.jobs
        self._watchdog.pulse.running[0] = self.job.id
        try:
            returned = await invocation.start()
            self._end_if_forked()
            await in_thread(partial(invocation.returned, returned))
        except BaseException as error:
            self._raise_if_stopped(error)
            invocation.raised(error)
        self.job, self.batch = None, ()
        return False

    async def _settle(self, works: Sequence[Work], outcomes: Sequence[Outcome]) -> None:
        """Answer for these jobs, and have the folder removed once their files are uploaded."""
        held, folder, uploads, suspects = self._held, self.folder, [], []
        for work, outcome in zip(works, outcomes, strict=True):
            job = work[0]
            if outcome.is_shared:
                suspects.append(work)
            elif outcome.failure is not None:
                held.fail(job, outcome.failure)
            elif outcome.files:
                uploads.append(upload := asyncio.create_task(held.files.upload(outcome)))
                held.deliver_after(job, outcome.result, asyncio.wait_for(upload, None))
            else:
                held.deliver(job, outcome.result)
        if done := sum(outcome.failure is None for outcome in outcomes):
            meter = held.prefetch.meters[works[0][0].kind]
            meter.new_jobs += done
            meter.new_seconds += time.monotonic() - self.started_at
        if suspects:
            held.batches.limit(suspects, -(-len(suspects) // 2))
            held.put_back(suspects)
        held.changed()
        if not self.is_retired and folder.path.exists():
            self.folder = held.files.new_folder()
            held.files.discard(folder, lambda: not all(upload.done() for upload in uploads))
        if uploads and has_foreign_files(outcomes, folder):
            await asyncio.wait(uploads)

    def _collect(self, done: int | None = None) -> int:
        """Deliver the results in the buffer, and return how many of the chunk's jobs are done."""
        assert self.process is not None
        results, deliver = self.process.results, self._held.deliver
        done = max(0, results.done[0] if done is None else done)
        memory, ends = results.memory, results.ends[: done + 1].tolist()
        for at in range(self._collected, done):
            deliver(self._chunk[at][0], memory[ends[at] : ends[at + 1]])
        self._collected = done
        return done

    # What the pool asks

    @property
    def running(self) -> Job | None:
        """For a batch, its first job."""
        if self._call:
            return self._call[0][0]
        return self.job or (self._chunk[self._collected][0] if self._collected < len(self._chunk) else None)

    @property
    def started(self) -> list[Job]:
        return [job for job, _ in self._call] or ([running] if (running := self.running) else [])

    @property
    def is_waiting(self) -> bool:
        """Whether its handler waits for other jobs."""
        return self._waits > 0 and self.running is not None

    def look(self) -> None:
        """Called now and then. If one job holds up a chunk, free the results before it and the jobs after it."""
        if self.process is None or not self.is_up:
            return
        if self.process.ending is not None:
            if self.running is None:
                self.retire()
        elif self._chunk and time.monotonic() > self.started_at + _CHUNK_S:
            # Waiting for a second look also makes sure that the process's writes have reached this processor.
            if (done := self.process.results.done[0]) == self._done_at_last_look:
                self._cut_chunk(done)
            self._done_at_last_look = done

    def _cut_chunk(self, done: int | None = None) -> None:
        after = self._collect(done) + 1
        behind, self._chunk = self._chunk[after:], self._chunk[:after]
        self._held.put_back(behind)

    def drop(self, lost: Sequence[Job]) -> list[Job]:
        """Forget those of these jobs that it is running, and return them. It retires unless others share their call."""
        # The same job may have been claimed again since, and then has another record.
        records = set(map(id, lost))
        if records.isdisjoint(map(id, self.started)):
            return []
        dropped, chunk = [job for job, _ in self._call if id(job) in records], self._chunk
        self._call[:] = [work for work in self._call if id(work[0]) not in records]
        if not self._call and (job := self.retire()) and not dropped:
            if id(job) in records:
                return [job]
            # The chunk had just moved on to another job.
            self._held.put_back([work for work in chunk if work[0] is job])
        return dropped

    def retire(self) -> Job | None:
        """Stop for good. Returns the job that was running, for the caller to give back."""
        self.is_retired = True
        self.task.cancel()
        for job, program in self.programs:
            if job is self.job and program.get_returncode() is None:
                kill_family(program.get_pid())
        if self.process is not None:
            self.process.stop()
            if self._chunk:
                self._cut_chunk()
        running, call = self.running, list(self._call)
        self.job, self._chunk, self._call[:] = None, [], []
        # Any job of the batch may be the one that hangs.
        self._held.batches.limit(call, 1)
        self._held.put_back(call[1:])
        return running
