"""Backups, restores, and the signed heads that tell clients of a roll-back."""

import json
import shutil
import stat
import threading

import pytest

import piecework
from piecework.cli.app import run
from piecework.store import transfer
from piecework.store.database import FormatError
from piecework.store.store import Store
from tests.support.processes import Site, eventually


def test_a_backup_taken_under_load_restores_into_either_database(site, database, tmp_path, audit):
    server, stop, posted = site.serve(), threading.Event(), []
    backup = tmp_path / "copy.backup"

    def keep_posting():
        with site.connect() as market:
            while not stop.is_set():
                posted.append(market.post("echo", len(posted), reward="0.001").id)

    load = threading.Thread(target=keep_posting)
    load.start()
    try:
        eventually(lambda: len(posted) > 20)
        acknowledged = len(posted)
        site.run("backup", backup)
    finally:
        stop.set()
        load.join()
    assert audit("--url", site.url)["status"] == "passed"
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    server.destroy()
    shutil.rmtree(site.home / "heads")

    copied = audit(backup)
    site.run("restore", backup, "--db", database)
    assert audit(database) == copied
    site.serve("--db", database, port=server.port)
    with site.connect() as market:
        assert market.job(acknowledged).payload == acknowledged - 1
        market.post("echo", reward="0.001")
    assert audit(site.url)["position"] > copied["position"]


def test_either_database_can_be_backed_up(played, tmp_path, audit):
    assert run(["backup", str(tmp_path / "copy"), "--db", played]) == 0
    assert audit(tmp_path / "copy") == audit(played)


def test_nothing_is_overwritten(played, tmp_path, capsys, audit):
    copy, before = tmp_path / "copy", audit(played)
    assert run(["backup", str(copy), "--db", played]) == 0
    assert run(["backup", str(copy), "--db", played]) == run(["restore", str(copy), "--db", played]) == 1
    assert capsys.readouterr().err.count("overwrites no") == 2
    assert audit(played) == before


def test_a_backup_is_not_held_to_what_was_signed_after_it(site):
    site.serve("--db", "market.db")
    site.run("backup", "monday.backup", "--db", "market.db")
    site.run("burn", 1)
    backup, market = (json.loads(site.run("audit", name, "--json").stdout) for name in ("monday.backup", "market.db"))
    assert backup["position"] < market["position"] and market["heads"] > 0


def test_half_a_restore_is_not_served_and_can_be_run_again(played, tmp_path, monkeypatch, audit):
    copy, target = tmp_path / "copy", str(tmp_path / "restored.db")
    transfer.backup(played, copy)
    monkeypatch.setattr(transfer, "_WRITE_BYTES", 1)

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        transfer.restore(copy, target, interrupt)
    with pytest.raises(FormatError, match="unfinished restore"):
        Store.open(target, create=True)
    transfer.restore(copy, target)
    assert audit(target) == audit(played)


@pytest.mark.parametrize("entries_since", [0, 3], ids=["rolled back", "rewritten"])
def test_a_client_catches_a_changed_history_and_can_prove_it(site, tmp_path, monkeypatch, entries_since):
    server = site.serve()
    site.run("backup", "old")
    with site.connect() as market:
        market.post("echo", "forgotten", reward="1")
    server.destroy()
    site.run("restore", "old", "--db", "restored.db")
    site.serve("--db", "restored.db", port=server.port)
    other = Site(tmp_path / "other")
    other.url = site.url
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("PIECEWORK_HOME", str(other.home))
        with site.connect() as market:
            for _ in range(entries_since):
                market.post("echo", reward="2")

    with pytest.raises(piecework.HistoryRewritten, match="signed entry 2"):
        site.connect()
    other.run("audit", "--key", site.key())
    (proof,) = (site.home / "heads").iterdir()
    failed = other.run("audit", "--key", site.key(), "--heads", proof, expect=1)
    assert "failed at entry 2: the node signed for the hash" in failed.stderr
