"""A claim that finds nothing waits on the server."""

from tests.server.client import answer_on, attachment, content, id_of, sha256
from tests.support.processes import eventually


def start_waiting(market, worker, sent=None, **filters):
    waiting = market.takers(reward=10**9)
    connection = worker.start_post(sent or worker.sign(market.claim(**filters), wait_ms=20_000))
    eventually(lambda: market.takers(reward=10**9) > waiting)
    return connection


def give_back(worker, receipt):
    worker.commit(*[{"op": "fail_job", "job": job["id"]} for job in receipt["jobs"]])


def test_it_is_served_and_first_logged_in_the_commit_that_creates_its_job(market):
    worker, payload = market.worker(), attachment("payload")
    position = market.position()
    connection = start_waiting(market, worker)
    assert market.position() == position

    posted = market.creator.commit(market.posting(payload_hash=sha256(payload)), attachments=[payload])
    receipt, job = answer_on(connection).ok(), posted["outcomes"][0]["job"]
    assert receipt["committed_at"] == posted["committed_at"] == position + 1
    assert receipt["outcomes"][0]["jobs"] == [job]
    assert content(receipt["payloads"][str(job)]) == "payload"
    give_back(worker, receipt)


def test_a_job_goes_to_the_longest_waiting_claim_that_it_fits(market):
    picky, first, second = market.worker(), market.worker(), market.worker()
    connections = [start_waiting(market, picky, min_reward="101"), *(start_waiting(market, w) for w in (first, second))]
    market.post(kind="other", reward="100")
    market.post(reward="100")
    market.post(reward="101")
    for worker, connection, job in zip(
        (picky, first, second), connections, [("k", "101"), ("other", "100"), ("k", "100")], strict=True
    ):
        receipt = answer_on(connection).ok()
        assert [(claimed["kind"], claimed["reward"]) for claimed in receipt["jobs"]] == [job]
        give_back(worker, receipt)


def test_it_is_dropped_when_its_connection_goes(market):
    start_waiting(market, market.worker()).close()
    eventually(lambda: market.takers() == 0)
    assert market.creator.job(market.post())["state"] == "open"


def test_a_resend_joins_the_wait_and_claims_once(market):
    worker = market.worker()
    sent = worker.sign(market.claim(), wait_ms=20_000)
    first, second = start_waiting(market, worker, sent), worker.start_post(sent)
    jobs = market.post_many(2)
    receipts = [answer_on(first).ok(), answer_on(second).ok(), worker.post(sent).ok()]
    assert [receipt["outcomes"][0]["jobs"] for receipt in receipts] == [jobs[:1]] * 3
    assert worker.job(jobs[1])["state"] == "open"
    give_back(worker, receipts[0])


def test_a_resend_without_a_wait_ends_the_wait(market):
    worker = market.worker()
    sent = worker.sign(market.claim(), wait_ms=20_000)
    connection = start_waiting(market, worker, sent)
    ended = worker.post(sent | {"wait_ms": 0}).ok()
    assert ended["outcomes"][0]["jobs"] == []
    assert answer_on(connection).ok()["committed_at"] == ended["committed_at"]
    assert market.takers() == 0


def test_one_that_expires_while_it_waits_leaves_no_trace(market):
    worker = market.worker()
    position = market.position()
    sent = worker.sign(market.claim(), wait_ms=20_000, lifetime_ms=200)
    assert worker.post(sent).refusal == (410, "expired")
    assert market.position() == position
    assert worker.read("fate", id=id_of(sent), expires_ms=worker.now() - 1)["status"] == "never"


def test_a_claim_that_is_refused_does_not_wait(market):
    outsider = market.member()
    receipt = outsider.post(outsider.sign(market.claim(), wait_ms=20_000)).ok()
    assert receipt["outcomes"][0]["code"] == "not_registered"


def test_a_delayed_job_wakes_it(market):
    worker = market.worker()
    connection = start_waiting(market, worker)
    job = market.post(not_before=worker.now() + 200)
    receipt = answer_on(connection).ok()
    assert receipt["outcomes"][0]["jobs"] == [job]
    assert receipt["now_ms"] >= receipt["jobs"][0]["not_before"]
    give_back(worker, receipt)
