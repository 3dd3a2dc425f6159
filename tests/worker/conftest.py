import pytest

from tests.support.processes import Site
from tests.support.yard import Yard


@pytest.fixture(scope="session")
def worker_host(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("host"))
    site.serve()
    yield site
    site.close()


@pytest.fixture
def yard(worker_host, tmp_path):
    yard = Yard(worker_host, tmp_path)
    yield yard
    yard.close()
