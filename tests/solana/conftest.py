import pytest

from piecework.solana.chain import Chain
from tests.solana.bare_vault import BareVault
from tests.solana.local_rpc import LocalRpc
from tests.solana.scripted_market import ScriptedMarket


@pytest.fixture
def bare():
    return BareVault()


@pytest.fixture
def rpc():
    with LocalRpc() as rpc:
        yield rpc


@pytest.fixture
async def chain(rpc):
    async with Chain(rpc.url, poll_s=0.01) as connection:
        yield connection


@pytest.fixture
async def scripted(rpc, chain, tmp_path):
    async with ScriptedMarket() as scripted:
        yield await scripted.open(rpc, chain, str(tmp_path / "market.db"))
