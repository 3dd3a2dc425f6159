"""One queue in a sandbox, with scripted workers that take turns."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Final, TypeVar

from msgspec.structs import asdict

from piecework.client.market import AsyncMarket, connect_async
from piecework.protocol import instructions as op
from piecework.protocol.attachments import digest, pack, unpack
from piecework.protocol.due import due_for_job
from piecework.protocol.limits import DAY, MAX_ACTIVE, MAX_PAGE, MINUTE
from piecework.protocol.queries import GetBalance, GetLedger, ListJobs
from piecework.protocol.records import Job, Terms
from piecework.testing import Sandbox

T = TypeVar("T")

QUEUE: Final = "simulated"
KIND: Final = "work"
_TURN_MS: Final = 200
# Far more passes of the event loop than a request takes.
_QUIET_PASSES: Final = 60


def truth(number: int) -> int:
    return number * number + 1


@dataclass
class Player:
    """A worker. Where `answer` gives None, it gives the job back. `effort` counts the right answers that it gave."""

    market: AsyncMarket
    answer: Callable[[int], int | None] = truth
    jobs_per_turn: int = 4
    effort: int = 0


class Scene:
    """Everything runs on the engine's own event loop, and workers move only once it is quiet, so a seed repeats."""

    operator: AsyncMarket
    creator: AsyncMarket

    def __init__(self, box: Sandbox, terms: Terms, reward: int, seed: int, *, arbiters_rule: bool) -> None:
        self.box, self.terms, self.reward = box, terms, reward
        self.chance = Random(seed)
        self._arbiters_rule = arbiters_rule
        self._funds = 100_000 * (reward + terms.job_rent + terms.min_stake)
        self._clients: list[AsyncMarket] = []

    async def open(self) -> None:
        self.operator = await self._connect("operator")
        own_arbiter = {"arbiters": [self.operator.address], "arbiter_threshold": 1, "invite_only": False}
        await self.operator.send("create_queue", queue=QUEUE, **asdict(self.terms) | own_arbiter)
        self.creator = await self.member("creator")

    async def close(self) -> None:
        for client in self._clients:
            await client.close()

    async def _connect(self, name: str) -> AsyncMarket:
        self._clients.append(await connect_async(self.box.url, self.box.key(name)))
        return self._clients[-1]

    async def member(self, name: str) -> AsyncMarket:
        market = await self._connect(name)
        await self.operator.send("mint", to=market.address, amount=self._funds)
        return market

    async def worker(self, name: str, *, stakes: int = 2, **habits: Any) -> Player:
        """It stakes so many times the queue's minimum, and asks for work once, so that the market knows of it."""
        player = Player(await self.member(name), **habits)
        stake = stakes * self.terms.min_stake
        await player.market.send("register_worker", queue=QUEUE, stake=stake, max_active=MAX_ACTIVE)
        await self.turn(player)
        return player

    @property
    def options(self) -> dict[str, Any]:
        """For `post` and `map`."""
        timeout_ms = max(5 * MINUTE, self.terms.min_timeout_ms)
        return {"queue": QUEUE, "reward": self.creator.token.to_text(self.reward), "timeout": timeout_ms / 1000}

    async def post(self, creator: AsyncMarket, count: int) -> list[Any]:
        return await asyncio.gather(*[creator.post(KIND, number, **self.options) for number in range(count)])

    async def turn(self, player: Player) -> list[Job]:
        """Claim, and answer at once. Returns the jobs."""
        session = player.market.session
        claim = op.ClaimJob(queue=QUEUE, limit=player.jobs_per_turn)
        receipt = await session.connection.commit([claim])
        await self.answer(player, {job.id: unpack(receipt.payloads[job.id]) for job in receipt.jobs})
        return receipt.jobs

    async def answer(self, player: Player, payloads: dict[int, int]) -> None:
        answers, attachments = list[op.Instruction](), []
        for job, number in payloads.items():
            if (result := player.answer(number)) is None:
                answers.append(op.FailJob(job))
            else:
                player.effort += result == truth(number)
                attachments.append(pack(result))
                answers.append(op.SubmitResult(job, digest(attachments[-1])))
        if answers:
            await player.market.session.outbox.send(answers, attachments)

    async def beside(self, players: Sequence[Player], creating: Awaitable[T]) -> T:
        """Let the players take turns, in an order drawn each time, until the creator is done."""
        done = asyncio.ensure_future(creating)
        while not done.done():
            for player in self.chance.sample(players, len(players)):
                await self.until_quiet()
                await self.turn(player)
            self.box.advance(ms=_TURN_MS)
        return await done

    async def until_quiet(self) -> None:
        position = None
        while position != (position := self.creator.session.connection.position):
            for _ in range(_QUIET_PASSES):
                await asyncio.sleep(0)

    async def jobs(self) -> list[Job]:
        last = (await self.operator.read(GetLedger())).totals.last_job
        pages = [tuple(range(first, min(first + MAX_PAGE, last + 1))) for first in range(1, last + 1, MAX_PAGE)]
        return [job for ids in pages for job in (await self.operator.read(ListJobs(ids=ids))).jobs]

    async def settle(self) -> None:
        """The arbiters rule rightly on every second dispute, if on any. Then every review and arbitration runs out."""
        disputed = [job for job in await self.jobs() if job.state == "disputed"]
        for job in disputed[self.chance.randrange(2) :: 2] if self._arbiters_rule else ():
            evidence = await self.operator.job(job.id)
            is_right = await evidence.result() == truth(evidence.payload)
            await self.operator.send("resolve_dispute", job=job.id, worker_wins=is_right)
        self.box.advance(ms=max(self.terms.review_ms, self.terms.arbitration_ms) + DAY)
        await self.operator.send_all([due for job in await self.jobs() if (due := due_for_job(job, self.box.now))])

    async def gain(self, market: AsyncMarket) -> int:
        balance = await self.operator.read(GetBalance(market.address))
        return balance.account.wallet + balance.account.escrowed + balance.staked - self._funds

    async def profit(self, *players: Player) -> int:
        """What they have gained, less what their work cost them, which is taken to be half of its reward."""
        return sum([await self.gain(player.market) - player.effort * self.reward // 2 for player in players])
