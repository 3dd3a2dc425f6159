"""The order book gives the jobs that sorting them all would."""

import random
from itertools import islice

import pytest

from piecework.protocol.records import Job
from piecework.rules.book import Book


@pytest.mark.parametrize("seed", range(10))
def test_claims_with_and_without_kinds_get_the_best_jobs(seed):
    rng, jobs = random.Random(seed), {}
    book = Book(jobs)
    for _ in range(1000):
        if not jobs or rng.random() < 0.5:
            id, kind, reward, priority = len(jobs) + 1, rng.choice("abcde"), rng.randint(1, 5), rng.randint(0, 1)
            jobs[id] = Job(id, "queue", kind, "creator", reward, 1, 1, 0, priority, 0, 0, None)
            book.offer([jobs[id]], 0)
        elif rng.random() < 0.2:
            job = rng.choice(list(jobs.values()))
            job.state = "claimed" if job.state == "open" else "open"
            if job.state == "open":
                book.offer([job], 0)
        else:
            kinds, least, limit = rng.choice([None, rng.sample("abcdef", 2)]), rng.randint(0, 5), rng.randint(1, 3)
            fitting = [
                job
                for job in jobs.values()
                if job.state == "open" and job.reward >= least and (kinds is None or job.kind in kinds)
            ]
            claimed = []
            for job in islice(book.best_first("queue", kinds, least, 0), limit):
                job.state = "claimed"
                claimed.append(job)
            assert claimed == sorted(fitting, key=lambda job: (-job.reward, -job.priority, job.id))[:limit]
