import csv
import io
import os
import subprocess
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

import piecework
from piecework.protocol.instructions import Burn
from piecework.protocol.queries import GetLog
from piecework.protocol.transactions import transaction_id
from piecework.store.log import decode_entry
from tests.support.processes import PIECEWORK


def test_invite_makes_a_member(cli):
    address = cli("keygen", "carol").out.strip()
    assert f"piecework invite {address}" in cli("balance", key="carol").err
    assert "not a member" in cli("transfer", address, "1", expect=1).err

    cli("invite", "carol", "--credit", "0.0000001", expect=1)
    cli("invite", "carol", "--credit", "5", "--queue", "missing", expect=1)
    assert not cli("balance", "carol", "--json").json["member"]

    cli("invite", address, "--credit", "5")
    cli("transfer", "carol", "0.25")
    cli("burn", "1", key="carol")
    assert (cli.wallet("carol"), cli.wallet()) == ("4.25", "99.75")


def test_the_operators_key_is_the_default_only_when_no_other_is_named(cli, monkeypatch):
    cli("mint", "alice", "1")
    assert "only the operator" in cli("mint", "alice", "1", key="bob", expect=1).err
    monkeypatch.setenv("PIECEWORK_KEY", "alice")
    cli("mint", "alice", "1", expect=1)
    assert cli.wallet() == "101"


@pytest.mark.parametrize("amount", ["abc", "-1", "0", "1e99", "NaN", "0.0000001", "101"])
def test_a_bad_amount_moves_nothing(cli, amount):
    assert cli("transfer", "alice", amount, expect=1).err.startswith("error: ")
    assert cli.wallet() == "100"


def test_a_suggested_command_works_as_written(cli):
    refusal = cli.in_queue("post", "echo", "--reward", "200", expect=1).err
    cli(*refusal.split("piecework ")[1].split())
    cli.in_queue("post", "echo", "--reward", "200")

    cli.register("alice")
    cli.in_queue("stake", "withdraw", "15", key="alice")
    refusal = cli.in_queue("job", "claim", key="alice", expect=1).err
    cli(*refusal.split("piecework ")[1].split(), key="alice")
    cli.in_queue("job", "claim", key="alice")


def test_balance_says_what_waits(cli):
    cli.register("alice")
    first, _ = cli.submitted(), cli.submitted()
    cli("job", "dispute", first)
    found = cli("balance", "--json").json
    assert (found["wallet"], found["escrowed"], found["total"]) == ("96.996", "3.004", "100")
    assert "1 result: piecework job list" in cli("balance").out
    assert "1 dispute: piecework job list" in cli("balance", key="judge").out
    assert cli("balance", "alice", "--json").json["staked"] == "20"


def test_a_statement_has_every_movement_and_ends_at_the_wallet(cli):
    cli.register("alice")
    good, bad = cli.submitted(), cli.submitted()
    cli("job", "approve", good)
    cli("job", "dispute", bad)
    cli("job", "resolve", bad, "--winner", "creator", key="judge")
    cli.in_queue("stake", "deregister", key="alice")

    statement = cli("statement", "--json", key="alice").json
    assert [(m["reason"], m["job"], m["amount"], m["stake"], m["balance"]) for m in statement["movements"]] == [
        ("minted", None, "100", None, "100"),
        ("staked", None, "-20", "20", "80"),
        ("paid", good, "1", None, "81"),
        ("slashed", bad, "0", "-2", "81"),
        ("unstaked", None, "18", "-18", "99"),
    ]
    assert statement["closing_balance"] == cli.wallet("alice") == "99"
    assert cli("statement", "alice").out.endswith("Closing balance: 99 CR\n")


def test_a_statement_of_a_period(cli):
    for amount in ("1", "2", "4"):
        cli("burn", amount)
    times = [movement["time"] for movement in cli("statement", "--json").json["movements"]]

    def period(*options):
        found = cli("statement", "--json", *options).json
        return found["opening_balance"], [m["amount"] for m in found["movements"]], found["closing_balance"]

    assert period("--since", times[2], "--until", times[3]) == ("99", ["-2"], "97")
    assert period("--since", times[2], "--until", times[2]) == ("99", [], "99")
    assert period("--until", "1960-01-01") == ("0", [], "0")
    assert period("--since", (datetime.now(UTC) + timedelta(days=1)).isoformat()) == ("93", [], "93")
    assert period("--since", "1h") == ("0", ["100", "-1", "-2", "-4"], "93")


def test_no_cell_of_a_csv_is_a_formula(cli):
    memos = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "a;=1", 'a;"=1', "\t=1", "a\r\n=1", 'plain, "quoted"']
    with piecework.connect() as market:
        market.send_all([Burn(1, memo) for memo in memos])
    cells = [row["detail"] for row in csv.DictReader(io.StringIO(cli("statement", "--csv").out))][1:]
    assert cells == [
        *("'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "a;'=1", "a;'\"=1"),
        *("\\t=1", "a\\r\\n=1", 'plain, "quoted"'),
    ]


def test_a_long_statement_comes_in_pages_and_minds_a_closed_pipe(cli):
    with piecework.connect() as market:
        market.send_all([Burn(1)] * 6000)
    rows = list(csv.DictReader(io.StringIO(cli("statement", "--csv").out)))
    assert len(rows) == 6001
    assert sum(Decimal(row["amount"]) for row in rows) == Decimal(rows[-1]["balance"]) == Decimal("99.994")

    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PIECEWORK, "statement"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_what_became_of_a_transaction(cli):
    id = cli.post()
    with piecework.connect() as market:
        (entry,) = market.read(GetLog(after=market.job(id).history()[0].position - 1, limit=1)).entries
    sent = next(sent for sent in decode_entry(entry.body).transactions if cli.queue.encode() in sent.message)

    found = cli("transaction", transaction_id(sent.message).hex()).out
    assert found.startswith("committed\n")
    assert f"done, job {id}" in found
    assert cli("transaction", "0" * 64).out == "pending\n"
    assert cli("transaction", "0" * 64, "--expires", "1", "--json").json["status"] == "never"
