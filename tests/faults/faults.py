"""The faults. Each waits for its `moment` in the load, strikes, and undoes itself.

One that takes the market away returns the seconds from when it could be served again until it was.
"""

import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psycopg

from tests.faults.deployment import UPLINK_BYTES_PER_S
from tests.faults.proxy import is_commit, is_receipt
from tests.support.postgres import Cluster
from tests.support.processes import eventually

JOB_TIMEOUT_S = 10
_HOUR_MS = 3_600_000


def kill_writer(deployment, random, moment):
    writer = deployment.writer()
    moment()
    writer.process.destroy()
    if len(deployment.servers) == 1:
        writer.start()
        return deployment.seconds_until_served()
    seconds = deployment.seconds_until_served(besides=writer)
    writer.start()
    return seconds


def kill_all_for_long(deployment, random, moment):
    """For longer than any claim lasts."""
    moment()
    for server in deployment.servers:
        server.process.destroy()
    time.sleep(JOB_TIMEOUT_S + 1)
    deployment.start()


def kill_twice(deployment, random, moment):
    """The second time while the market is being loaded again, or just after."""
    writer = deployment.writer()
    moment()
    for pause_s in (random.uniform(0.2, 2), 0):
        writer.process.destroy()
        writer.start()
        time.sleep(pause_s)
        writer = random.choice(deployment.servers)


def freeze_writer(deployment, random, moment):
    writer = deployment.writer()
    moment()
    writer.process.send_signal(signal.SIGSTOP)
    alone = len(deployment.servers) == 1
    seconds = None if alone else deployment.seconds_until_served(besides=writer)
    time.sleep(random.uniform(0, JOB_TIMEOUT_S + 2 if alone else 3))
    writer.process.send_signal(signal.SIGCONT)
    return seconds


def freeze_any_briefly(deployment, random, moment):
    """For about as long as the lease lasts, so that the node may wake while it is being deposed."""
    server = random.choice([deployment.writer(), *deployment.servers])
    moment()
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(random.uniform(2.5, 3.7))
    server.process.send_signal(signal.SIGCONT)


def crash_postgres(deployment, random, moment):
    moment()
    deployment.cluster.stop()
    time.sleep(random.uniform(0, 2))
    deployment.cluster.start()
    return deployment.seconds_until_served()


def promote_standby(deployment, random, moment):
    primary = deployment.cluster
    standby = deployment.standby = Cluster(copy_of=primary)
    with psycopg.connect(primary.url, autocommit=True) as admin:
        admin.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        admin.execute("SELECT pg_reload_conf()")
        eventually(lambda: admin.execute("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'").fetchall())
        # What was committed before the standby was synchronous has to reach it as well.
        (written,) = admin.execute("SELECT pg_current_wal_lsn()").fetchone()
        eventually(lambda: admin.execute("SELECT 1 FROM pg_stat_replication WHERE flush_lsn >= %s", [written]).rowcount)
    deployment.routes[1].target_port = standby.port
    moment()
    primary.stop()
    standby.run("pg_ctl", "promote", "-D", standby.data, "-w")
    seconds = deployment.seconds_until_served()
    deployment.cluster, deployment.standby = standby, None
    deployment.routes.reverse()
    primary.close()
    return seconds


def lose_replies(deployment, random, moment):
    """A node commits transactions, and their clients never hear of it."""
    moment()
    for _ in range(5):
        _cut([server.proxy for server in deployment.servers], is_receipt)


def lose_commit(deployment, random, moment):
    """PostgreSQL commits, and the node never hears of it. Half the time its old session lives on, with the lease."""
    moment()
    _cut(deployment.routes, is_commit, tell_server=random.random() < 0.5)


def _cut(proxies, is_doomed, **options):
    cuts = [proxy.cut(is_doomed, **options) for proxy in proxies]
    eventually(lambda: any(cut.is_set() for cut in cuts))
    for proxy in proxies:
        proxy.disarm()


def fill_disk(deployment, random, moment):
    """RLIMIT_FSIZE, under which a write fails, or is cut short, as on a full disk."""
    writer, cluster = deployment.writer(), deployment.cluster
    limit = random.randint(1, 100_000)
    moment()
    _limit_files(_postgres_processes(cluster) if cluster else [writer.process.pid], limit)
    eventually(lambda: not writer.answers("/readyz"))
    time.sleep(random.uniform(0.5, 3))
    if cluster:
        # PostgreSQL panics when it cannot write its log, and may not be able to recover either.
        cluster.stop(check=False)
        cluster.start()
    else:
        _limit_files([writer.process.pid], "unlimited")
    return deployment.seconds_until_served()


def _postgres_processes(cluster):
    postmaster = (cluster.data / "postmaster.pid").read_text().split()[0]
    children = subprocess.run(["pgrep", "-P", postmaster], capture_output=True, text=True, check=True).stdout
    return [postmaster, *children.split()]


def _limit_files(pids, limit):
    for pid in pids:
        # A backend may have exited since it was listed.
        with suppress(FileNotFoundError):
            owner = Path(f"/proc/{pid}").stat()
            command = ["prlimit", f"--pid={pid}", f"--fsize={limit}:"]
            done = subprocess.run(command, user=owner.st_uid, group=owner.st_gid, capture_output=True, text=True)
            assert done.returncode == 0 or not Path(f"/proc/{pid}").exists(), done.stderr


def clock_leaps(deployment, random, moment):
    """Past every node's clock, every deadline and every transaction's expiry."""
    writer = deployment.writer()
    moment()
    deployment.latest_offset_ms += random.randint(_HOUR_MS, 48 * _HOUR_MS)
    writer.set_clock(deployment.latest_offset_ms)


def clock_falls_back(deployment, random, moment):
    writer = deployment.writer()
    moment()
    writer.set_clock(writer.clock_offset_ms - random.randint(1000, _HOUR_MS))


def drop_far_link(deployment, random, moment):
    """Several times, so that transfers are cut part way."""
    moment()
    for _ in range(4):
        time.sleep(random.uniform(0, 0.5))
        for server in deployment.servers:
            server.far_link.drop()


def silence_far_link(deployment, random, moment):
    """Its connections go dead with no word, and for a while new ones do too."""
    moment()
    for server in deployment.servers:
        server.far_link.silence(new_ones_too=True)
    time.sleep(random.uniform(0, 2))
    for server in deployment.servers:
        server.far_link.restore()


def throttle_far_link(deployment, random, moment):
    moment()
    for bytes_per_s, seconds in ((random.randint(20_000, 100_000), random.uniform(2, 6)), (UPLINK_BYTES_PER_S, 0)):
        for server in deployment.servers:
            server.far_link.up.bytes_per_s = bytes_per_s
        time.sleep(seconds)


_ANYWHERE = [
    kill_writer,
    freeze_writer,
    lose_replies,
    clock_leaps,
    fill_disk,
    clock_falls_back,
    kill_twice,
    freeze_any_briefly,
    kill_all_for_long,
    drop_far_link,
    silence_far_link,
    throttle_far_link,
]
FAULTS = {"sqlite": _ANYWHERE, "postgres": [*_ANYWHERE, crash_postgres, promote_standby, lose_commit]}
