"""huey on SQLite, syncing every commit."""

import time

from huey import SqliteHuey

from benchmarks import payloads, report, role_and_arguments


def _open(path):
    huey = SqliteHuey(filename=path, fsync=True, results=False, timeout=60)

    @huey.task(name="noop")
    def noop(payload):
        pass

    return huey, noop


def setup(path):
    _open(path)


def consume(path, processes):
    consumer = _open(path)[0].create_consumer(
        workers=processes, worker_type="process", periodic=False, initial_delay=0.01, max_delay=0.01
    )
    print("ready", flush=True)
    consumer.run()


def produce(path, jobs):
    huey, noop = _open(path)
    started = time.perf_counter()
    for text in payloads(jobs):
        noop(text)
    while huey.pending_count():
        time.sleep(0.05)
    report(rate=jobs / (time.perf_counter() - started))


if __name__ == "__main__":
    role, arguments = role_and_arguments()
    globals()[role](**arguments)
