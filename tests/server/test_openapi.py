"""The API keeps to its OpenAPI document, whatever it is sent."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from piecework.protocol.queries import QUERIES
from tests.server.client import ROLES, answer_on, attachment, id_of

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
SEED = int(os.environ.get("FUZZ_SEED", 1))
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))


@pytest.fixture
def document(market):
    return answer_on(market.anonymous.start("GET", "/openapi.json")).ok()


def test_the_document_is_valid_and_has_every_route(document):
    schemathesis.openapi.from_dict(document).validate()
    assert set(document["paths"]) == {"/v1/transactions", "/v1/files/{sha256}", *(query.path for query in QUERIES)}


def test_generated_requests_get_documented_answers_and_move_nothing(market, document):
    schema, reader = schemathesis.openapi.from_dict(document), market.creator
    market.post()
    before = market.money()
    for path, methods in document["paths"].items():
        operation = schema[path][next(iter(methods))]

        @seed(SEED)
        @settings(
            max_examples=30 * ROUNDS,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy() | operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE))
        def check(case):
            if isinstance(case.query, dict) and "wait_ms" in case.query:
                case.query["wait_ms"] = 1
            case.call_and_validate(market.served.url, headers=reader.headers, checks=CHECKS, timeout=100)

        check()
    assert market.money() == before


def test_full_records_match_the_document(market, document):
    """Generated requests mostly find nothing, so these ask for records with every field set."""
    schema, creator, worker = schemathesis.openapi.from_dict(document), market.creator, market.worker()
    start, job = market.position(), market.post(idempotency_key="key")
    worker.do("claim_job", job=job, holder="process")
    worker.do("fail_job", job=job, reason_hash=attachment("error"))
    claim = worker.sign(market.claim(), {"op": "burn", "amount": "0"})
    schema["/v1/transactions"]["post"].Case(body=claim).call_and_validate(
        market.served.url, headers=worker.headers, checks=CHECKS
    )
    worker.do("submit_result", job=job, hash=attachment("result"))
    creator.do("dispute_result", job=job, reason_hash=attachment("reason"))
    market.arbiter.do("resolve_dispute", job=job, worker_wins=True)
    task = creator.do("create_task", queue=market.queue, kind="k", price="9", bidding_ms=3_600_000)["task"]
    creator.do("open_bidding", task=task)
    worker.do("place_bid", task=task, price="5")
    reads = {
        "jobs": {"ids": [job], "include": ROLES},
        "tasks": {"ids": [task]},
        "changes": {"after": start, "include": ROLES},
        "history": {"job": job},
        "balance": {"address": worker.address},
        "fate": {"id": id_of(claim)},
        "log": {"after": start},
        "takers": {"queue": market.queue, "kind": "k", "reward": "1"},
        "heartbeat": {"queue": market.queue, "holders": ["one"], "min_reward": "1", "started": [job]},
        "run": {"id": "a", "at_ms": 1, "queue": market.queue, "kind": "k", "spent": "5"},
        "news": {"job": job},
        "why": {"task": task},
        "events": {"address": worker.address, "about": "losses"},
    }
    for query in QUERIES:
        fields = reads.get(query.path.removeprefix("/v1/"), {})
        sent = {"body": fields, "media_type": "application/json"} if query.method == "POST" else {"query": fields}
        case = schema[query.path][query.method].Case(**sent)
        assert case.call_and_validate(market.served.url, headers=creator.headers, checks=CHECKS).status_code == 200
