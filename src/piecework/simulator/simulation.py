"""Playing every cheat under one queue's terms."""

import logging
from collections.abc import Iterator
from random import Random
from statistics import fmean
from typing import Final, NamedTuple

from msgspec.structs import replace

from piecework.client.map import spot_checks
from piecework.protocol.queries import ListQueues
from piecework.protocol.records import Terms
from piecework.protocol.units import Token
from piecework.simulator.cheats import CHEATS, Cheat, Played
from piecework.simulator.scene import Scene
from piecework.testing import Sandbox

# What the sandbox counts in, and so what a finding does.
TOKEN: Final = Token()
REWARDS: Final = ("0.01", "5")


class Finding(NamedTuple):
    """The cheater's mean profit in base units: honestly, and by cheating if arbiters rule on half or on no disputes."""

    cheat: Cheat
    reward: int
    honest: int
    half_ruled: int
    none_ruled: int
    # The means, if arbiters rule on half.
    harm: float
    corrected: float

    @property
    def pays(self) -> bool:
        return self.half_ruled > self.honest


def default_terms() -> Terms:
    with Sandbox() as box:
        operator = box.client("operator")
        operator.send("create_queue", queue="new", arbiters=[operator.address])
        return operator.read(ListQueues()).queues[0].terms


def in_sandbox_units(terms: Terms, token: Token) -> Terms:
    def convert(units: int) -> int:
        return int(units * 10**TOKEN.decimals // 10**token.decimals)

    return replace(terms, min_stake=convert(terms.min_stake), job_rent=convert(terms.job_rent))


def simulate(terms: Terms, seeds: int) -> Iterator[Finding]:
    for cheat in CHEATS:
        for reward in map(TOKEN.to_units, REWARDS):
            honest, half, none = (
                [_play(cheat, terms, reward, seed, cheats, ruled) for seed in range(seeds if cheat.varies else 1)]
                for cheats, ruled in ((False, True), (True, True), (True, False))
            )
            profits = [round(fmean(played.profit for played in each)) for each in (honest, half, none)]
            harm, corrected = fmean(played.harm for played in half), fmean(played.corrected for played in half)
            yield Finding(cheat, reward, profits[0], profits[1], profits[2], harm, corrected)


def _play(cheat: Cheat, terms: Terms, reward: int, seed: int, cheats: bool, arbiters_rule: bool) -> Played:
    async def play(scene: Scene) -> Played:
        try:
            await scene.open()
            return await cheat.play(scene, cheats)
        finally:
            await scene.close()

    unseeded, spot_checks.chance = spot_checks.chance, Random(f"samples {seed}")
    # The runs and the worker would tell of every liar and failure.
    logging.disable(logging.CRITICAL)
    try:
        with Sandbox() as box:
            return box.run(play(Scene(box, terms, reward, seed, arbiters_rule=arbiters_rule)))
    finally:
        logging.disable(logging.NOTSET)
        spot_checks.chance = unseeded
