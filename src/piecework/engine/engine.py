"""The market's one writer: takes what has arrived, applies it, commits it as one entry, and only then answers.

A step runs from start to end without yielding, database included. So whatever else runs on the event loop sees only
what is on disk, with no lock, and what arrives during a commit makes up the next one.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from msgspec import Struct

from piecework import rules
from piecework.engine.access import member_of
from piecework.engine.clock import Clock
from piecework.engine.commit import Commit
from piecework.engine.crank import Crank
from piecework.engine.founding import Founding
from piecework.engine.lease_renewal import LeaseRenewal
from piecework.engine.log_allowance import LogAllowance
from piecework.engine.news import NewsBoard
from piecework.engine.node_key import NodeKeyReplaced
from piecework.engine.outages import COMEBACK_MS, TICK_MS, Outages
from piecework.engine.presence import Presence
from piecework.engine.recovery import recover
from piecework.engine.requests import STRANGERS, Backlog, Decision, Request
from piecework.engine.runs import Runs
from piecework.engine.samples import Samples
from piecework.engine.schedules import Schedules, check_new_schedules
from piecework.engine.silence import Silence
from piecework.engine.snapshot import log_snapshot_if_rules_changed
from piecework.engine.waiting import Waiter, WaitingClaims
from piecework.engine.writer import Writer
from piecework.protocol.errors import Refused, Unavailable
from piecework.protocol.instructions import ClaimJob, CreateSchedule, Grant, RemoveMember, Revoke, RotateKey
from piecework.protocol.keys import Key
from piecework.protocol.limits import MAX_LIFETIME_MS, MAX_REQUEST_BYTES, MIB, SECOND
from piecework.protocol.records import Genesis
from piecework.protocol.transactions import Envelope, Outcome, open_message
from piecework.store.database import StoreError
from piecework.store.store import Store

_ENTRY_INSTRUCTIONS: Final = 2000
_ENTRY_MESSAGE_BYTES: Final = MIB
# The pause between slices of the checkpoint. Reading a request takes several passes of the event loop, and without a
# pause it would wait for a slice in each.
_SLICE_GAP_S: Final = 0.002
_TIMER_PRECISION_S: Final = 0.001
# Time enough to tell the operator that the node's key was replaced, even if this node does not have the new one.
_LAST_REPLIES_S: Final = 0.25
_CHANGES_KEYS: Final = (Grant, Revoke, RotateKey)

Observer = Callable[[Commit], None]
Answers = list[tuple[Request, Decision | Refused]]


@dataclass(frozen=True)
class Settings:
    # Where clients reach this node, for standbys to pass on.
    url: str = ""
    # Whether keys that are not members may read records and the log.
    public: bool = False
    # For the test kit: nothing is sent by the node itself, and a hash may come without its attachment.
    sandbox: bool = False


class Engine:
    """Serves a loaded market until something fails. It is never reused: the node then loads a new one."""

    def __init__(self, store: Store, genesis: Genesis, node: Key, clock: Clock, settings: Settings) -> None:
        """Load the market. This blocks, needs the lease, and may run on any thread."""
        self.store = store
        self.clock = clock
        self.settings = settings
        self._renewal = LeaseRenewal(store, clock, settings.url)
        with self._renewal.renewing_in_background():
            self.market, unwritten = recover(store, genesis)
            self.writer = Writer(store, self.market, unwritten, node)
            log_snapshot_if_rules_changed(store, self.market, self.writer, clock)
            self.samples = Samples(store, self.market)
            self.runs = Runs(store.database)
            self.schedules = Schedules(self.market)
            self.silence = Silence(self.market)
            crank = Crank(self.market, self.silence)
        self._closings = self.writer.checkpointer.closings
        self._crank = None if settings.sandbox else crank
        self.outages = Outages(self.market, clock, crank)
        self.backlog = Backlog()
        self.waiting = WaitingClaims()
        self.presence = Presence(self.market, clock.now_ms())
        self.news = NewsBoard()
        self.allowance = LogAllowance(self.market)
        # The vault's witnesses. What they relay has to be logged whatever its signer's allowance, or the vault freezes.
        self.witnesses: Collection[str] = ()
        self._requests: dict[bytes, Request] = {}
        # Why no transaction is taken any more, once the market's vault has frozen.
        self.ended: str | None = None
        self._next_step: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0
        self._slice_put_off = False

    def start(self, observers: Sequence[Observer], founding: Founding | None) -> None:
        """Begin to serve. `founding` is given if the market is new."""
        self._loop = asyncio.get_running_loop()
        self._observers = observers
        # Its result is the failure that stopped the engine, or None.
        self.stopped: asyncio.Future[BaseException | None] = self._loop.create_future()
        if founding is not None and founding.instructions:
            self.market.advance(self.clock.now_ms())
            for outcome in self.writer.apply_own(founding.instructions, founding.operator):
                outcome.accepted()
        self._step()

    def stop(self, cause: BaseException | None = None) -> None:
        """Stop for good. Memory may be ahead of the disk, so the market has to be loaded again."""
        if self.stopped.done():
            return
        self.stopped.set_result(cause)
        for wake_up in (self._next_step, self._timer):
            if wake_up is not None:
                wake_up.cancel()
        for request in list(self._requests.values()):
            self.waiting.remove(request)
            self._answer(request, Unavailable("the market's writer stopped before it could answer."))
        self.writer.feed.close()
        self.news.close()
        if cause is None:
            with suppress(StoreError):
                self.runs.save()

    def require_serving(self) -> int:
        """Returns the time, or raises `Unavailable`."""
        now_ms = self.clock.now_ms()
        if now_ms >= self._renewal.next_ms + SECOND:
            # This node has stalled, and another may have taken over. If so, the step's renewal fails and stops it.
            self._step()
        if self.stopped.done():
            raise Unavailable("the market's writer has stopped, and is starting again.")
        return now_ms

    def serving(self) -> "_Serving":
        """Wrap all use of memory or the database outside a step in this. Gives the time, or raises `Unavailable`."""
        return _Serving(self)

    def party(self, key: str | None) -> str:
        """The member that a key acts for, or `STRANGERS`."""
        return member_of(self.market, key)

    def share(self, key: str | None) -> str:
        """Whose fair share of the server a request counts against.

        All of an account's granted keys have one together, and its own key another, so that it can always revoke them.
        """
        party = self.party(key)
        return f"keys of {party}" if party != STRANGERS and key in self.market.grants else party

    async def submit(self, envelope: Envelope, sender: str | None = None) -> tuple[Request, Decision]:
        """The transaction and its outcomes, once they are on disk. `sender` is whose token came with it."""
        message = open_message(envelope.message, envelope.signature, self.market.genesis.id)
        request = Request(envelope, message, self.share(message.signer))
        if envelope.attachments:
            await request.check_attachments()
        with self.serving() as now_ms:
            # Any member can send again what is in the log, so that must not use up its signer's room in the backlog.
            expired = message.expires_ms < now_ms
            if decision := self.writer.committed.find(request.id, may_have_expired=expired):
                return request, decision
            request = self._admit(request, now_ms)
            request.is_relayed |= message.lasts and sender in self.witnesses
        answer: asyncio.Future[Decision] = self._loop.create_future()
        request.senders.add(answer)
        try:
            return request, await answer
        finally:
            request.senders.discard(answer)
            if not request.senders and self.waiting.remove(request):
                del self._requests[request.id]

    def _admit(self, request: Request, now_ms: int) -> Request:
        if (first := self._requests.get(request.id)) is not None:
            if not request.may_wait:
                self._stop_waiting(first)
            return first
        if self.ended is not None:
            raise Refused("not_allowed", self.ended)
        message = request.message
        if message.expires_ms > now_ms + MAX_LIFETIME_MS:
            raise Refused("invalid", f"a transaction expires within 5 minutes of the market's time, which is {now_ms}.")
        self.backlog.require_room(request.party)
        if request.may_wait:
            self.waiting.require_room(self.party(message.signer))
        self._requests[request.id] = request
        self.backlog.add(request)
        self._step_soon()
        return request

    def _stop_waiting(self, request: Request) -> None:
        request.may_wait = False
        if self.waiting.remove(request):
            self.backlog.add(request)
            self._step_soon()

    def _end_wait(self, waiter: Waiter) -> None:
        if self.presence.has_gone_silent(waiter.account, waiter.claim, self.clock.now_ms()):
            # Applied now, the claim could take a job. A worker that is there after all sends it again.
            self.waiting.remove(waiter.request)
            self._answer(waiter.request, Refused("busy", "this claim's holder has missed a heartbeat. Send it again."))
        else:
            self._stop_waiting(waiter.request)

    def retry_waiting_claims(self, account: str, holder: str) -> None:
        self.waiting.try_again(account, holder)
        self._step_soon()

    def persist_time(self) -> int:
        """Put the time on disk and return it. After this no writer can take a transaction that has expired by now."""
        self._step()
        with self.serving():
            self._renewal.renew()
        return self._renewal.alive_ms

    def _step_soon(self) -> None:
        if self._next_step is None:
            self._next_step = self._loop.call_soon(self._step)

    def _step_within(self, delay_s: float) -> None:
        """A timer that is set for earlier stays, since one needless step costs less than a new timer in every step."""
        at = self._loop.time() + delay_s
        if self._timer is not None:
            if self._timer_at <= at + _TIMER_PRECISION_S:
                return
            self._timer.cancel()
        self._timer, self._timer_at = self._loop.call_later(delay_s, self._on_timer), at

    def _on_timer(self) -> None:
        self._timer = None
        self._step()

    def _step(self) -> None:
        if self.stopped.done():
            return
        if self._next_step is not None:
            self._next_step.cancel()
            self._next_step = None
        try:
            self._do_upkeep(has_answers=self._commit_what_has_arrived())
        except Exception as error:
            self.stop(error)

    def _commit_what_has_arrived(self) -> bool:
        """Returns whether anybody was answered."""
        market, writer = self.market, self.writer
        market.advance(self.clock.now_ms())
        answers: Answers = []
        requests = self._take_requests(answers)
        crank_lag_ms = self._run_crank()
        closes = self._closings.take() if self._crank is not None else []
        with writer.loader.preload(requests, closes):
            # A job that has just reopened goes to those who have waited, and not to a claim that was timed for it.
            self._serve_waiting_claims(answers)
            for request in requests:
                self._apply(request, answers)
            self._serve_waiting_claims(answers)
            if market.totals.rotations:
                self._check_node_key()
            if closes and self._crank is not None and (closes := self._closings.allowed(closes)):
                writer.apply_own(closes)
            commit = writer.commit()
        self._renewal.alive_ms = market.now_ms
        if commit is None and any(isinstance(answer, Refused) and answer.code == "expired" for _, answer in answers):
            # "Expired" promises that it will never commit, even under a writer whose clock is behind.
            self._renewal.renew()
        # The waiting claims come last in the entry, and their workers are idle, so they are answered first.
        for request, answer in reversed(answers):
            self._answer(request, answer)
        if commit is not None:
            commit.crank_lag_ms = crank_lag_ms
            if self._crank is not None:
                self._crank.note(commit)
            self.samples.note(commit)
            self.news.note(commit)
            self.schedules.note(commit)
            for observer in self._observers:
                observer(commit)
        return bool(answers)

    def _check_node_key(self) -> None:
        """The rules refuse all that a replaced key signs, so the crank stops at once, and the engine soon after."""
        if self._crank is not None and self.market.node != self.writer.node.address:
            self._crank = None
            cause = NodeKeyReplaced(f"the node's key was replaced by {self.market.node}. Starting again with it.")
            self._loop.call_later(_LAST_REPLIES_S, self.stop, cause)

    def _take_requests(self, answers: Answers) -> list[Request]:
        requests: list[Request] = []
        instructions = size = logged = 0
        while (
            self.backlog
            and instructions < _ENTRY_INSTRUCTIONS
            and size < MAX_REQUEST_BYTES
            and logged < _ENTRY_MESSAGE_BYTES
        ):
            request = self.backlog.take()
            instructions += len(request.message.instructions)
            logged += len(request.envelope.message)
            try:
                if request.message.expires_ms < self.market.now_ms and not request.message.lasts:
                    raise Refused("expired", "this transaction has expired and was never committed. Sign it again.")
                self.writer.open(request, needs_attachments=not self.settings.sandbox)
                if any(declared is CreateSchedule for declared, _ in request.groups):
                    # Finding that a cron has no tick is slow, so one step does it for one transaction at most.
                    instructions = _ENTRY_INSTRUCTIONS
                    check_new_schedules(request, self.market.now_ms)
            except Refused as refusal:
                answers.append((request, refusal))
            else:
                requests.append(request)
            size += request.size
        return requests

    def _run_crank(self) -> int | None:
        if self._crank is None:
            return None
        if resume := self.outages.resume_after(self.market.now_ms - self._renewal.alive_ms):
            self.writer.apply_own([resume])
        self.silence.advance(self.outages.listening_ms, COMEBACK_MS)
        due, lag_ms = self._crank.take()
        if due:
            self.writer.apply_own(due)
        for more in (self.silence, self.schedules):
            if due := more.take():
                self.writer.apply_own(due)
        return lag_ms

    def _apply(self, request: Request, answers: Answers) -> None:
        signer, claim = request.message.signer, request.waiting_claim
        if claim is not None and not request.senders:
            # Its worker has gone, and would be slashed for jobs that it never heard of.
            del self._requests[request.id]
            return
        if not self.allowance.admits(request):
            answers.append((request, self.allowance.turn_away(request)))
            return
        account = self.party(signer)
        outcomes = rules.apply(self.market, signer, request.orders)
        if account != STRANGERS:
            self._note_orders(account, request)
        if claim is not None and outcomes[0].jobs == []:
            wait_ms = min(request.envelope.wait_ms, request.message.expires_ms + 5 - self.market.now_ms)
            waiter = Waiter(request, claim, account)
            self.waiting.add(waiter, self._loop.call_later(wait_ms / SECOND, self._end_wait, waiter))
        else:
            answers.append((request, self._decide(account, request, outcomes)))

    def _note_orders(self, account: str, request: Request) -> None:
        # A claim is applied again when its wait ends, which is no sign of life from one that owes heartbeats.
        has_waited = bool(request.envelope.wait_ms) and not request.may_wait
        for declared, group in request.groups:
            if declared is ClaimJob:
                for claim in group:
                    if not (has_waited and claim.heartbeats):
                        self.presence.note_claim(account, request.message.signer, claim)
                        self.silence.hear(account, claim.holder, request.message.signer)
            elif declared in _CHANGES_KEYS:
                # Trying the account's waiting claims again refuses those whose keys may no longer work.
                self.market.admitted.add(account)
            elif declared is RemoveMember and account == self.market.genesis.operator:
                self.market.admitted.update(order.member for order in group)

    def _decide(self, account: str, request: Request, outcomes: list[Outcome]) -> Decision:
        """Log an applied transaction, unless it is a stranger's and did nothing."""
        if account == STRANGERS and all(outcome.code is not None for outcome in outcomes):
            return Decision(outcomes, None)
        self.allowance.charge(request, outcomes)
        position = self.writer.include(request.envelope, request.id, request.message.expires_ms, outcomes)
        return Decision(outcomes, position)

    def _serve_waiting_claims(self, answers: Answers) -> None:
        market = self.market
        for request, claim, account in self.waiting.to_try(market):
            if request.message.expires_ms < market.now_ms:
                continue
            if self.presence.has_gone_silent(account, claim, market.now_ms):
                continue
            if not self.allowance.admits(request):
                self._stop_waiting(request)
                continue
            outcomes = rules.apply(market, request.message.signer, request.orders)
            if outcomes[0].jobs != []:
                self.waiting.remove(request)
                answers.append((request, self._decide(self.party(request.message.signer), request, outcomes)))

    def _answer(self, request: Request, answer: Decision | Exception) -> None:
        del self._requests[request.id]
        for sender in request.senders:
            if sender.done():
                continue
            if isinstance(answer, Exception):
                sender.set_exception(answer)
            else:
                sender.set_result(answer)

    def _do_upkeep(self, *, has_answers: bool) -> None:
        """Renew the lease, write a slice of the checkpoint, and arrange the next step."""
        checkpointer = self.writer.checkpointer
        self._renewal.renew_if_due()
        self.runs.save_if_due(self.market.now_ms)
        # Replies are sent only after this step returns, so put off the checkpoint to let them out. Only once in a row,
        # or steady load would starve it.
        self._slice_put_off = has_answers and not self._slice_put_off and checkpointer.seconds_until_due() <= 0
        if not self._slice_put_off:
            self.writer.write_due_slice()
        next_ms = min(self._renewal.next_ms, self.market.book.next_release_ms or float("inf"))
        if self._crank is not None:
            due_ms = min(self._crank.next_ms(), self.schedules.next_ms(), self._closings.next_ms())
            next_ms = min(next_ms, due_ms, self.market.now_ms + TICK_MS)
        delay_s = min((next_ms - self.clock.now_ms()) / SECOND, max(checkpointer.seconds_until_due(), _SLICE_GAP_S))
        if self.backlog or delay_s <= 0:
            self._step_soon()
        else:
            self._step_within(delay_s)


class _Serving(Struct):
    """Every request passes through this, and `contextmanager` would take several times as long."""

    engine: Engine

    def __enter__(self) -> int:
        return self.engine.require_serving()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, StoreError):
            self.engine.stop(error)
            raise Unavailable("the market's database failed, and its writer is starting again.") from error
