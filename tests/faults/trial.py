"""One run: a load, faults spread over all of it, and the checks after each."""

import random
import statistics
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

import piecework
from piecework.audit import Auditor
from piecework.protocol.queries import GetLog
from tests.faults.actors import PATIENCE_S
from tests.faults.checks import Checker
from tests.faults.deployment import Deployment
from tests.faults.faults import JOB_TIMEOUT_S
from tests.faults.load import JOURNALS, Load


@dataclass
class Report:
    tally: Counter
    faults: Counter = field(default_factory=Counter)
    seconds_until_served: dict = field(default_factory=lambda: defaultdict(list))
    under_load: int = 0
    audit: str = ""

    def __str__(self):
        tally = self.tally
        lines = [f"{'fault':20}{'times':>6}   seconds until served again (median, longest)"]
        for name, times in sorted(self.faults.items()):
            waits = self.seconds_until_served.get(name)
            lines.append(
                f"{name:20}{times:6}" + (f"   {statistics.median(waits):.2f}, {max(waits):.2f}" if waits else "")
            )
        lines += [
            f"{self.faults.total()} faults, {self.under_load} of them with jobs under way",
            f"{tally['jobs']:,} jobs, each posted once and paid once",
            f"{tally['instructions']:,} acknowledged instructions in {tally['transactions']:,} transactions, all kept",
            f"no live worker slashed: {tally['saved']:,} results came in time only thanks to `resume`, "
            f"and {tally['given back']:,} jobs were given back",
            f"behind a poor link: {tally['files']:,} files reversed and checked, and {tally['cancels']:,} jobs "
            f"cancelled, of which {tally['cancels paid']:,} were running and paid their share",
            f"races with the deadline: {tally['races paid']:,} paid, {tally['races slashed']:,} slashed, none both",
            f"audit: {self.audit}",
        ]
        return "\n".join(lines)


def shuffled_rounds(kinds, count, seed):
    """`count` faults in which every kind has its turn before any has another."""
    dice, plan = random.Random(seed), []
    while len(plan) < count:
        plan += dice.sample(kinds, len(kinds))
    return plan[:count]


def run(site, database, jobs, plan, seed, say=print):
    """PIECEWORK_HOME has to be the site's. The seed fixes every choice, but not how the processes interleave."""
    dice = random.Random(seed)
    with ExitStack() as stack:
        deployment = stack.enter_context(closing(Deployment(site, database, dice)))
        stack.callback(site.close)
        deployment.start()
        site.url = deployment.urls
        load = stack.enter_context(closing(Load(site, deployment.servers)))
        reader = stack.enter_context(piecework.connect(site.url, "operator", patience=PATIENCE_S))
        checker, auditor = Checker(load.live_workers, JOB_TIMEOUT_S * 1000, load.far_worker), Auditor()
        report = Report(checker.tally)

        def moment(finished):
            load.order(jobs * number // len(plan) - load.ordered.total())
            load.await_finished(finished)
            report.under_load += load.finished < load.ordered.total()

        for number, fault in enumerate(plan, 1):
            started = time.monotonic()
            finished = int(jobs * (number - 1 + dice.uniform(0.05, 0.6)) / len(plan))
            seconds = fault(deployment, random.Random(dice.random()), partial(moment, finished))
            report.faults[fault.__name__] += 1
            if seconds is not None:
                report.seconds_until_served[fault.__name__].append(seconds)
            deployment.await_health()
            load.await_finished(load.ordered.total())
            _check(load, reader, checker, auditor)
            say(f"{number}/{len(plan)} {fault.__name__}: {load.finished:,} jobs, {time.monotonic() - started:.1f} s")

        load.await_far_work()
        _check(load, reader, checker, auditor)
        assert checker.tally["jobs"] == jobs
        report.audit = site.run("audit", "--url", site.url, timeout=None).stdout.strip()
    return report


def _check(load, reader, checker, auditor):
    load.require_alive()
    journals = [load.new_lines(journal) for journal in JOURNALS]
    page = reader.read(GetLog(checker.position))
    end = page.head.position
    while page.entries:
        for entry in page.entries:
            auditor.check(entry)
            checker.entry(entry)
        if checker.position >= end:
            break
        page = reader.read(GetLog(checker.position))
    for check, lines in zip((checker.receipt, checker.result, checker.file, checker.cancel), journals, strict=True):
        for line in lines:
            check(line)
    for name in load.creators:
        posted = checker.posted[load.addresses[name]]
        assert posted == load.ordered[name], f"{load.ordered[name]} jobs were ordered, and {posted} were posted"
