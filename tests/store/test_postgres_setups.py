"""PostgreSQL as people set it up: each way is safe, or is refused at the start."""

from contextlib import closing
from urllib.parse import quote

import psycopg
import pytest

from piecework.protocol import instructions as i
from piecework.protocol.errors import PieceworkError, Unavailable
from piecework.protocol.queries import ListJobs
from piecework.store.store import Store
from tests.engine.rig import Rig, until
from tests.support.postgres import Cluster, find_pooler
from tests.support.processes import eventually, free_port

needs_pooler = pytest.mark.skipif(find_pooler() is None, reason="PgBouncer is not installed")


def administer(url, *statements):
    with psycopg.connect(url, autocommit=True) as admin:
        return [admin.execute(statement) for statement in statements][-1]


def setting(store, name):
    return store.database.query("SELECT current_setting(?)", name)[0][0]


async def use_and_restart(url):
    async with Rig(url) as rig:
        await rig.register()
        id = await rig.claimed_job()
    async with Rig(url) as rig:
        await until(lambda: rig.node.is_writer)
        assert [(job.id, job.state) for job in (await rig.read(ListJobs(kind="kind"))).jobs] == [(id, "claimed")]


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
async def test_a_database_may_have_any_encoding(postgres, encoding):
    name = encoding.lower()
    administer(postgres.url, f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    await use_and_restart(postgres.url.removesuffix("postgres") + name)


async def test_the_clients_encoding_does_not_matter(postgres, monkeypatch):
    monkeypatch.setenv("PGCLIENTENCODING", "SQL_ASCII")
    await use_and_restart(postgres.new_market())


@pytest.mark.parametrize(
    ("given", "used"), [("off", "on"), ("local", "on"), ("remote_write", "on"), ("remote_apply", "remote_apply")]
)
def test_commits_are_synchronous_whatever_the_server_says(postgres, given, used):
    url = f"{postgres.new_market()}&options=-c%20synchronous_commit%3D{given}"
    with closing(Store.open(url, create=True)) as store:
        assert setting(store, "synchronous_commit") == used


@pytest.fixture(scope="module")
def own_cluster(postgres):
    """One whose configuration the tests may change. Every role but `piecework` needs its password."""
    cluster = Cluster()
    (cluster.data / "pg_hba.conf").write_text("host all piecework samehost trust\nhost all all samehost md5\n")
    administer(cluster.url, "SELECT pg_reload_conf()")
    yield cluster
    cluster.close()


@pytest.fixture
def configure(own_cluster):
    def configure(name, value):
        administer(own_cluster.url, f"ALTER SYSTEM SET {name} = {value}", "SELECT pg_reload_conf()")
        eventually(lambda: administer(own_cluster.url, f"SHOW {name}").fetchall() == [(value,)])

    yield configure
    configure("fsync", "on")
    configure("synchronous_commit", "on")


def test_a_change_of_configuration_does_not_make_commits_asynchronous(own_cluster, configure):
    with closing(Store.open(own_cluster.new_market(), create=True)) as store:
        configure("synchronous_commit", "off")
        assert setting(store, "synchronous_commit") == "on"


async def test_a_market_is_not_served_without_fsync(own_cluster, configure):
    async with Rig(own_cluster.new_market()) as rig:
        configure("fsync", "off")
        with pytest.raises(PieceworkError, match="fsync = off"):
            await Rig(own_cluster.new_market()).node.start()
        with pytest.raises(Unavailable):
            rig.wait(1000)
        configure("fsync", "on")
        await until(lambda: rig.node.is_writer)
        await rig.send("carol", i.Burn(1))


@pytest.mark.parametrize(("number", "password"), list(enumerate(["a+b", "a?b", "a?market=b&c", "a@b/c%"])))
def test_a_url_means_what_it_does_to_libpq(own_cluster, number, password):
    administer(own_cluster.url, f"CREATE ROLE r{number} LOGIN PASSWORD '{password}'")
    rest = f"127.0.0.1:{own_cluster.port}/postgres?application_name=x+y&market=named"
    for url in (
        f"postgresql://r{number}:{quote(password, safe='+?=&')}@{rest}",
        f"postgresql://r{number}@{rest}&password={quote(password, safe='+?')}",
    ):
        with closing(Store.open(url, create=True)) as store:
            assert (setting(store, "application_name"), setting(store, "search_path")) == ("x+y", "piecework_named")


@pytest.mark.parametrize("password", ["open/sesame", "sesame%"])
def test_a_password_that_needs_escaping_is_not_shown(password):
    with pytest.raises(PieceworkError, match="%2F") as raised:
        Store.open(f"postgresql://localhost:{password}@127.0.0.1:{free_port()}/db")
    assert "sesame" not in str(raised.value)


@needs_pooler
@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize("rotation", [0, 1])
@pytest.mark.parametrize("sessions", [1, 2])
def test_a_pooler_that_shares_sessions_is_refused(postgres, mode, rotation, sessions):
    with postgres.pooler(f"pool_mode = {mode}", f"server_round_robin = {rotation}") as url:
        with psycopg.connect(url, autocommit=True) as first, psycopg.connect(url, autocommit=True) as second:
            busy = [first, second][:sessions]
            for connection in busy:
                connection.pgconn.send_query(b"SELECT pg_sleep(0.05)")
            for connection in busy:
                while connection.pgconn.get_result():
                    pass
        with pytest.raises(PieceworkError, match="session mode"):
            Store.open(url, create=True).close()


@needs_pooler
async def test_a_pooler_in_session_mode_will_do(postgres):
    with postgres.pooler("pool_mode = session") as url:
        await use_and_restart(f"{url}?market=pooled")
