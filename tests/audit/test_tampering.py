"""The audit passes an honest market, and names what was done to a dishonest one."""

import msgspec
import pytest
from msgspec.structs import replace

from piecework.protocol.attachments import pack
from piecework.protocol.instructions import Mint, Transfer
from piecework.protocol.log import Logged
from piecework.protocol.transactions import DONE, sign
from piecework.store import schema
from piecework.testing import Sandbox
from tests.audit.scenes import play, rewrite_log, tampering

ALICE, OPERATOR = Sandbox.key("alice"), Sandbox.key("operator")


def test_an_honest_market_passes(played, audit):
    report = audit(played)
    assert (report["status"], report["supply"], report["not_rerun"]) == ("passed", "299.5", 0)
    assert report["transactions"] == report["position"] - 1 > 30


def test_a_market_passes_while_its_tables_lag_the_log(database, audit):
    with Sandbox(database) as box:
        play(box)
        assert audit(database)["status"] == "passed"


def test_an_edited_balance_is_caught(played, audit):
    with tampering(played) as (store, write):
        account = store.records().accounts[ALICE.address]
        account.wallet += 1
        write.insert(schema.RECORDS, [("account", ALICE.address, msgspec.msgpack.encode(account))])
    assert f"account {ALICE.address} has wallet {account.wallet}" in audit(played, expect=1)["reason"]


@pytest.mark.parametrize(
    ("table", "edit", "reason"),
    [
        ("jobs", lambda job: replace(job, reward=1), "job 2 has reward 1"),
        ("jobs", lambda job: None, "job 2 is missing"),
        ("results", lambda result: pack("another"), "results of 2 does not match"),
        ("payloads", lambda payload: None, "payloads of 2 is missing"),
    ],
)
def test_an_edited_job_is_caught(played, audit, table, edit, reason):
    with tampering(played) as (store, write):
        runs = store.jobs if table == "jobs" else store.attachments[table]
        runs.save(write, {2: edit(runs.read([2])[2])}, [2])
    assert reason in audit(played, expect=1)["reason"]


def test_a_freed_idempotency_key_is_caught(played, audit):
    with tampering(played) as (_, write):
        write.execute("DELETE FROM idempotency_keys WHERE id = 2")
    assert "idempotency key" in audit(played, expect=1)["reason"]


@pytest.mark.parametrize(
    ("statements", "reason"),
    [
        (["DELETE FROM log WHERE position = 9"], "missing"),
        (
            ["UPDATE log SET body = (SELECT body FROM log WHERE position = 8) WHERE position = 9"],
            "do not have the hash",
        ),
        (["UPDATE log SET history = (SELECT history FROM log WHERE position = 8) WHERE position = 9"], "its history"),
        (["UPDATE log SET body = hash WHERE position = 9"], "cannot be read"),
        (
            [
                "UPDATE log SET position = 1000 WHERE position = 9",
                "UPDATE log SET position = 9 WHERE position = 10",
                "UPDATE log SET position = 10 WHERE position = 1000",
            ],
            "says that it is entry 10",
        ),
    ],
    ids=["dropped", "replaced", "history", "damaged", "reordered"],
)
def test_the_first_bad_entry_is_named(played, audit, statements, reason):
    with tampering(played) as (_, write):
        for sql in statements:
            write.execute(sql)
    report = audit(played, expect=1)
    assert (report["position"], reason in report["reason"]) == (9, True), report


def test_a_truncated_log_is_caught(played, audit):
    with tampering(played) as (store, write):
        write.execute("DELETE FROM log WHERE position = ?", store.log.last()[0])
    assert "and the log gives" in audit(played, expect=1)["reason"]


def forge_a_signature(pairs):
    entry, market = pairs[8][0], pairs[0][0].genesis.id
    honest = sign(ALICE, market, entry.time_ms, [Transfer(OPERATOR.address, 1)])
    entry.transactions.append(Logged(honest.message, OPERATOR.sign(honest.message), [DONE]))


def forge_an_outcome(pairs):
    entry, market = pairs[8][0], pairs[0][0].genesis.id
    refused = sign(ALICE, market, entry.time_ms, [Mint(ALICE.address, 1)])
    entry.transactions.append(Logged(refused.message, refused.signature, [DONE]))


def take_a_transaction_twice(pairs):
    pairs[8][0].transactions += pairs[7][0].transactions


def take_a_transaction_late(pairs):
    pairs[8][0].time_ms += 120_000


def turn_back_the_clock(pairs):
    pairs[8][0].time_ms -= 1


def drop_an_entry(pairs):
    del pairs[8]


def swap_two_entries(pairs):
    pairs[8], pairs[9] = pairs[9], pairs[8]


@pytest.mark.parametrize(
    ("forgery", "reason"),
    [
        (forge_a_signature, "not genuine"),
        (forge_an_outcome, "not_allowed"),
        (take_a_transaction_twice, "twice"),
        (take_a_transaction_late, "expiry"),
        (turn_back_the_clock, "backwards"),
        (drop_an_entry, "the rules give"),
        (swap_two_entries, "the rules give"),
    ],
)
def test_a_forger_who_mends_the_chain_is_caught(played, audit, forgery, reason):
    rewrite_log(played, forgery)
    report = audit(played, expect=1)
    assert (report["position"], reason in report["reason"]) == (9, True), report
