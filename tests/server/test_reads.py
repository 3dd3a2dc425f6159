"""Lists, history and the stream of changes."""

from itertools import pairwise

from tests.server.client import answer_on, attachment
from tests.server.market import CREDIT


def ids(records):
    return [record["id"] for record in records]


def follow(reader, after, **filters):
    """The states of the jobs that changed after a position, and the ids that are gone."""
    states, gone = {}, set()
    while True:
        page = reader.read("changes", after=after, **filters)
        states |= {job["id"]: job["state"] for job in page["jobs"]}
        gone |= set(page["gone_jobs"])
        after = page["through"]
        if after == page["position"]:
            return states, gone


def finish(market, worker, job):
    worker.do("claim_job", job=job)
    worker.do("submit_result", job=job, hash=attachment("result"))
    market.creator.do("approve_result", job=job)


def test_the_stream_resumes_from_every_position_also_after_a_restart(own_market):
    market, creator, worker = own_market, own_market.creator, own_market.worker()
    changed_at = {}

    def note(*jobs):
        changed_at.update(dict.fromkeys(jobs, market.position()))

    for _ in range(5):
        note(*market.post_many(1000))
    finish(market, worker, 1)
    note(1)
    creator.commit({"op": "cancel_job", "job": 2}, {"op": "close_job", "job": 2})
    note(2)
    worker.do("claim_job", job=3)
    note(3)
    states = dict.fromkeys(changed_at, "open") | {1: "completed", 3: "claimed"}
    end = market.position()

    def check_every_position():
        for after in range(end + 1):
            later = {job for job, position in changed_at.items() if position > after}
            expected = ({job: states[job] for job in later - {2}}, later & {2})
            assert follow(creator, after) == expected, after

    check_every_position()
    market.served.restart()
    check_every_position()
    assert follow(creator, 0, worker=worker.address) == ({1: "completed", 3: "claimed"}, {2})
    assert creator.get("changes", after=end + 100).refusal == (400, "invalid")


def test_the_stream_filters(market):
    start, worker, other = market.position(), market.worker(), market.member()
    done, waiting = market.post_many(2)
    elsewhere = market.post(queue=market.new_queue())
    others = other.do(**market.posting())["job"]
    task = other.do("create_task", queue=market.queue, kind="k", price="1")["task"]
    finish(market, worker, done)

    def matching(**filters):
        page = worker.read("changes", after=start, **filters)
        return sorted(ids(page["jobs"])), ids(page["tasks"])

    assert matching() == ([done, waiting, elsewhere, others], [task])
    assert matching(queue=market.queue) == ([done, waiting, others], [task])
    assert matching(creator=other.address) == ([others], [task])
    assert matching(creator=market.creator.address, queue=market.queue) == ([done, waiting], [])
    assert matching(worker=worker.address, only="jobs") == ([done], [])
    assert matching(states=["completed", "expired"], task_states="failed") == ([done], [])
    assert matching(only="tasks") == ([], [task])
    assert matching(about="bids") == ([], [])
    assert matching(about="answers") == ([done], [task])
    assert matching(about="answers", creator=market.creator.address) == ([done], [])
    other.do("open_bidding", task=task)
    assert matching(about="bids") == ([], [task])


def test_a_waiting_reader_is_woken_by_a_match_and_by_a_closed_job(market):
    reader, other = market.member(), market.member()
    for filters in ({}, {"queue": market.queue}, {"creator": market.creator.address}):
        connection = reader.start_get("changes", after=market.position(), wait_ms=20_000, **filters)
        other.do("transfer", to=reader.address, amount="1")
        job = market.post()
        assert ids(answer_on(connection).ok()["jobs"]) == [job]

        market.creator.do("cancel_job", job=job)
        connection = reader.start_get("changes", after=market.position(), wait_ms=20_000, **filters)
        closed_at = market.creator.commit({"op": "close_job", "job": job})["committed_at"]
        page = answer_on(connection).ok()
        assert (page["gone_jobs"], page["through"]) == ([job], closed_at), filters


def test_a_wait_that_ends_with_nothing_still_moves_on(market):
    start = market.position()
    market.post()
    page = market.creator.read("changes", after=start, queue="no-such-queue", wait_ms=50)
    assert (page["jobs"], page["through"]) == ([], start + 1)


def test_lists_are_paged_newest_first_and_filtered(market):
    creator, worker, other = market.creator, market.worker(), market.member()
    plain, odd = market.post_many(300), market.post_many(5, kind="null")
    keyed = other.do(**market.posting(idempotency_key="a key/é&="))["job"]
    finish(market, worker, plain[7])
    creator.do("cancel_job", job=plain[200])

    def listed(**filters):
        found, page = [], {}
        while (before := page.get("next", 2**62)) is not None:
            page = creator.read("jobs", queue=market.queue, before=before, limit=64, **filters)
            assert len(page["jobs"]) <= 64
            found += ids(page["jobs"])
        return found

    assert listed() == [*plain, *odd, keyed][::-1]
    assert listed(kind="null") == odd[::-1]
    assert listed(creator=other.address) == [keyed]
    assert listed(worker=worker.address) == [plain[7]]
    assert listed(states=["completed", "cancelled"]) == [plain[200], plain[7]]
    assert listed(states="open", kind="k", creator=creator.address) == [
        job for job in plain[::-1] if job not in (plain[7], plain[200])
    ]
    assert ids(creator.read("jobs", ids=[odd[0], 2**63 - 1, plain[7]])["jobs"]) == [odd[0], plain[7]]
    by_key = creator.read("jobs", queue=market.queue, creator=other.address, keys=["a key/é&=", "unused"])
    assert ids(by_key["jobs"]) == [keyed]
    assert creator.get("jobs", keys="unused").refusal == (400, "invalid")
    assert creator.get("jobs", colour="red").refusal == (400, "invalid")


def test_workers_are_paged(market):
    addresses = sorted(market.worker().address for _ in range(3))
    first = market.creator.read("workers", queue=market.queue, limit=2)
    second = market.creator.read("workers", queue=market.queue, limit=2, after=first["next"])
    assert [worker["address"] for worker in first["workers"] + second["workers"]] == addresses
    assert second["next"] is None


def history(reader, **subject):
    events, page = [], {"next": 0}
    while page["next"] is not None:
        page = reader.read("history", after=page["next"], **subject)
        events += [event | {"time_ms": moment["time_ms"]} for moment in page["moments"] for event in moment["events"]]
    return events


def test_history_has_a_jobs_timeline_after_it_is_closed(market):
    worker, (job, _) = market.worker(), market.post_many(2)
    finish(market, worker, job)
    market.creator.do("close_job", job=job)
    events = history(worker, job=job)
    assert [(event["what"], event["amount"]) for event in events] == [
        ("posted", "2100"),
        ("claimed", "0"),
        ("submitted", "0"),
        ("paid", "100"),
        ("closed", "2000"),
    ]
    paid_ms = events[3]["time_ms"]
    assert history(worker, job=job, since_ms=paid_ms) == [event for event in events if event["time_ms"] >= paid_ms]
    assert history(worker, job=job, until_ms=paid_ms) == [event for event in events if event["time_ms"] < paid_ms]


def test_a_keys_history_is_paged_and_ends_at_its_wallet(market):
    payer = market.creator
    for _ in range(6):
        payer.commit(*[{"op": "transfer", "to": market.arbiter.address, "amount": "1"}] * 1000)
    assert payer.read("history", address=payer.address)["next"] is not None
    balances = [int(event["wallet"]) for event in history(payer, address=payer.address)]
    assert (balances[0], balances[-1]) == (CREDIT, payer.wallet())
    assert [before - after for before, after in pairwise(balances)] == [1] * 6000
