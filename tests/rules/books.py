"""What must be true of a snapshot, worked out from its jobs and tasks alone."""

from collections import Counter

LIVE = ("open", "claimed", "submitted", "disputed")


def check_books(snapshot):
    """`snapshot` is from `table.snapshot_of`, or has no schedule."""
    assert sum(snapshot["wallets"].values()) + sum(snapshot["vaults"].values()) == snapshot["supply"]
    escrowed = Counter()
    for queue in snapshot["queues"].values():
        escrowed += _check_vault(snapshot, queue)
    jobs = snapshot["jobs"].values()
    for address, account in snapshot["accounts"].items():
        assert account["wallet"] >= 0
        assert account["escrowed"] == escrowed[address]
        assert account["unreviewed"] == sum(job["creator"] == address and job["state"] == "submitted" for job in jobs)
        assert account["disputes_open"] == _open_disputes(job for job in jobs if job["creator"] == address)
    for worker in snapshot["workers"].values():
        _check_worker(worker, [job for job in jobs if (job["queue"], job["worker"]) == _name(worker)])
    for task in snapshot["tasks"].values():
        _check_task(task, [job for job in jobs if job["task"] == task["id"]])
    for job in jobs:
        assert bool(job["due_ms"]) == (job["state"] in ("claimed", "submitted", "disputed") or _is_ending(job))
        if job["state"] in LIVE:
            _check_after(job, [snapshot["jobs"][id] for id in set(job["after"])] if not job["failed_after"] else None)
        assert job["retry_count"] <= job["max_retries"]
        assert not job["heartbeats"] or job["state"] == "claimed" or _is_bid(job)
        assert bool(job["retry_count"]) <= len(set(job["failed_by"])) == len(job["failed_by"]) <= job["retry_count"] + 1
        assert not job["task"] or job["task"] in snapshot["tasks"]


def _is_ending(job):
    return job["state"] == "open" and bool(job["rejected_by"] or job["failed_after"])


def _check_after(job, earlier):
    assert job["state"] == "open" or not job["waiting_for"]
    if earlier is not None:
        assert job["waiting_for"] == sum(one["state"] != "completed" for one in earlier)
        assert all(one["state"] in (*LIVE, "completed") and one["creator"] == job["creator"] for one in earlier)


def _name(worker):
    return worker["queue"], worker["address"]


def _open_disputes(jobs):
    return sum(job["state"] == "disputed" and job["creator"] != job["worker"] for job in jobs)


def _is_bid(job):
    return job["task"] and job["state"] == "open"


def _check_vault(snapshot, queue):
    """Returns what each creator has in it."""
    name, rent = queue["name"], queue["terms"].job_rent
    jobs = [job for job in snapshot["jobs"].values() if job["queue"] == name]
    tasks = [task for task in snapshot["tasks"].values() if task["queue"] == name]
    assert Counter(queue["jobs"]) == Counter(job["state"] for job in jobs)
    assert queue["disputes_open"] == queue["jobs"]["disputed"]
    assert Counter(queue["tasks"]) == Counter(task["state"] for task in tasks)

    escrowed, bonds, bidding = Counter(), 0, 0
    for job in jobs:
        bond = job["reward"] * queue["terms"].dispute_bond_bps // 10_000 if job["state"] == "disputed" else 0
        bonds += bond
        if not _is_bid(job):
            escrowed[job["creator"]] += rent + bond + (job["reward"] if job["state"] in LIVE else 0)
    for task in tasks:
        escrow = task["seats"] * (task["price"] + rent) if task["state"] == "accepting_bids" else 0
        assert task["escrow"] == escrow
        escrowed[task["creator"]] += rent + escrow
        bidding += escrow and escrow - rent * len(task["bids"])
    schedules = [one for one in snapshot.get("schedules", {}).values() if one.job.queue == name]
    for one in schedules:
        assert one.left == one.budget - one.fired * one.job.reward >= 0
        assert one.escrow == one.left + (one.left // one.job.reward + 1) * rent
        escrowed[one.creator] += one.escrow
    assert queue["scheduled"] == sum(one.escrow for one in schedules)
    stakes = sum(snapshot["stakes"][name].values())
    assert (queue["stakes"], queue["bonds"], queue["bidding"]) == (stakes, bonds, bidding)
    assert queue["vault"] == stakes + escrowed.total()
    return escrowed


def _check_worker(worker, jobs):
    active = [job["slash"] for job in jobs if job["state"] == "claimed" or _is_bid(job)]
    unsettled = [job["slash"] for job in jobs if job["state"] in LIVE]
    assert (worker["active"], worker["active_slash"]) == (len(active), sum(active))
    assert (worker["unsettled"], worker["unsettled_slash"]) == (len(unsettled), sum(unsettled))
    assert worker["disputes_open"] == _open_disputes(jobs)
    assert worker["stake"] >= 0
    assert worker["registered"] or not (worker["stake"] or unsettled)


def _check_task(task, jobs):
    assert task["jobs"] == [job["id"] for job in jobs]
    assert Counter(task["counts"]) == Counter(job["state"] for job in jobs)
    assert sorted(task["delivered"]) == sorted(job["worker"] for job in jobs if job["result_hash"])
    assert len(set(task["delivered"])) == len(task["delivered"])
    assert len({bid.worker for bid in task["bids"]}) == len(task["bids"]) <= task["seats"]
    standing_bids = {(job["worker"], job["reward"], job["id"]) for job in jobs if _is_bid(job)}
    seats = {(bid.worker, bid.price, bid.job) for bid in task["bids"]}
    assert standing_bids == (seats if task["state"] == "accepting_bids" else set())
    assert all(bid.price <= task["ceiling"] <= task["price"] for bid in task["bids"])
    assert task["state"] == "bidding_closed" or not task["counts"].get("claimed")
