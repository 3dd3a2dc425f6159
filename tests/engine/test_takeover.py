"""Real servers on PostgreSQL, and a client that follows the writer."""

import json
import os
import shutil
import signal
import urllib.error
import urllib.request

import pytest

import piecework
from piecework.protocol.queries import ListJobs
from tests.support.postgres import Cluster
from tests.support.processes import eventually


def turned_away(server):
    """What a node says if it does not serve, or None."""
    try:
        urllib.request.urlopen(f"{server.url}/v1/market", timeout=30).close()
    except urllib.error.HTTPError as error:
        with error:
            return json.load(error)
    return None


@pytest.fixture
def pair(site, postgres):
    url = postgres.new_market()
    writer = site.serve("--db", url)
    # A standby has the node key, and no other.
    elsewhere = site.folder / "elsewhere"
    (elsewhere / "keys").mkdir(parents=True)
    shutil.copy(site.key("node"), elsewhere / "keys")
    return writer, site.serve("--db", url, env=site.env | {"PIECEWORK_HOME": str(elsewhere)})


def test_a_standby_redirects_and_takes_over_from_a_killed_writer_with_no_change_missed(pair):
    writer, standby = pair
    assert turned_away(standby)["writer"] == writer.url
    with piecework.connect(standby.url) as market, piecework.connect([writer.url, standby.url]) as follower:
        changes = follower.changes()
        posted = [market.post("kind", 0, reward=1).id]
        seen = [job.id for job in next(changes).jobs]
        posted += [market.post("kind", number, reward=1).id for number in range(3)]
        writer.destroy()
        assert [job.id for job in market.read(ListJobs()).jobs] == posted[::-1]
        posted.append(market.post("kind", 4, reward=1).id)
        while posted[-1] not in seen:
            seen += [job.id for job in next(changes).jobs]
    assert seen == posted == [1, 2, 3, 4, 5]


def test_a_frozen_writer_is_replaced_and_commits_nothing_when_it_wakes(pair, site):
    writer, standby = pair
    with piecework.connect([writer.url, standby.url], patience=30) as market:
        writer.send_signal(signal.SIGSTOP)
        # The frozen node has the start of this in its socket. At that size it would be waited for until after the
        # client's patience has run out, were there no sign that another node serves.
        payload = os.urandom(6_000_000)
        job = market.post("kind", payload, reward=1)
        market.burn(1)
        writer.send_signal(signal.SIGCONT)
        eventually(lambda: (turned_away(writer) or {}).get("writer") == standby.url)
        assert [job.id for job in market.read(ListJobs()).jobs] == [job.id]
        assert market.job(job.id).payload == payload
    site.run("audit", "--url", writer.url)


@pytest.mark.usefixtures("postgres")
def test_a_node_reconnects_to_its_database_but_does_not_start_without_it(site):
    cluster = Cluster()
    try:
        server = site.serve("--db", cluster.url)
        with site.connect() as market:
            job = market.post("kind", "kept", reward=1)
            cluster.stop()
            eventually(lambda: turned_away(server))
            assert "Connection refused" in site.run("serve", "--db", cluster.url, "--port", 0, expect=1).stderr
            cluster.start()
            assert market.job(job.id).payload == "kept"
    finally:
        cluster.close()
