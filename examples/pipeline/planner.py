"""The first and last stages of split, embed, merge. Run it on your own machine, since `split` spends your money.

The middle stage is for anybody's workers, such as ../long_jobs/worker.py.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy

import piecework

worker = piecework.Worker()
market: piecework.Market


@dataclass
class Paths:
    texts: str
    vectors: str


@worker.setup
def connect() -> None:
    global market
    market = piecework.connect()


def own_job() -> int:
    """The running job's id. These handlers use this machine's files and wallet, so they serve nobody else."""
    job = piecework.current_job()
    if job.creator != market.account:
        raise piecework.Reject("this worker serves only its own account.")
    return job.id


@worker.handler("split")
def split(paths: Paths) -> int:
    tick = own_job()
    texts = Path(paths.texts).read_text(encoding="utf-8").splitlines()
    # If this job runs again after a kill, the keys find the jobs that it has posted, and nothing is paid twice.
    parts = [
        market.post("embed", text, reward="0.01", review=0, idempotency_key=f"embed-{tick}-{line}")
        for line, text in enumerate(texts)
    ]
    options = {"after": parts, "workers": [market.account], "idempotency_key": f"merge-{tick}"}
    return market.post("merge", paths, reward="0.01", review=0, **options).id


@worker.handler("merge")
def merge(paths: Paths) -> int:
    own_job()
    vectors = piecework.current_job().inputs
    numpy.save(paths.vectors, numpy.stack(vectors))
    return len(vectors)


if __name__ == "__main__":
    worker.run()
