"""What a client can ask of the engine, over HTTP or in process."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeVar

from piecework.engine import directory, running_jobs, slow_reads
from piecework.engine.access import Access, has_right, member_of
from piecework.engine.catalogue import Catalogue
from piecework.engine.engine import Engine
from piecework.engine.explain import explain_wait
from piecework.engine.fair_scheduler import FairScheduler
from piecework.engine.report import make_report
from piecework.engine.requests import STRANGERS
from piecework.engine.slow_reads import SlowReader
from piecework.engine.takers import count_takers
from piecework.engine.visibility import Viewer
from piecework.protocol import queries as q
from piecework.protocol import replies as r
from piecework.protocol.attachments import Role
from piecework.protocol.credentials import proven_key, token_holder
from piecework.protocol.delta import job_key, task_key, worker_key
from piecework.protocol.errors import Refused, Unavailable, no_such_queue
from piecework.protocol.keys import public_key
from piecework.protocol.limits import SECOND
from piecework.protocol.records import Account, Job, Task
from piecework.protocol.transactions import Envelope
from piecework.store.store import Store

T = TypeVar("T")
R = TypeVar("R", bound=r.Reply)

# An empty answer to one of these would hide a mistake in the queue's name.
_OF_A_QUEUE: Final = (q.Listing, q.ListKinds, q.ListPresence, q.ListWorkers, q.ListRuns, q.GetReport)


class Service:
    """Answers transactions and queries. `reader` is the key whose token a request carries, or None."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.slow = SlowReader(engine.store)
        self._scheduler = FairScheduler()
        self._catalogue = Catalogue(engine.market, engine.presence)
        self._market = engine.market
        self._writer = engine.writer
        self._loader = engine.writer.loader

    def authenticate(self, token: str | None) -> str | None:
        return None if token is None else token_holder(token, self._market.genesis.id, self.engine.clock.now_ms())

    def wait_for_turn(self, reader: str | None) -> Awaitable[None]:
        """Await this before work for `reader` that does not yield."""
        return self._scheduler.wait_for_turn(self.engine.share(reader))

    async def submit(self, envelope: Envelope, reader: str | None) -> r.Receipt:
        request, (outcomes, position) = await self.engine.submit(envelope, reader)
        claimed = [job for outcome in outcomes if outcome.jobs for job in outcome.jobs]
        if claimed:
            await self.wait_for_turn(reader)
        with self.engine.serving() as now_ms:
            receipt = r.Receipt(id=request.id, outcomes=outcomes, committed_at=position, head=self._writer.head())
            # Any member can copy a claim from the log, so it is the token and not the signer that decides who sees
            # the payloads.
            if member_of(self._market, reader, now_ms) != STRANGERS:
                if claimed:
                    receipt.jobs = self._loader.jobs(claimed)
                    self._attach(receipt, reader, ("payloads",))
                if envelope.records:
                    jobs, tasks = request.subjects(outcomes)
                    receipt.jobs += self._loader.jobs(jobs)
                    receipt.tasks = self._loader.tasks(tasks) if tasks else []
                    self._attach(receipt, reader, ())
        return self._stamp(receipt)

    async def read(self, query: q.Query[R], reader: str | None) -> R:
        if not query.open_to_all:
            query = self.access(reader).permitted(query)
        reply: R = await self._answer(query, reader)
        return self._stamp(reply)

    def access(self, reader: str | None) -> Access:
        """Ask again after any wait, since a key can be revoked meanwhile."""
        return Access(self._market, reader, self.engine.clock.now_ms(), is_public=self.engine.settings.public)

    def _stamp(self, reply: R) -> R:
        now_ms = self.engine.require_serving()
        reply.position, reply.now_ms, reply.outage_ms = self._writer.position, now_ms, self._market.totals.outage_ms
        return reply

    def _attach(self, records: r.Records, reader: str | None, roles: tuple[Role, ...]) -> None:
        """Take out what the reader may not see, and add the attachments that it may."""
        if records.jobs or records.tasks:
            if self.access(reader).is_removed:
                self._viewer(reader).hide_others(records)
            if reader is not None and roles:
                self._viewer(reader).attach(records, roles)

    def _viewer(self, reader: str | None) -> Viewer:
        assert reader is not None
        return Viewer(self._market, self._loader, reader)

    async def _answer(self, query: q.Query[Any], reader: str | None) -> Any:
        if self._market.node != self._writer.node.address and isinstance(query, q.GetHead | q.GetLog | q.GetLedger):
            # In the moment before this engine stops, a head that the replaced key signed would fail an audit.
            raise Unavailable("the node's key was replaced, and it is starting again with the new one.")
        if isinstance(query, _OF_A_QUEUE) and query.queue is not None and query.queue not in self._market.queues:
            raise no_such_queue(query.queue)
        match query:
            case q.GetChanges():
                return await self._changes(query, reader)
            case q.ListJobs() | q.ListTasks():
                return await self._listing(query, reader)
            case q.GetNews():
                return await running_jobs.read_news(self.engine, query, reader)
            case q.ListKinds():
                return await self._catalogue.listed(query, self.engine.require_serving())
            case q.GetHistory():
                if (access := self.access(reader)).is_removed and query.address is None:
                    with self.engine.serving():
                        if not any(map(self._viewer(reader).is_concerned_in, self._even_closed(query))):
                            raise access.not_its_own()
                return await self._search(reader, lambda store: slow_reads.history(store, query))
            case q.ListEvents():
                return await self._search(reader, lambda store: slow_reads.latest_events(store, query))
            case q.GetReport():
                return await self._search(reader, lambda store: make_report(store, query))
            case q.GetLog():
                head = self._writer.head()
                entries = await self._search(
                    reader, lambda store: store.log.page(query.after, query.limit), in_tables=False
                )
                return r.LogPage(entries=[entry for entry in entries if entry.position <= head.position], head=head)
        with self.engine.serving() as now_ms:
            return self._from_memory(query, reader, now_ms)

    def _from_memory(self, query: q.Query[Any], reader: str | None, now_ms: int) -> r.Reply:
        engine, market = self.engine, self._market
        account = member_of(market, reader, now_ms)
        match query:
            case q.GetMarket():
                return self._market_info(proven_key(query.proof) if query.proof else reader, now_ms)
            case q.GetFate():
                return self._fate(query)
            case q.GetHead(position=position):
                if position is not None and position > self._writer.position:
                    # Signing a head below one that the client has seen would look like a roll-back. A deposed writer
                    # fails here instead.
                    self.engine.persist_time()
                if position is None or position >= self._writer.position:
                    return r.SignedHead(head=self._writer.head())
                hash = self.engine.store.log.hash_at(position)
                if hash is None:
                    raise Refused("not_found", f"entry {position} is missing from the log. Run: piecework audit")
                return r.SignedHead(head=self._writer.sign_head(position, hash))
            case q.GetBalance():
                return self._balance(query.address)
            case q.ListQueues():
                return r.Queues(
                    queues=[market.queues[name] for name in sorted(market.queues) if query.name in (None, name)]
                )
            case q.ListWorkers():
                return self._workers(query)
            case q.CountTakers():
                return count_takers(market, engine.waiting, engine.presence, query, account, now_ms)
            case q.SendHeartbeat():
                return running_jobs.take_heartbeat(engine, query, reader or "", account, now_ms)
            case q.ListPresence():
                seen = engine.presence.seen(query.queue, query.address, now_ms)
                return r.Presence(workers=list(seen), since_ms=engine.presence.since_ms)
            case q.ReportRun():
                engine.runs.note(account, query, now_ms)
                return r.Reply()
            case q.ListRuns():
                sees_words = has_right(market, reader or "", "read", "review")
                return r.Runs(runs=engine.runs.listed(query, account if sees_words else None, now_ms))
            case q.ListMembers():
                return directory.members(market, query)
            case q.ListGrants():
                return r.Grants(grants=market.grants.of(query.account or account))
            case q.ListSchedules():
                return directory.schedules(market, engine.schedules, query, now_ms)
            case q.ExplainWait():
                return explain_wait(market, engine.presence, self._work(query.job, query.task), now_ms)
        assert isinstance(query, q.GetLedger)
        return r.Ledger(
            totals=market.totals,
            accounts=list(market.accounts.values()),
            queues=list(market.queues.values()),
            workers=list(market.workers.values()),
            head=self._writer.head(),
        )

    def _market_info(self, key: str | None, now_ms: int) -> r.MarketInfo:
        market = self._market
        return r.MarketInfo(
            genesis=market.genesis,
            public=self.engine.settings.public,
            operator=market.operator,
            node=market.node,
            identity=None if key is None else directory.identity(market, key, now_ms),
        )

    def _work(self, job: int | None, task: int | None) -> Job | Task:
        found = self._loader.tasks([task]) if task is not None else self._loader.jobs([job or 0])
        if not found:
            name = f"job {job}" if task is None else f"task {task}"
            raise Refused("not_found", f"there is no {name}: it was closed, or never made.")
        return found[0]

    def _even_closed(self, query: q.GetHistory) -> list[Job] | list[Task]:
        if query.task is not None:
            return self._loader.with_closed_tasks([query.task])[0]
        return self._loader.with_closed_jobs([query.job or 0])[0]

    def _fate(self, query: q.GetFate) -> r.Fate:
        # An expiry of 0 is that of a lasting transaction, which can always still commit.
        expires_ms = query.expires_ms or float("inf")
        settled = expires_ms < self.engine.clock.now_ms() and expires_ms < self.engine.persist_time()
        if decision := self._writer.committed.find(bytes.fromhex(query.id), may_have_expired=True):
            return r.Fate(status="committed", committed_at=decision.position, outcomes=decision.outcomes)
        return r.Fate(status="never" if settled else "pending")

    def _balance(self, address: str) -> r.Balance:
        public_key(address)
        market = self._market
        workers = [worker for name in market.queues if (worker := market.workers.get(worker_key(name, address)))]
        return r.Balance(
            account=market.accounts.get(address) or Account(address),
            staked=sum(worker.stake for worker in workers),
            workers=workers,
            disputes_to_rule=sum(
                queue.jobs["disputed"] for queue in market.queues.values() if address in queue.terms.arbiters
            ),
            blocked=sorted(market.blocked.get(address, ())),
        )

    def _workers(self, query: q.ListWorkers) -> r.Workers:
        keys = sorted(
            key
            for key, worker in self._market.workers.items()
            if key > query.after and query.queue in (None, worker.queue) and query.address in (None, worker.address)
        )
        page = keys[: query.limit]
        more = len(keys) > len(page)
        return r.Workers(workers=[self._market.workers[key] for key in page], next=page[-1] if more else None)

    async def _search(self, reader: str | None, read: Callable[[Store], T], *, in_tables: bool = True) -> T:
        """Each key searches one at a time, so a key with many searches delays another's by one at most."""
        async with self._scheduler.lock(self.engine.share(reader)):
            if in_tables:
                await self.catch_up()
            found = await self.slow.run(read)
            await self.wait_for_turn(reader)
            self.access(reader)
            return found

    async def catch_up(self) -> None:
        """Wait until the tables have everything that has been committed."""
        checkpointer, target = self._writer.checkpointer, self._writer.position
        while True:
            with self.engine.serving():
                if (checkpointer.first_unwritten or target + 1) > target:
                    # A record that changed again meanwhile is written only with its later commit, so write those too.
                    checkpointer.write_all()
                    return
                checkpointer.write_slice(lag_s=0)
            await asyncio.sleep(0)

    async def _listing(self, query: q.ListJobs | q.ListTasks, reader: str | None) -> r.Records:
        records, ids = r.Records(), list(dict.fromkeys(query.ids))
        searching = not (query.ids or query.keys)
        if searching:
            ids = await self._search(reader, lambda store: slow_reads.listed_ids(store, query))
            records.next = ids[-1] if len(ids) == query.limit else None
        with self.engine.serving():
            if query.keys:
                if query.queue is None or query.creator is None:
                    raise Refused("invalid", "keys go with queue and creator.")
                key_of = job_key if isinstance(query, q.ListJobs) else task_key
                ids += self._loader.keyed([key_of(query.queue, query.creator, key) for key in query.keys])
            # A record can have moved on since the search.
            if isinstance(query, q.ListJobs):
                jobs, closed = self._loader.with_closed_jobs(ids) if query.closed else (self._loader.jobs(ids), ())
                jobs = [job for job in jobs if query.worker in (None, job.worker)]
                records.jobs = [job for job in jobs if not query.states or job.state in query.states]
                records.closed_jobs = [job.id for job in records.jobs if job.id in closed]
            else:
                tasks, closed = self._loader.with_closed_tasks(ids) if query.closed else (self._loader.tasks(ids), ())
                records.tasks = [task for task in tasks if not query.states or task.state in query.states]
                records.closed_tasks = [task.id for task in records.tasks if task.id in closed]
            self._attach(records, reader, query.include)
        return records

    async def _changes(self, query: q.GetChanges, reader: str | None) -> r.Changes:
        after, until = query.after, time.monotonic() + query.wait_ms / SECOND
        if after > self._writer.position:
            # Another node may have taken over and written that entry. If so, this fails and the client looks for it.
            self.engine.persist_time()
            raise Refused("invalid", f"the log ends at {self._writer.position}, before position {after}.")
        while True:
            with self.engine.serving():
                access = self.access(reader)
                after, jobs, tasks, gone_jobs, gone_tasks = self._writer.feed.page(query, after)
                left_s = until - time.monotonic()
                if jobs or tasks or gone_jobs or gone_tasks or left_s <= 0 or after < self._writer.position:
                    changes = r.Changes(through=after, tasks=tasks, gone_jobs=gone_jobs, gone_tasks=gone_tasks)
                    # A completed job's attachments were sent while it was live, and can be large.
                    changes.jobs = [job for job in jobs if job.state != "completed"]
                    self._attach(changes, reader, query.include)
                    changes.jobs = jobs
                    if access.is_removed:
                        self._viewer(reader).hide_others(changes)
                    return changes
            after = await self._writer.feed.wait(query, left_s)
            await self.wait_for_turn(reader)
