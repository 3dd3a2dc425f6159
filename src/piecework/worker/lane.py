"""A lane runs one job at a time: an async handler itself, and a plain one in its child process."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Final

from piecework.protocol.attachments import pack, salts, unpack
from piecework.protocol.limits import MIB, SECOND
from piecework.protocol.records import Job
from piecework.worker.child import MOST_JOBS, NOT_TAKEN, Chunk, Failure
from piecework.worker.context import Spot, task_spot
from piecework.worker.desk import Desk, Work
from piecework.worker.guard import Marked
from piecework.worker.processes import Child, ChildDied

# How long a lane keeps the event loop, and a child its chunk.
_TURN_S: Final = 0.005
_CHUNK_S: Final = 0.02
_CHUNK_BYTES: Final = 4 * MIB


class Lane(Spot):
    def __init__(self, desk: Desk, code: bytes | None, running: "memoryview[int]") -> None:
        """`running` is where to write the id of the job whose async handler has the event loop."""
        super().__init__(desk.session.token)
        self._desk = desk
        self._running = running
        self._functions = desk.plan.functions(asynchronous=True)
        self._salts = salts()
        self.child = None if code is None else Child()
        self.is_up = self.is_retired = False
        self.started_at = 0.0
        self._chunk: list[Work] = []
        self._collected = 0
        self._done_at_last_look: int | None = None
        self._chunk_size = 1
        self.task = desk.spawn(self._serve(code))

    def clock_offset_ms(self) -> float:
        return time.time() * SECOND - self._desk.running_ms()

    async def _serve(self, code: bytes | None) -> None:
        if self.child is not None and code is not None:
            await self.child.load(code, self.token)
        self.is_up = True
        self._desk.changed()
        task_spot.set(self)
        await Marked(self._work(), self, self._running)

    async def _work(self) -> None:
        desk, loop = self._desk, asyncio.get_running_loop()
        while not self.is_retired:
            if not desk.has_work:
                desk.idle.append(woken := loop.create_future())
                await woken
            elif desk.ready[0][0].kind in self._functions:
                await self._take_a_turn(self._functions)
            else:
                await self._run_chunk()

    async def _take_a_turn(self, functions: dict[str, Callable[[Any], Any]]) -> None:
        desk, running, clock, salt = self._desk, self._running, time.monotonic, self._salts.__next__
        ready, meters, deliver = desk.ready, desk.pace.meters, desk.deliver
        now = clock()
        turn_ends = now + _TURN_S
        while ready and (function := functions.get(ready[0][0].kind)):
            job, payload = ready.popleft()
            self.job, self.started_at, running[0] = job, now, job.id
            try:
                result = pack(await function(payload and unpack(payload, job.payload_hash)), salt())
            except BaseException as error:
                if self.is_retired or self.task.cancelling() or isinstance(error, GeneratorExit):
                    raise asyncio.CancelledError from None
                self.job = None
                failure = Failure.of(error)
                desk.fail(job, failure.reason, failure.details)
                break
            if self.is_retired:
                return
            self.job = None
            deliver(job, result)
            now, meter = clock(), meters[job.kind]
            meter.new_jobs += 1
            meter.new_seconds += now - self.started_at
            if now > turn_ends:
                break
        if ready:
            await asyncio.sleep(0)

    async def _run_chunk(self) -> None:
        desk, ready = self._desk, self._desk.ready
        assert self.child is not None
        fair_share = -(-len(ready) // desk.plan.concurrency)
        size = min(self._chunk_size, fair_share, 1 + _CHUNK_BYTES // (desk.pace.payload_bytes + 1))
        chunk = self._chunk = []
        while len(chunk) < size and ready[0][0].kind not in self._functions:
            chunk.append(ready.popleft())
        kinds, size = {job.kind for job, _ in chunk}, len(chunk)
        self._collected, self._done_at_last_look, self.started_at = 0, None, time.monotonic()
        try:
            failure = await self.child.run(Chunk(chunk, self.started_at + _CHUNK_S, self.clock_offset_ms()))
        except ChildDied as death:
            self.is_retired = True
            taken = self.child.board.done[0] != NOT_TAKEN
            failure = Failure(f"the handler's process {death}.", "") if taken else None
        done = self._collect()
        left, self._chunk = self._chunk[done:], []
        if failure is not None and left:
            desk.fail(left.pop(0)[0], failure.reason, failure.details)
        elif done:
            for kind in kinds:
                desk.pace.meters[kind].new_jobs += done
                desk.pace.meters[kind].new_seconds += time.monotonic() - self.started_at
        self._chunk_size = min(max(self._chunk_size, 4 * done), MOST_JOBS) if done == size else done + 1
        desk.put_back(left)
        desk.changed()

    def _collect(self, done: int | None = None) -> int:
        """Deliver the results on the board, and return how many of the chunk's jobs are done."""
        assert self.child is not None
        board, deliver = self.child.board, self._desk.deliver
        done = max(0, board.done[0] if done is None else done)
        memory, ends = board.memory, board.ends[: done + 1].tolist()
        for at in range(self._collected, done):
            deliver(self._chunk[at][0], memory[ends[at] : ends[at + 1]])
        self._collected = done
        return done

    def jobs(self) -> list[Job]:
        """The job that is running, and then those behind it in the chunk."""
        return [self.job] if self.job else [job for job, _ in self._chunk[self._collected :]]

    def look(self) -> None:
        """Called now and then. If one job holds up a chunk, free the results before it and the jobs after it."""
        if self.child is None or not self.is_up:
            return
        if self.child.process.poll() is not None:
            # Something that it started may be keeping its line open.
            self.child.kill()
            if not self.jobs():
                self.retire()
        elif self._chunk and time.monotonic() > self.started_at + _CHUNK_S:
            # Waiting for a second look also makes sure that the child's writes have reached this processor.
            if (done := self.child.board.done[0]) == self._done_at_last_look:
                self._cut_chunk(done)
            self._done_at_last_look = done

    def _cut_chunk(self, done: int | None = None) -> None:
        after = self._collect(done) + 1
        behind, self._chunk = self._chunk[after:], self._chunk[:after]
        self._desk.put_back(behind)

    def retire(self) -> Job | None:
        """Stop for good. Returns the job that was running, for the caller to give back."""
        self.is_retired = True
        self.task.cancel()
        if self.child is not None:
            self.child.kill()
            if self._chunk:
                self._cut_chunk()
        running = self.jobs()
        self.job, self._chunk = None, []
        return running[0] if running else None
