"""The simulator, which is also the test that the default terms make cheating lose."""

import json

import pytest
from msgspec.structs import replace

from piecework.simulator import simulation
from piecework.simulator.cheats import CHEATS


def findings(monkeypatch, terms, *words, seeds=1):
    chosen = [cheat for cheat in CHEATS if any(word in cheat.name for word in words)]
    monkeypatch.setattr(simulation, "CHEATS", chosen)
    return list(simulation.simulate(terms, seeds))


@pytest.mark.parametrize("cheat", [cheat for cheat in CHEATS if cheat.accounts == 1], ids=lambda cheat: cheat.name)
def test_no_cheat_of_one_account_pays_under_the_default_terms(monkeypatch, cheat):
    monkeypatch.setattr(simulation, "REWARDS", simulation.REWARDS[: 1 if "refused" in cheat.name else 2])
    for found in findings(monkeypatch, simulation.default_terms(), cheat.name):
        assert not found.pays, found
        assert found.harm <= 10 or "rewards" in cheat.harm, found


def test_the_earlier_terms_let_cheats_through_and_a_seed_repeats(monkeypatch):
    terms = replace(simulation.default_terms(), dispute_bond_bps=0, lapse_cap_bps=None, fair_share=False)
    _, lies, _, disputes, _, flood = findings(monkeypatch, terms, "posted jobs", "good results", "jobs first")
    assert lies.none_ruled == 500 * 10**6 and disputes.pays and flood.harm == 1000
    monkeypatch.setattr(simulation, "REWARDS", ("0.01",))
    assert findings(monkeypatch, terms, "one job in ten") == findings(monkeypatch, terms, "one job in ten")


def test_the_command_takes_a_queues_terms(cli, monkeypatch):
    monkeypatch.setattr(simulation, "CHEATS", [cheat for cheat in CHEATS if "good results" in cheat.name])
    cli("queue", "create", "lax", "--arbiter", "operator", "--dispute-bond-bps", "0")
    assert [row["pays"] for row in json.loads(cli("simulate", "--queue", "lax", "--json").out)] == [True, True]
