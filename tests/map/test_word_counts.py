"""The server, a worker and `map`, each killed on the way. MAP_JOBS sets the size, and MAP_SEED the moments."""

import json
import os
import random
import subprocess
from decimal import Decimal
from pathlib import Path

import pytest

from piecework.local.home import load_key
from piecework.protocol.queries import GetLedger
from tests.support.processes import eventually

JOBS = int(os.environ.get("MAP_JOBS", "1000"))
SEED = int(os.environ.get("MAP_SEED", "1"))
REPOSITORY = Path(__file__).parents[2]


def real_texts(chance):
    files = sorted(REPOSITORY.glob("src/piecework/**/*.py"))
    lines = [line for file in files for line in file.read_text().splitlines(keepends=True) if line.isascii()]
    return ["".join(lines[start : start + 12]) for start in chance.choices(range(len(lines)), k=JOBS)]


def counted_by_wc(texts, folder):
    folder.mkdir()
    for number, text in enumerate(texts):
        (folder / str(number)).write_text(text)
    listing = subprocess.check_output(["wc", "-w", *map(str, range(len(texts)))], cwd=folder, text=True)
    return [int(line.split()[0]) for line in listing.splitlines()[: len(texts)]]


@pytest.mark.timeout(180 + JOBS // 10)
def test_every_count_matches_and_the_money_adds_up(site):
    chance, output = random.Random(SEED), site.folder / "out.jsonl"
    texts = real_texts(chance)
    (site.folder / "texts.jsonl").write_text("".join(json.dumps(text) + "\n" for text in texts))
    running = {"server": site.serve()}
    site.run("keygen", "counter")
    counter = load_key("counter").address
    with site.connect("operator") as operator:
        operator.mint(counter, 100)
    starts = {
        "server": lambda: site.serve(port=running["server"].port),
        "worker": lambda: site.start("worker", "--key", "counter", "--kind", "wc", "--", "wc", "-w"),
        "map": lambda: site.start("map", "wc", "texts.jsonl", "--reward", "0.01", "-o", "out.jsonl"),
    }
    running |= {name: starts[name]() for name in ("worker", "map")}

    def has_written(lines):
        assert running["map"].poll() is None, running["map"].output
        return output.exists() and output.read_bytes().count(b"\n") >= lines

    moments = sorted(chance.sample(range(1, JOBS // 2), 3))
    for victim, lines in zip(chance.sample(sorted(starts), 3), moments, strict=True):
        eventually(lambda lines=lines: has_written(lines), timeout=60 + JOBS // 20)
        running[victim].destroy()
        running[victim] = starts[victim]()
    assert running["map"].wait() == 0, running["map"].output

    lines = [json.loads(line) for line in output.read_text().splitlines()]
    assert [line["input"] for line in lines] == texts
    assert [int(line["result"]) for line in lines] == counted_by_wc(texts, site.folder / "texts")
    with site.connect() as market:
        ledger, units = market.read(GetLedger()), market.token.to_units
        paid = units(Decimal("0.01") * JOBS)
        wallets = {account.address: account.wallet for account in ledger.accounts if account.wallet}
        assert wallets == {market.address: units(1000) - paid, counter: units(80) + paid}
        assert [queue.vault for queue in ledger.queues] == [units(20)]
        assert ledger.totals.supply == units(1100)
