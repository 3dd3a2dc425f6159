"""How busy a worker stays when the market is far away: python -m benchmarks.far_worker

One worker with default settings runs a plain handler that sleeps, behind a relay that adds the round trip. Busy is the
time inside the handler, over the time from the first job's start to the last one's end.
"""

import argparse
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.harness import Stage
from tests.support.relay import Relay

WORKER = """
import time
import piecework

worker = piecework.Worker()

@worker.handler("sleep")
def sleep(seconds):
    started = time.monotonic()
    time.sleep(seconds)
    return [started, time.monotonic()]

worker.run()
"""


def busy_share(python, round_trip_s, job_s, seconds):
    with tempfile.TemporaryDirectory() as folder, closing(Stage(Path(folder))) as site:
        site.open_market(None)
        with Relay(site.server.port, round_trip_s=round_trip_s) as relay, site.connect() as market:
            site.spawn(python, "-c", WORKER, env=site.env | {"PIECEWORK_URL": relay.url}).wait_for("Working on")
            # The creator's checks would have the only worker do some jobs twice, or wait for another.
            jobs = market.map("sleep", [job_s] * round(seconds / job_s), reward="0.01", verify=False)
            spans = [job.result() for job in jobs]
    elapsed_s = max(end for _, end in spans) - min(start for start, _ in spans)
    return sum(end - start for start, end in spans) / elapsed_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--round-trip-ms", type=float, default=100)
    parser.add_argument("--job-ms", type=float, nargs="+", default=[10, 200])
    parser.add_argument("--seconds", type=float, default=30, help="of work in each measurement")
    parser.add_argument("--python", default=sys.executable, help="that runs the worker, to compare releases")
    options = parser.parse_args()
    for job_ms in options.job_ms:
        share = busy_share(options.python, options.round_trip_ms / 1000, job_ms / 1000, options.seconds)
        print(f"{options.round_trip_ms:g} ms away, jobs of {job_ms:g} ms: {share:.1%} busy")


if __name__ == "__main__":
    main()
