"""Dramatiq on a Redis that syncs every write."""

import threading
import time

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from benchmarks import payloads, report, role_and_arguments


def _open(port):
    broker = RedisBroker(host="127.0.0.1", port=port, middleware=[])

    @dramatiq.actor(broker=broker, actor_name="noop")
    def noop(payload):
        pass

    return broker, noop


def setup(port):
    _open(port)[0].client.ping()


def consume(port, threads):
    dramatiq.Worker(_open(port)[0], worker_threads=threads, worker_timeout=50).start()
    print("ready", flush=True)
    threading.Event().wait()


def produce(port, jobs):
    broker, noop = _open(port)
    started = time.perf_counter()
    for text in payloads(jobs):
        noop.send(text)
    broker.join("default", interval=50)
    report(rate=jobs / (time.perf_counter() - started))


if __name__ == "__main__":
    role, arguments = role_and_arguments()
    globals()[role](**arguments)
