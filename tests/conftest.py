import os
import signal

import pytest

from tests.support.postgres import Cluster, find_binaries
from tests.support.processes import Site

# Tests talk only to loopback, and those about proxies set their own. This has to precede the shared fixtures.
for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[variable]
# A shell's background job ignores SIGINT, and so would every process to which a test sends Ctrl-C.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    """No test touches the keys or the market of whoever runs it."""
    monkeypatch.setenv("PIECEWORK_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("PIECEWORK_URL", raising=False)
    monkeypatch.delenv("PIECEWORK_KEY", raising=False)


@pytest.fixture
def site(tmp_path):
    """Shares its home with the test's own process."""
    site = Site(tmp_path)
    yield site
    site.close()


@pytest.fixture(scope="session")
def postgres():
    if find_binaries() is None:
        pytest.skip("PostgreSQL's initdb and pg_ctl are not installed")
    cluster = Cluster()
    yield cluster
    cluster.close()


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    """Where a new market can go, on each kind of database."""
    if request.param == "sqlite":
        return str(tmp_path / "market.db")
    return request.getfixturevalue("postgres").new_market()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"NO_SKIPS is set, and this was skipped: {report.longrepr}"
    return report
