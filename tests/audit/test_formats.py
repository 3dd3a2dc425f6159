"""What a release stored opens in every later one. The fixtures are never made again: a new format adds its own."""

import lzma
import shutil
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest

from piecework import rules
from piecework.cli.app import run
from piecework.engine import snapshot
from piecework.local.home import private_folder
from piecework.protocol import queries as q
from piecework.protocol.queries import GetBalance, ListJobs
from piecework.store.schema import FORMAT_VERSION
from piecework.store.store import Store
from piecework.testing import Sandbox
from tests.audit.scenes import alice_again, rewrite_log, save_key, tampering

FIXTURES = Path(__file__).parents[1] / "fixtures"


def unpacked(name, folder):
    (folder / name).write_bytes(lzma.decompress((FIXTURES / f"{name}.xz").read_bytes()))
    if (files := FIXTURES / f"{name}-files").exists():
        shutil.copytree(files, folder / files.name)
    return str(folder / name)


def check_and_use(database, audit):
    """The fixtures hold what `scenes.play` did, stopped with part of it not yet checkpointed."""
    assert audit(database)["status"] == "passed"
    with alice_again(database) as alice:
        assert alice.balance() == Decimal("95.464")
        states = "open completed submitted disputed open claimed cancelled open submitted open"
        assert [job.state for job in reversed(alice.read(ListJobs()).jobs)] == states.split()
        paid, submitted = alice.job(2), alice.job(4)
        assert (paid.payload, paid.result(), alice.job(6).error) == ({"n": 1}, "result 2", "out of memory")
        assert [event.what for moment in paid.history() for event in moment.events][-2:] == ["paid", "fee"]
        assert (alice.task(1).payload, alice.task(1).jobs[0].result()) == (b"\x00scene", [1, 2])
        assert alice.post("echo", {"n": 1}, reward="0.1", idempotency_key="job 1").id == 2
        submitted.approve()
    assert audit(database)["supply"] == "299.5"
    with closing(Store.open(database)) as store:
        assert store.database.query("SELECT format FROM market") == [(FORMAT_VERSION,)]


def test_a_database_opens(tmp_path, audit):
    check_and_use(unpacked("format-2.db", tmp_path), audit)


def test_a_backup_restores(tmp_path, database, audit):
    assert run(["restore", unpacked("format-2.backup", tmp_path), "--db", database]) == 0
    check_and_use(database, audit)


@pytest.fixture(params=["db", "backup on sqlite", "backup on postgres"])
def opened(request, tmp_path):
    """Gives a database with the market of a fixture."""

    def opened(name):
        if request.param == "db":
            return unpacked(f"{name}.db", tmp_path)
        on_sqlite = request.param.endswith("sqlite")
        database = str(tmp_path / "new.db") if on_sqlite else request.getfixturevalue("postgres").new_market()
        assert run(["restore", unpacked(f"{name}.backup", tmp_path), "--db", database]) == 0
        return database

    return opened


def served_again(database):
    with Sandbox(database) as box:
        return box.snapshot()


def counts(record):
    return {name.removeprefix("disputes_"): count for name, count in record.items() if name.startswith("disputes_")}


def test_an_upgraded_market_knows_its_past_and_passes_the_audit_from_its_first_entry(opened, audit):
    database = opened("format-2-disputes")
    alice, bob, carol = (Sandbox.key(name).address for name in ("alice", "bob", "carol"))
    assert audit(database)["status"] == "passed"
    upgraded = served_again(database)
    assert counts(upgraded["accounts"][alice]) == {"open": 1, "lapsed": 3, "won": 2, "lost": 2}
    assert counts(upgraded["workers"]["default", bob]) == {"open": 1, "lapsed": 3, "won": 2, "lost": 2}
    assert counts(upgraded["queues"]["default"]) == {"open": 1, "lapsed": 3, "ruled": 4}
    assert {id: job["failed_by"] for id, job in upgraded["jobs"].items() if job["failed_by"]} == {
        8: (carol,),
        11: (bob,),
    }
    terms = {name: queue["terms"] for name, queue in upgraded["queues"].items()}
    assert {name: each.dispute_bond_bps for name, each in terms.items()} == {"default": 0, "bonded": 10_000}
    assert {(each.fair_share, each.lapse_cap_bps, each.others_first) for each in terms.values()} == {
        (False, None, False)
    }
    assert served_again(database) == upgraded

    with Sandbox(database) as box:
        box.advance(ms=10**6)
        box.client("carol").send("expire_dispute", job=9)
        assert box.snapshot()["wallets"][bob] - upgraded["wallets"][bob] == 25_000_000
        box.client("alice").send("set_block", worker=bob, blocked=True)
        box.client("operator").send("create_queue", queue="new", arbiters=[carol])
        assert box.snapshot()["queues"]["new"]["terms"].fair_share
    report = audit(database)
    assert (report["status"], report["not_rerun"], report["continued_from"]) == ("passed", 0, 0)


def test_an_upgrade_that_crashes_is_made_again(tmp_path, audit, monkeypatch):
    database = unpacked("format-2-disputes.db", tmp_path)
    expected = served_again(shutil.copy(database, str(tmp_path / "copy.db")))
    with monkeypatch.context() as crashing, pytest.raises(ZeroDivisionError):
        crashing.setattr(snapshot, "_numbered_records", lambda *_: 1 / 0)
        served_again(database)
    assert audit(database)["status"] == "passed"
    assert served_again(database) == expected
    assert audit(database)["status"] == "passed"


def test_an_audit_that_the_last_release_saved_goes_on(tmp_path, audit):
    database = unpacked("format-2-disputes.db", tmp_path)
    saved = private_folder("audits") / f"{audit(database)['market']}.state"
    shutil.move(unpacked("format-2-disputes.audit", tmp_path), saved)
    assert audit(database, "--continue")["continued_from"] == 65
    served_again(database)
    report = audit(database, "--continue")
    assert (report["status"], report["continued_from"]) == ("passed", 65)


def test_an_upgrade_cannot_launder_a_record(tmp_path, audit):
    database = unpacked("format-2-disputes.db", tmp_path)
    served_again(database)

    def launder(pairs):
        pairs[-1][0].snapshot.records.queues["default"].disputes_lapsed = 0

    rewrite_log(database, launder)
    assert "its snapshot is not the state" in audit(database, expect=1)["reason"]


def test_a_log_cannot_go_back_to_earlier_rules(played, audit):
    rewrite_log(played, lambda pairs: setattr(pairs[-1][0], "rules", rules.VERSION - 1))
    assert "goes back from version 2" in audit(played, expect=1)["reason"]


def test_format_3_keeps_every_kind_of_record(opened, audit):
    """`make_fixtures` says what they hold."""
    database = opened("format-3")
    assert audit(database)["status"] == "passed"
    save_key("second-node")
    with Sandbox(database) as box:
        alice, bob, carol = map(box.client, ("alice", "bob", "carol"))
        assert alice.read(GetBalance(alice.address)).blocked == [carol.address]
        assert bob.send("claim_job", queue="default", kinds=["picky"], limit=5)["jobs"] == [14]
        members = alice.read(q.ListMembers()).members
        assert {(one.address, one.name) for one in members if one.name or one.removed} == {
            (alice.address, "alice"),
            (carol.address, None),
        }
        assert sorted(grant.revoked for grant in alice.read(q.ListGrants()).grants) == [False, True]
        assert alice.read(q.ListKinds(kind="echo")).kinds[0].published[0].published.description == "Says it again."
        assert alice.read(q.ListRuns()).runs[0].done == 3
        assert alice.read(q.GetMarket()).operator == box.key("second-operator").address
        assert (alice.read(ListJobs(closed=True)).closed_jobs, alice.read(q.GetReport()).total.completed) == ([3], 2)
        assert alice.read(q.ListTasks(closed=True)).closed_tasks == [3]
        (merge,) = alice.read(ListJobs(kind="merge")).jobs
        with alice.job(merge.after[1]).payload.open() as file:
            assert (merge.waiting_for, file.read()) == (1, b"a stored file")
        box.advance(ms=1)
        fire = {"creator": alice.address, "name": "nightly", "tick_ms": box.now}
        assert alice.job(box.client("second-node").send("fire_schedule", **fire)["job"]).payload == "every night"
    assert audit(database)["status"] == "passed"


@pytest.mark.parametrize(
    ("table", "words"), [("schedule_payloads", "schedule_payloads of 1 is missing"), ("tallies", "report's row")]
)
def test_the_audit_misses_no_lost_schedule_payload_or_figure(tmp_path, audit, table, words):
    with tampering(database := unpacked("format-3.db", tmp_path)) as (_, write):
        write.execute(f"DELETE FROM {table}")
    assert words in audit(database, expect=1)["reason"]
