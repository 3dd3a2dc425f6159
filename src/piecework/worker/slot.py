"""A slot runs one job at a time: an async handler itself, and a plain one in its process."""

import asyncio
import time
from contextvars import Context, copy_context
from typing import Final

from piecework.protocol.attachments import pack, salts, unpack
from piecework.protocol.limits import MIB, SECOND
from piecework.protocol.records import Job
from piecework.worker.context import JobContext, async_context
from piecework.worker.failures import Failure
from piecework.worker.held_jobs import HeldJobs, Work
from piecework.worker.processes.channel import MOST_JOBS, NOT_STARTED, Chunk, Deadline, DeadlineWanted, Message
from piecework.worker.processes.handler_process import HandlerProcess, ProcessDied, set_up_process
from piecework.worker.processes.launcher import Launcher
from piecework.worker.watchdog.watchdog import Watchdog

# How long a slot keeps the event loop, and a process its chunk.
_TURN_S: Final = 0.005
_CHUNK_S: Final = 0.02
_CHUNK_BYTES: Final = 4 * MIB


class Slot(JobContext):
    """One unit of `concurrency`. A slot whose handler has to be stopped is retired, and the pool makes a new one."""

    def __init__(self, held: HeldJobs, launcher: Launcher | None, watchdog: Watchdog) -> None:
        super().__init__(held.session.token)
        self._held, self._watchdog = held, watchdog
        self._functions = held.plan.functions(asynchronous=True)
        self._salts = salts()
        self.process: HandlerProcess | None = None
        self.is_up = self.is_retired = self.wants_deadline = False
        self.started_at = 0.0
        self._chunk: list[Work] = []
        self._collected = 0
        self._done_at_last_look: int | None = None
        self._chunk_size = 1
        self.task = held.background.start(self._work(launcher))

    def clock_offset_ms(self) -> float:
        return time.time() * SECOND - self._held.running_ms()

    def refresh(self) -> None:
        self.wants_deadline |= self.is_time_to_ask()

    def _on_message(self, message: Message) -> None:
        if isinstance(message, DeadlineWanted):
            self.wants_deadline = True

    def tell_deadline(self, job: Job) -> None:
        """An async handler needs no telling, since it reads the same record as the worker."""
        if self.process is not None and self._chunk:
            self.process.send(Deadline(job.id, job.due_ms, self.clock_offset_ms()))

    def _new_process(self, launcher: Launcher) -> HandlerProcess:
        self.process = HandlerProcess(launcher, self._on_message)
        return self.process

    async def _work(self, launcher: Launcher | None) -> None:
        held = self._held
        if launcher is not None:
            await set_up_process(launcher, self.token, lambda: self._new_process(launcher))
        self.is_up = True
        held.changed()
        async_context.set(self)
        while not self.is_retired:
            if not held.has_work:
                await held.more_work()
            elif held.ready[0][0].kind in self._functions:
                await self._run_async_jobs()
            else:
                await self._run_chunk()

    async def _run_async_jobs(self) -> None:
        """Every job starts with clean context variables. A task for each would see to that, at many times the cost."""
        clean, turn_ends = copy_context(), time.monotonic() + _TURN_S
        while await self._watchdog.watch(self._run_while_clean(clean, turn_ends), clean.copy(), self):
            pass
        if self._held.ready:
            await asyncio.sleep(0)

    async def _run_while_clean(self, clean: Context, turn_ends: float) -> bool:
        """Returns whether it ended because a job set a context variable."""
        held, running, clock, salt = self._held, self._watchdog.pulse.running, time.monotonic, self._salts.__next__
        functions, ready, meters, deliver = self._functions, held.ready, held.prefetch.meters, held.deliver
        now = clock()
        while ready and (function := functions.get(ready[0][0].kind)):
            job, payload = ready.popleft()
            self.job, self.started_at, running[0] = job, now, job.id
            try:
                result = pack(await function(payload and unpack(payload, job.payload_hash)), salt())
            except BaseException as error:
                if self.is_retired or self.task.cancelling() or isinstance(error, GeneratorExit):
                    raise asyncio.CancelledError from None
                self.job = None
                held.fail(job, Failure.of(error))
                break
            if self.is_retired:
                break
            self.job = None
            deliver(job, result)
            now, meter = clock(), meters[job.kind]
            meter.new_jobs += 1
            meter.new_seconds += now - self.started_at
            if now > turn_ends:
                break
            try:
                if copy_context() != clean:
                    return True
            except Exception:
                # The new value cannot be compared, like an array.
                return True
        return False

    async def _run_chunk(self) -> None:
        """Quick jobs go to the process many at a time, because a round trip costs more than they do."""
        held, ready = self._held, self._held.ready
        assert self.process is not None
        fair_share = -(-len(ready) // held.plan.concurrency)
        size = min(self._chunk_size, fair_share, 1 + _CHUNK_BYTES // (held.prefetch.payload_bytes + 1))
        chunk = self._chunk = []
        while len(chunk) < size and ready[0][0].kind not in self._functions:
            chunk.append(ready.popleft())
        kinds, size = {job.kind for job, _ in chunk}, len(chunk)
        self._collected, self._done_at_last_look, self.started_at = 0, None, time.monotonic()
        try:
            failure = await self.process.run(Chunk(chunk, self.started_at + _CHUNK_S, self.clock_offset_ms()))
        except ProcessDied as death:
            self.is_retired = True
            has_started = self.process.results.done[0] != NOT_STARTED
            failure = Failure(f"the handler's process {death}.") if has_started else None
        done = self._collect()
        left, self._chunk = self._chunk[done:], []
        if failure is not None and left:
            held.fail(left.pop(0)[0], failure)
        elif done:
            for kind in kinds:
                held.prefetch.meters[kind].new_jobs += done
                held.prefetch.meters[kind].new_seconds += time.monotonic() - self.started_at
        self._chunk_size = min(max(self._chunk_size, 4 * done), MOST_JOBS) if done == size else done + 1
        held.put_back(left)
        held.changed()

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

    @property
    def running(self) -> Job | None:
        return self.job or (self._chunk[self._collected][0] if self._collected < len(self._chunk) else None)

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

    def retire(self) -> Job | None:
        """Stop for good. Returns the job that was running, for the caller to give back."""
        self.is_retired = True
        self.task.cancel()
        if self.process is not None:
            self.process.stop()
            if self._chunk:
                self._cut_chunk()
        running, self.job, self._chunk = self.running, None, []
        return running
