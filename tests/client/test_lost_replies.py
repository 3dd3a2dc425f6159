"""What the client does when the line to the market fails or lies."""

from decimal import Decimal

import pytest

import piecework
from piecework.protocol.attachments import WrongHash
from piecework.protocol.queries import GetFate
from piecework.testing import Sandbox
from tests.client.scene import RENT


@pytest.mark.parametrize("lost", ["lose_requests", "lose_replies"])
def test_a_lost_message_is_sent_again_and_paid_once(remote, proxy, lost):
    market = remote.connect(url=proxy.url)
    setattr(proxy, lost, 3)
    market.transfer(remote.operator.address, 5)
    assert proxy.transactions == 4
    assert remote.spent() == 5


@pytest.mark.parametrize(
    ("lost", "status", "spent"), [("lose_requests", "pending", 0), ("lose_replies", "committed", 5)]
)
def test_giving_up_says_how_to_find_out(remote, proxy, lost, status, spent):
    market = remote.connect(url=proxy.url, patience=0.05)
    setattr(proxy, lost, 10_000)
    with pytest.raises(piecework.OutcomeUnknown) as caught:
        market.transfer(remote.operator.address, 5)

    unknown = caught.value
    assert f"piecework transaction {unknown.id}" in str(unknown)
    assert remote.market.read(GetFate(unknown.id, unknown.expires_ms)).status == status
    assert remote.spent() == spent


def test_a_run_pays_once_for_each_item_through_lost_replies(remote, proxy):
    hand = remote.hand().serve(lambda number: -number)
    market, results = remote.connect(url=proxy.url), []
    proxy.lose_replies = 1
    for job in market.map("work", range(60), reward="0.01", queue=remote.queue, window=20):
        results.append(job.result())
        proxy.lose_replies += len(results) % 20 == 0
    assert results == [-number for number in range(60)]
    assert len(hand.seen) == 60
    assert remote.spent() == 60 * (Decimal("0.01") + RENT)


def test_a_result_that_does_not_match_its_hash_is_caught(remote, proxy):
    remote.hand().serve(lambda _: "the true answer")
    market = remote.connect(url=proxy.url)
    proxy.alter = lambda reply: reply.replace(b"the true answer", b"a forged answer")

    with pytest.raises(WrongHash):
        market.post("work", reward="1", queue=remote.queue).result(timeout=60)
    with pytest.raises(WrongHash):
        list(market.map("work", [1], reward="1", queue=remote.queue))
    # It is not the worker's fault, so there is no dispute.
    assert remote.counts() == {"submitted": 2}


def test_a_transaction_that_has_expired_is_signed_again():
    with Sandbox() as box:
        operator = box.client("operator")
        box.advance(ms=3_600_000)
        operator.mint(operator.address, 1)
        assert operator.balance() == 1
