"""Heartbeats and news, over HTTP in JSON."""

import json

import pytest

from tests.server.client import answer_on


def beat(client, body):
    return answer_on(client.start("POST", "/v1/heartbeat", body if isinstance(body, bytes) else json.dumps(body)))


def test_a_worker_reports_is_listed_and_is_told_of_a_cancel(market):
    creator, worker = market.creator, market.worker()
    job = creator.do(**market.posting())["job"]
    worker.do("claim_job", job=job, holder="a1", heartbeats=True)
    following = creator.start_get("news", job=job, wait_ms=20_000)
    news = [{"job": job, "fraction": 1, "lines": ["☃"]}]
    body = {"queue": market.queue, "holders": ["a1"], "min_reward": "5", "started": [job], "news": news}
    assert beat(worker, body).ok()["stop"] == []
    assert answer_on(following).ok()["lines"] == ["☃"]
    (seen,) = creator.read("presence", queue=market.queue)["workers"]
    assert (seen["address"], seen["min_reward"], seen["running"], seen["online"]) == (worker.address, "5", 1, True)
    creator.do("cancel_job", job=job, running=True)
    assert beat(worker, body).ok()["cancelled"] == [job]


@pytest.mark.parametrize(
    "fields",
    [{"holders": []}, {"min_reward": 5}, {"news": [{"job": 1, "fraction": 2}]}, {"offers": {"a": []}}, {"typo": 1}],
)
def test_a_malformed_heartbeat_is_refused(market, fields):
    assert beat(market.worker(), {"queue": market.queue, "holders": ["a1"], **fields}).refusal == (400, "invalid")


def test_a_heartbeat_is_small_and_needs_a_token_even_in_public(either_market):
    market = either_market
    assert beat(market.anonymous, {"queue": market.queue, "holders": ["a1"]}).refusal == (401, "unauthenticated")
    assert beat(market.worker(), b"[" * 100_000).refusal == (400, "invalid")
    oversized = market.worker().start("POST", "/v1/heartbeat", headers={"content-length": "300000"})
    assert answer_on(oversized).refusal == (413, "too_large")
