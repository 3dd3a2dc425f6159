"""`report`, `rotate` and `compact`."""

import csv
import os
from collections import Counter
from decimal import Decimal

import httpx

import piecework
from piecework.cli.app import run
from piecework.local.home import create_key


def totals(cli, who):
    """What each reason has added to an account's wallet and stake, by its statement."""
    found = Counter()
    for row in cli("statement", who, "--json").json["movements"]:
        found[row["reason"]] += Decimal(row["amount"]) + Decimal(row["stake"] or 0)
    return found


def test_a_report_agrees_with_the_statements_after_the_jobs_are_closed(cli):
    cli.queue += "-fees"
    cli("queue", "create", cli.queue, "--arbiter", "judge", "--fee-bps", 333)
    cli.register("alice", "bob")
    cli("job", "approve", cli.submitted(), cli.submitted(key="bob"))
    for winner in ("creator", "worker"):
        cli("job", "dispute", id := cli.submitted())
        cli("job", "resolve", id, "--winner", winner, key="judge")
    cli("job", "cancel", cli.post())
    cli("job", "close", "--all")
    assert cli("job", "list", "--mine", "--json").json == []

    made = cli.in_queue("report", "--by", "worker", "--json").json
    total = {name: Decimal(value) for name, value in made["total"].items()}
    assert [total[name] for name in ("posted", "completed", "cancelled", "slashes")] == [5, 3, 1, 1]
    assert (total["spent"], total["fees"], total["bonds"]) == (3, Decimal("0.0999"), 1)
    assert Decimal(cli.wallet()) == 100 - total["spent"] - total["bonds"] + total["compensation"]
    for row in (row for row in made["rows"] if row["worker"]):
        found = totals(cli, row["worker_name"])
        assert (found["paid"], -found["slashed"]) == (Decimal(row["earned"]), Decimal(row["slashed"]))
        assert found.total() == 100 + found["paid"] + found["slashed"] + Decimal(row["bonds"])

    rows = list(csv.DictReader(cli("report", "bob", "--by", "worker,kind", "--csv").out.splitlines()))
    assert [(row["worker"], row["kind"], row["earned"]) for row in rows] == [(cli.address["bob"], "echo", "0.9667")]
    assert cli.in_queue("report").out.splitlines()[1].split()[:3] == ["default", "5", "3"]
    assert cli.in_queue("report", "--until", "1d", "--json").json["rows"] == []
    assert "no queue" in cli("report", "--queue", "mistyped", expect=1).err
    assert "creator,worker" in cli("report", "--by", "day", expect=2).err


def test_keys_are_replaced_and_the_space_of_closed_jobs_is_given_back(site, monkeypatch, capsys):
    server = site.serve()
    monkeypatch.setenv("PIECEWORK_URL", site.url)
    with piecework.connect() as market:
        job = market.post("echo", os.urandom(2_000_000), reward=1)
        stranger, _, _ = (create_key(name).address for name in ("unused", "node-2", "operator-2"))
        assert run(["rotate", "node", stranger]) == 2
        assert run(["rotate", "node", "node-2"]) == run(["rotate", "operator", "operator-2"]) == 0
        assert run(["mint", "default", "1"]) == 1
        assert run(["mint", "default", "1", "--key", "operator-2"]) == 0
        job.cancel()
        job.close()
    assert run(["audit"]) == 0
    capsys.readouterr()
    assert run(["metrics-token"]) == 0
    scraper = {"authorization": f"Bearer {capsys.readouterr().out.strip()}"}
    assert httpx.get(f"{site.url}/metrics", headers=scraper, trust_env=False).status_code == 200
    assert run(["compact"]) == 1
    assert "Stop it" in capsys.readouterr().err
    server.terminate()
    server.wait()
    assert run(["compact"]) == 0
    assert sum(file.stat().st_size for file in site.home.glob("market.db*") if file.is_file()) < 1_000_000
    with piecework.connect(site.home / "market.db") as market:
        assert market.balance() == 1001
