"""Piecework and its peers, timed side by side. See docs/performance.md."""

import json
import sys

PAYLOAD_BYTES = 100


def payloads(count):
    """Distinct texts of 100 bytes."""
    return (f"{number:0{PAYLOAD_BYTES}d}" for number in range(count))


def report(**figures):
    """How a child process hands its figures to the harness."""
    print(json.dumps(figures), flush=True)


def percentiles(samples_ms):
    ordered = sorted(samples_ms)
    return {"p50_ms": ordered[len(ordered) // 2], "p99_ms": ordered[len(ordered) * 99 // 100]}


def role_and_arguments():
    """A child's command line is its role and then its arguments as JSON."""
    return sys.argv[1], json.loads(sys.argv[2])
