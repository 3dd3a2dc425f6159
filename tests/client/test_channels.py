"""A client moves to channels by itself, and loses nothing where they fail."""

import os

import pytest

import piecework
from piecework.protocol.queries import ListJobs, ListQueues
from tests.support.processes import eventually


def on_a_channel(remote, proxy):
    proxy.channels = "passes"
    market = remote.connect(url=proxy.url)
    eventually(lambda: market.read(ListQueues(remote.queue)) and proxy.messages > 1)
    return market


def test_transactions_refusals_and_large_replies_cross_a_channel(remote, proxy):
    market, payload = on_a_channel(remote, proxy), os.urandom(300_000)
    job = market.post("work", payload, reward="1", queue=remote.queue)
    assert proxy.transactions == 1

    before = proxy.messages
    assert market.read(ListJobs(ids=(job.id,), include=("payloads",))).payloads[job.id].endswith(payload)
    job.cancel()
    with pytest.raises(piecework.Refused) as refused:
        market.read(ListJobs(keys=("a",)))
    assert refused.value.code == "invalid"
    assert (proxy.transactions, proxy.messages - before) == (1, 3)


def test_a_reply_that_a_channel_loses_is_asked_for_again_and_paid_once(remote, proxy):
    market = on_a_channel(remote, proxy)
    proxy.lose_replies = 1
    market.transfer(remote.operator.address, 5)
    assert (proxy.lose_replies, remote.spent()) == (0, 5)


@pytest.mark.parametrize("channels", ["refuses", "swallows"])
def test_http_carries_everything_where_a_proxy_passes_no_channel(remote, proxy, channels):
    proxy.channels = channels
    market = remote.connect(url=proxy.url, patience=0)
    for _ in range(40):
        market.transfer(remote.operator.address, 1)
    assert (proxy.transactions, proxy.upgrades, remote.spent()) == (40, 1, 40)
