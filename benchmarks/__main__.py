"""`make bench`: every system in turn, round after round, and then medians, spread and ratios."""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks import measures as m
from benchmarks.large_market import large_market
from tests.support.postgres import Cluster

# Both sides get the same server. Nothing here weakens durability.
_POSTGRES_SETTINGS = ("shared_buffers = 1GB", "max_wal_size = 8GB")

# Ours, theirs, and the figure. A name that ends in a comma stands for the best of the runs that start with it.
_RATIOS = [
    ("jobs: Piecework, untuned, reward 0.01", "jobs: PGQueuer,", "rate"),
    ("jobs: Piecework, untuned, reward 0.25", "jobs: PGQueuer,", "rate"),
    ("jobs: Piecework, PostgreSQL", "jobs: PGQueuer,", "rate"),
    ("jobs: Piecework, PostgreSQL, named run", "jobs: PGQueuer,", "rate"),
    ("jobs: Piecework, SQLite", "jobs: huey,", "rate"),
    ("jobs: Piecework, PostgreSQL", "jobs: Procrastinate,", "rate"),
    ("jobs: Piecework, PostgreSQL", "jobs: Dramatiq,", "rate"),
    ("start: Piecework", "start: PGQueuer", "p50_ms"),
    ("start: Piecework", "start: PGQueuer", "p99_ms"),
    ("keys: Piecework", "keys: PGQueuer,", "rate"),
    ("fronts: plain functions", "jobs: Piecework, PostgreSQL", "rate"),
    ("fronts: piecework map", "jobs: Piecework, PostgreSQL", "rate"),
    ("loop: Piecework", "loop: PGQueuer", "rate"),
    ("program: Piecework", "program: xargs", "rate"),
    ("slow sync: Piecework", "slow sync: PGQueuer", "rate"),
    ("slow sync, loop: Piecework", "slow sync, loop: PGQueuer", "rate"),
    ("auctions: three seats", "jobs: Piecework, PostgreSQL", "cpu_us"),
    ("mib: PostgreSQL", "mib: a file", "rate"),
    ("mib: SQLite", "mib: a file", "rate"),
]


def _runs(pg, scale):
    """The measurements that are repeated every round, and those that are taken once."""

    def n(count):
        return max(20, int(count * scale))

    def slowly(measure, *arguments):
        return partial(m.with_slow_sync, pg, partial(measure, pg, *arguments))

    jobs = n(100_000)
    repeated = {
        "jobs: Piecework, PostgreSQL": partial(m.ours, pg, jobs),
        "jobs: PGQueuer, 1 consumer, batches of 1,000": partial(m.pgqueuer, pg, jobs, 1, 1000),
        "jobs: Piecework, PostgreSQL, named run": partial(m.ours, pg, jobs, name="run"),
        "jobs: PGQueuer, 2 consumers, batches of 1,000": partial(m.pgqueuer, pg, jobs, 2, 1000),
        "jobs: Piecework, SQLite": partial(m.ours, None, jobs),
        "jobs: huey, 2 processes": partial(m.huey, n(10_000), 2),
        "jobs: Piecework, untuned, reward 0.01": partial(m.ours_untuned, pg, jobs, "0.01"),
        "jobs: Piecework, untuned, reward 0.25": partial(m.ours_untuned, pg, n(10_000), "0.25"),
        "jobs: Procrastinate, 2 consumers": partial(m.procrastinate, pg, n(2000), 2, 4),
        "jobs: Dramatiq, 8 threads": partial(m.dramatiq, n(5000), 1, 8),
        "start: Piecework": partial(m.ours_starting, pg, n(2000)),
        "start: PGQueuer": partial(m.pgqueuer_starting, pg, n(2000)),
        "keys: Piecework": partial(m.ours, pg, n(4000), "many_keys", keys=200),
        "keys: PGQueuer, 200 callers": partial(m.pgqueuer_singly, pg, n(4000), 200, 1),
        "keys: PGQueuer, 1 caller": partial(m.pgqueuer_singly, pg, n(4000), 1, 1),
        "fronts: plain functions": partial(m.ours, pg, jobs, handler="noop_plain"),
        "fronts: piecework map": partial(m.ours_command, pg, jobs),
        "loop: Piecework": partial(m.ours_posting, pg, n(2000)),
        "loop: PGQueuer": partial(m.pgqueuer_singly, pg, n(4000), 1, 0),
        "program: Piecework": partial(m.ours_program, pg, n(4000)),
        "program: xargs": partial(m.xargs, n(4000)),
        "auctions: three seats": partial(m.ours_auctions, pg, n(15_000)),
        "mib: PostgreSQL": partial(m.ours_large, pg, n(300)),
        "mib: SQLite": partial(m.ours_large, None, n(300)),
        "mib: a file": partial(m.file_writes, n(300)),
    }
    once = {
        "far: a worker 100 ms away": partial(m.ours_untuned, pg, n(5000), "0.01", round_trip_s=0.1),
        "crowd: 50 workers": partial(m.ours_untuned, pg, n(50_000), "0.01", workers=50),
        "slow sync: Piecework": slowly(m.ours_untuned, n(50_000), "0.01"),
        "slow sync: PGQueuer": slowly(m.pgqueuer, jobs, 2, 1000),
        "slow sync, loop: Piecework": slowly(m.ours_posting, n(1000)),
        "slow sync, loop: PGQueuer": slowly(m.pgqueuer_singly, n(1000), 1, 0),
        "mib: SQLite, ten times as many": partial(m.ours_large, None, n(3000)),
        "audit: PostgreSQL": partial(m.ours_audited, pg, n(300_000)),
        "audit: SQLite": partial(m.ours_audited, None, n(300_000)),
        "commands: start-up": partial(m.ours_commands, None),
        "markets: two on two nodes": partial(m.ours_twice, pg, jobs),
        "large: PostgreSQL": partial(large_market, pg, n(1_000_000), max(100, n(1000) // 100 * 100), jobs),
    }
    return repeated, once


def _summarize(samples):
    medians = {
        name: {figure: statistics.median(values) for figure, values in figures.items()}
        for name, figures in samples.items()
    }
    print()
    for name, figures in samples.items():
        print(name)
        for figure, values in figures.items():
            spread = f"({_show(min(values))} to {_show(max(values))})" if len(values) > 1 else ""
            print(f"    {figure:20}{_show(medians[name][figure]):>10}  {spread}")
    print()
    for ours, theirs, figure in _RATIOS:
        rivals = [name for name in medians if (name.startswith(theirs) if theirs.endswith(",") else name == theirs)]
        if ours in medians and rivals:
            best = max(rivals, key=lambda name: medians[name][figure])
            print(f"{medians[ours][figure] / medians[best][figure]:6.2f}x  {figure} of [{ours}] to [{best}]")
    return medians


def _show(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run only the measurements whose names contain one of these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every count of jobs")
    parser.add_argument("--json", type=Path, help="write every sample here")
    parser.add_argument("--chart", type=Path, help="draw the rates of plain jobs here")
    options = parser.parse_args()

    samples = defaultdict(lambda: defaultdict(list))
    with closing(Cluster(*_POSTGRES_SETTINGS)) as cluster:
        repeated, once = _runs(cluster, options.scale)
        for name, measure in [*repeated.items()] * options.rounds + [*once.items()]:
            if not options.only or any(part in name for part in options.only):
                figures = measure()
                print(name, *(f"{key}={_show(value)}" for key, value in figures.items()), file=sys.stderr, flush=True)
                for figure, value in figures.items():
                    samples[name][figure].append(value)
    medians = _summarize(samples)
    if options.json:
        options.json.write_text(json.dumps(samples, indent=1))
    if options.chart:
        from benchmarks.chart import draw

        draw(
            {name[6:]: figures["rate"] for name, figures in medians.items() if name.startswith("jobs: ")}, options.chart
        )


main()
