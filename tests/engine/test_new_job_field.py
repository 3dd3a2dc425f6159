"""A field that is added to `Job` survives a crash, with no change to how jobs are stored."""

import subprocess
import sys

# In a process of its own, since the field has to be there before the store is imported.
SCRIPT = """
from piecework.protocol import records

class Job(records.Job):
    marks: tuple[records.Vote, ...] = ()

records.Job = Job

from piecework.engine import checkpoint
from piecework.rules import claims
from piecework.testing import Sandbox
from tests.rules.table import Table

def start_and_mark(market, queue, jobs, start=claims.start):
    start(market, queue, jobs)
    jobs[0].marks = (records.Vote(jobs[0].worker, True),)

claims.start, checkpoint.LAG_S = start_and_mark, 3600
with Sandbox() as box:
    table = Table(box)
    table.open(table.wes)
    job = table.claimed()
    box.restart()
    assert table.job(job, "marks") == (records.Vote(table.wes.address, True),), table.job(job, "marks")
"""


def test_a_field_that_a_claim_sets_is_recovered(pytestconfig):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
