"""The fault test's checks can fail."""

import pytest

from piecework.protocol.events import Event
from piecework.protocol.log import NO_ENTRY, Entry, Logged, StoredEntry
from piecework.protocol.transactions import DONE, Outcome, transaction_id
from piecework.store.encoding import encode
from tests.faults.checks import Checker, fingerprint

LIVE, RACER = "L" * 32, "R" * 32
ID = transaction_id(b"message").hex()


def checker_after(*events, times_logged=1):
    checker = Checker({LIVE}, 10_000)
    body = encode(Entry(7, 0, 1, NO_ENTRY, [Logged(b"message", b"", [DONE])] * times_logged))
    checker.entry(StoredEntry(7, 0, NO_ENTRY, body, encode(events)))
    return checker


@pytest.mark.parametrize(
    ("events", "complaint"),
    [
        ([Event("paid", LIVE, 1)] * 2, "paid twice"),
        ([Event("paid", RACER, 1), Event("slashed", RACER, 1)], "paid and then slashed"),
        ([Event("slashed", RACER, 1), Event("paid", RACER, 1)], "slashed and then paid"),
        ([Event("slashed", LIVE, 1)], "live worker was slashed"),
        ([Event("cancelled", RACER, 1)] * 2, "refunded twice"),
        ([Event("burned", RACER, detail="3")] * 2, "applied twice"),
    ],
)
def test_a_broken_promise_in_the_log(events, complaint):
    with pytest.raises(AssertionError, match=complaint):
        checker_after(*events)


def test_a_transaction_that_is_logged_twice():
    with pytest.raises(AssertionError, match="committed twice"):
        checker_after(times_logged=2)


def test_an_acknowledgement_that_the_log_does_not_bear_out():
    checker = checker_after(Event("paid", LIVE, 1))
    checker.receipt(f"{ID} 7 {fingerprint([DONE])}")
    checker.result("1 10")
    for check, line, complaint in [
        (checker.receipt, f"{'0' * 64} 7 {fingerprint([DONE])}", "not in the log"),
        (checker.receipt, f"{ID} 6 {fingerprint([DONE])}", "otherwise"),
        (checker.receipt, f"{ID} 7 {fingerprint([Outcome(job=1)])}", "otherwise"),
        (checker.file, "2", "no payment"),
        (checker.cancel, "1", "no refund"),
        (checker.result, "2 11", "no payment"),
        (checker.result, "1 11", "handed back twice"),
    ]:
        with pytest.raises(AssertionError, match=complaint):
            check(line)
