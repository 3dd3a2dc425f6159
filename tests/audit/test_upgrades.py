"""Continuing an audit, and entries made under other rules."""

import pytest

from piecework import rules
from piecework.testing import Sandbox
from tests.audit.scenes import alice_again, rewrite_log


def use_again(database):
    """Serve the market with the rules' present version, and post the same keyed job as before and a new one."""
    with alice_again(database) as alice:
        assert alice.post("echo", {"n": 1}, reward="0.1", idempotency_key="job 1").id == 2
        alice.post("echo", "new", reward="0.1")


def test_an_audit_continues_from_its_last_run(played, audit):
    first = audit(played, "--continue")
    use_again(played)
    second = audit(played, "--continue")
    assert (second["continued_from"], second["position"]) == (first["position"], first["position"] + 2)
    assert second == audit(played) | {"continued_from": first["position"]}


def test_a_log_rewritten_since_the_last_run_is_caught(played, audit):
    audit(played, "--continue")
    rewrite_log(played, lambda pairs: setattr(pairs[-1][0], "time_ms", pairs[-1][0].time_ms + 1))
    assert audit(played)["status"] == "passed"
    assert "last audit ended at" in audit(played, "--continue", expect=1)["reason"]


def test_entries_under_other_rules_are_never_passed(played, audit, monkeypatch):
    before = audit(played)["position"]
    monkeypatch.setattr(rules, "VERSION", rules.VERSION + 1)
    assert audit(played, "--trust-snapshots", expect=1)["supply"] is None
    use_again(played)
    for options, code in (([], 1), (["--trust-snapshots"], 0)):
        report = audit(played, *options, expect=code)
        assert (report["status"], report["not_rerun"], report["supply"]) == ("not re-run", before, "299.5")


def test_an_audit_under_the_old_rules_vouches_for_the_snapshot(played, audit, monkeypatch):
    audit(played, "--continue")
    monkeypatch.setattr(rules, "VERSION", rules.VERSION + 1)
    use_again(played)
    assert audit(played, "--continue")["status"] == "passed"


@pytest.mark.parametrize("options", [[], ["--trust-snapshots"]])
def test_a_snapshot_cannot_launder_a_change(played, audit, monkeypatch, options):
    with monkeypatch.context() as upgraded:
        upgraded.setattr(rules, "VERSION", rules.VERSION + 1)
        use_again(played)

    def launder(pairs):
        for entry, _ in pairs:
            entry.rules = rules.VERSION
            if entry.snapshot and entry.snapshot.is_last:
                entry.snapshot.records.accounts[Sandbox.key("alice").address].wallet -= 1
                entry.snapshot.records.accounts[Sandbox.key("operator").address].wallet += 1

    rewrite_log(played, launder)
    assert "its snapshot is not the state" in audit(played, *options, expect=1)["reason"]
