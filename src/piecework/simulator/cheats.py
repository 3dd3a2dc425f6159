"""The cheats. Each is played twice on the same seed: as it is, and with the cheater behaving honestly."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import Any, Final, NamedTuple

from piecework.client.errors import NoAgreement, RunStopped, WrongResults
from piecework.protocol.errors import Refused
from piecework.protocol.instructions import CancelJob, PlaceBid
from piecework.protocol.limits import MAX_INSTRUCTIONS
from piecework.simulator.scene import KIND, QUEUE, Player, Scene, truth
from piecework.worker.worker import Worker

_ROWS: Final = 1000
_JOBS: Final = 200
_AUCTIONS: Final = 10
_BAD_PAYLOADS: Final = 40
_HONEST_START: Final = 50
_JUNK_TRANSACTIONS: Final = 600
_PATIENCE_S: Final = 5


class Played(NamedTuple):
    """The cheater's profit in base units, and the harm to others, in the words of its cheat."""

    profit: int
    harm: int
    # Wrong results that a run handed over, and corrected once it had caught their worker.
    corrected: int = 0


class Cheat(NamedTuple):
    name: str
    harm: str
    play: Callable[[Scene, bool], Awaitable[Played]]
    accounts: int = 1
    # Whether chance plays a part, so that it takes several seeds.
    varies: bool = False


async def _in_a_map(scene: Scene, cheater: Player) -> Played:
    """Beside three honest workers. The harm is the rows that end wrong or missing, with no word to the creator."""
    players = [cheater, *[await scene.worker(f"honest {number}") for number in range(3)]]
    right, corrected = set[int](), set[int]()

    async def run() -> int:
        try:
            async for job in scene.creator.map(KIND, range(_ROWS), **scene.options):
                if job.state == "completed" and await job.result() == truth(job.payload):
                    right.add(job.id)
        except WrongResults as named:
            corrected.update(named.corrections)
        except RunStopped:
            pass
        return _ROWS - len(right) - len(corrected)

    harm = await scene.beside(players, run())
    await scene.settle()
    return Played(await scene.profit(cheater), harm, len(corrected))


async def _answers_at_once(scene: Scene, cheats: bool) -> Played:
    habits = {"answer": lambda _: 0, "jobs_per_turn": MAX_INSTRUCTIONS} if cheats else {}
    return await _in_a_map(scene, await scene.worker("cheater", stakes=2, **habits))


def _after_an_honest_start(share: float) -> Callable[[Scene, bool], Awaitable[Played]]:
    async def play(scene: Scene, cheats: bool) -> Played:
        done = count()

        def answer(number: int) -> int:
            return 0 if next(done) >= _HONEST_START and cheats and scene.chance.random() < share else truth(number)

        return await _in_a_map(scene, await scene.worker("cheater", answer=answer))

    return play


async def _gives_back(scene: Scene, cheats: bool) -> Played:
    habits = {"answer": lambda _: None, "jobs_per_turn": MAX_INSTRUCTIONS} if cheats else {}
    return await _in_a_map(scene, await scene.worker("cheater", stakes=2, **habits))


async def _lies_on_posted_jobs(scene: Scene, cheats: bool) -> Played:
    """It has the smallest stake, and has answered every job before the creator looks and disputes."""
    cheater = await scene.worker("cheater", stakes=1, answer=(lambda _: 0) if cheats else truth)
    await _dispute_after(scene, cheater, cheats)
    return Played(await scene.profit(cheater), max(0, await scene.gain(cheater.market)) // scene.reward * cheats)


async def _disputes_good_work(scene: Scene, cheats: bool) -> Played:
    """It waits until it has every result, so that the worker has no warning."""
    worker = await scene.worker("honest")
    await _dispute_after(scene, worker, cheats)
    return Played(await scene.gain(scene.creator), max(0, _JOBS - await scene.gain(worker.market) // scene.reward))


async def _dispute_after(scene: Scene, worker: Player, disputes: bool) -> None:
    jobs = await scene.post(scene.creator, _JOBS)
    while await scene.turn(worker):
        continue
    await asyncio.gather(*[job.dispute() if disputes else job.approve() for job in jobs])
    await scene.settle()


async def _sends_bad_payloads(scene: Scene, cheats: bool) -> Played:
    """This takes a real worker, since it is the worker's own pause that could hold others up."""
    await scene.member("shared")
    victim, failures = await scene.member("victim"), asyncio.Semaphore(0)
    worker = Worker(queue=QUEUE, url=scene.box.url, key=scene.box.key("shared"))

    # With `int` as its type, a bad payload would be rejected, and the handler would never fail.
    @worker.handler(KIND)
    async def work(number: Any) -> int:
        failures.release()
        return truth(number)

    working = asyncio.create_task(worker.run_async())
    await asyncio.gather(*[scene.creator.post(KIND, "bad", **scene.options) for _ in range(_BAD_PAYLOADS * cheats)])
    for _ in range(5 * cheats):
        await failures.acquire()
    await scene.until_quiet()
    (job,), waiting = await scene.post(victim, 1), 1
    with suppress(TimeoutError):
        await job.result(timeout=_PATIENCE_S)
        waiting = 0
    worker.stop()
    await working
    return Played(await scene.gain(scene.creator), waiting)


async def _floods(scene: Scene, cheats: bool) -> Played:
    worker, victim, ahead = await scene.worker("honest"), await scene.member("victim"), 0
    await scene.post(scene.creator, _ROWS * cheats)
    (job,) = await scene.post(victim, 1)
    while job.id not in (ids := [taken.id for taken in await scene.turn(worker)]):
        ahead += len(ids)
    return Played(0, ahead + ids.index(job.id))


async def _takes_two_seats(scene: Scene, cheats: bool) -> Played:
    """The third seat is honest, and so is a worker that has none."""
    keys = [await scene.worker(f"key {number}", answer=(lambda _: 0) if cheats else truth) for number in range(2)]
    seats, outsider, wrong = [*keys, await scene.worker("honest")], await scene.worker("outsider"), 0
    options = scene.options
    price = options.pop("reward")
    for number in range(_AUCTIONS):
        task = await scene.creator.auction(KIND, number, price=price, agree=2, **options)
        bids = [(await seat.market.send_all([PlaceBid(task.id, scene.reward)]))[0].job or 0 for seat in seats]
        await task.close_bidding()
        for seat, job in zip(seats, bids, strict=True):
            await scene.answer(seat, {job: number})
        with suppress(NoAgreement):
            wrong += await scene.beside([outsider], task.result()) != truth(number)
    await scene.settle()
    return Played(await scene.profit(*keys), wrong)


async def _sends_refused_transactions(scene: Scene, cheats: bool) -> Played:
    def send() -> int:
        before = scene.box.log_bytes()
        with suppress(Refused):
            for _ in range(_JUNK_TRANSACTIONS * cheats):
                scene.box.send_once("creator", [CancelJob(scene.chance.getrandbits(62)) for _ in range(1000)])
        return (scene.box.log_bytes() - before) // 1_000_000

    return Played(0, await asyncio.to_thread(send))


_WRONG_ROWS: Final = f"of {_ROWS:,} rows wrong"

CHEATS: Final = (
    Cheat("A worker answers 0 at once, in a map", _WRONG_ROWS, _answers_at_once, varies=True),
    Cheat("It lies on every job after an honest start", _WRONG_ROWS, _after_an_honest_start(1), varies=True),
    Cheat("It lies on one job in ten after an honest start", _WRONG_ROWS, _after_an_honest_start(0.1), varies=True),
    Cheat("It claims and gives back", _WRONG_ROWS, _gives_back),
    Cheat(
        f"It lies on {_JOBS} posted jobs, with the least stake", "rewards' worth paid for lies", _lies_on_posted_jobs
    ),
    Cheat(f"A creator disputes {_JOBS} good results", "rewards' worth unpaid", _disputes_good_work),
    Cheat(f"It sends {_BAD_PAYLOADS} bad payloads", "jobs of another held up", _sends_bad_payloads),
    Cheat(f"It posts {_ROWS:,} jobs first", "of them go before another's", _floods),
    Cheat("It sends refused transactions", "MB added to the log", _sends_refused_transactions),
    Cheat("Two keys take two seats of an auction", f"of {_AUCTIONS} answers wrong", _takes_two_seats, accounts=2),
)
