"""A short run of the fault test. `python -m tests.faults` is the long one, and adds the slower faults."""

import shutil

import pytest

from tests.faults import faults, trial

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("prlimit", "pgrep"))), reason="the full disk needs prlimit and pgrep"
)

SHARED = [faults.kill_writer, faults.lose_replies, faults.clock_leaps, faults.clock_falls_back, faults.fill_disk]
POSTGRES = [faults.freeze_writer, faults.lose_commit, faults.crash_postgres, faults.promote_standby]


def survives(site, database, kinds):
    jobs = 1000 * len(kinds)
    report = trial.run(site, database, jobs, trial.shuffled_rounds(kinds, len(kinds), seed=1), seed=1)
    assert report.tally["jobs"] == jobs
    assert report.under_load > 0
    assert report.tally["files"] > 0
    assert report.tally["cancels paid"] > 0


def test_one_node_on_sqlite(site):
    survives(site, "sqlite", [*SHARED, faults.kill_twice, faults.drop_far_link])


@pytest.mark.usefixtures("postgres")
@pytest.mark.timeout(300)
def test_three_nodes_on_postgres(site):
    survives(site, "postgres", SHARED + POSTGRES)
