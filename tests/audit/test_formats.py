"""What a release stored opens in every later one. The fixtures are never made again: a new format adds its own."""

import lzma
from contextlib import closing
from decimal import Decimal
from pathlib import Path

from piecework.cli.app import run
from piecework.protocol.queries import ListJobs
from piecework.store.schema import FORMAT_VERSION
from piecework.store.store import Store
from tests.audit.scenes import alice_again

FIXTURES = Path(__file__).parents[1] / "fixtures"


def unpacked(name, folder):
    (folder / name).write_bytes(lzma.decompress((FIXTURES / f"{name}.xz").read_bytes()))
    return str(folder / name)


def check_and_use(database, audit):
    """The fixtures hold what `scenes.play` did, stopped with part of it not yet checkpointed."""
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
    assert audit(database, "--trust-snapshots")["supply"] == "299.5"
    with closing(Store.open(database)) as store:
        assert store.database.query("SELECT format FROM market") == [(FORMAT_VERSION,)]


def test_a_database_opens(tmp_path, audit):
    check_and_use(unpacked("format-2.db", tmp_path), audit)


def test_a_backup_restores(tmp_path, database, audit):
    assert run(["restore", unpacked("format-2.backup", tmp_path), "--db", database]) == 0
    check_and_use(database, audit)
