"""The bridge on a writer and on its standby."""

import asyncio
import math
from contextlib import AsyncExitStack

from piecework.engine.engine import Settings
from piecework.engine.node import Node
from piecework.local.home import ensure_key
from piecework.protocol.instructions import CreditDeposit, RotateKey, Withdraw
from piecework.protocol.transactions import sign
from piecework.solana import backing
from piecework.solana.bridge import Bridge
from piecework.solana.chain import Chain
from tests.solana.bare_vault import ALICE, BOB, WITNESSES
from tests.solana.scripted_market import NODE, OPERATOR
from tests.solana.vaults import new_vault


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def figures(server):
    reserves = server.reserves
    return reserves and (reserves.tokens, reserves.supply, reserves.uncollected, reserves.shortfall)


async def start(stack, server, vault, rpc):
    await server.start()
    stack.push_async_callback(server.close)
    running = Bridge(server, vault.address, []).start(Chain(rpc.url, poll_s=0.02), 0.02)
    stack.push_async_callback(asyncio.wait, [running])
    stack.callback(running.cancel)


async def test_only_final_deposits_are_credited_once_by_whichever_node_is_the_writer(rpc, chain, postgres):
    mint, database = rpc.new_mint(), postgres.new_market()
    for key in ALICE, BOB:
        rpc.fund(key, mint, 1000)
    vault = await new_vault(rpc, chain, mint, WITNESSES)
    founding = await backing.founding(vault, OPERATOR, NODE, "USD")
    first, second = (Node(database, Settings(), node_key=NODE, found=lambda: founding) for _ in range(2))

    async def send(key, instruction):
        await second.service().engine.submit(sign(key, founding.id, None, [instruction]))

    async with AsyncExitStack() as stack:
        for server in first, second:
            await start(stack, server, vault, rpc)

        rpc.lag_s = math.inf
        lost = asyncio.create_task(vault.deposit(BOB, 500))
        await until(lambda: rpc.tokens(BOB, mint) == 500)
        seen = first.clock.now_ms()
        await until(lambda: first.reserves and first.reserves.read_ms > seen + 100)
        lost.cancel()
        await asyncio.wait([lost])
        rpc.roll_back()
        rpc.lag_s = 0

        await vault.deposit(ALICE, 100)
        await until(lambda: figures(first) == (100, 100, 0, 0))
        assert second.reserves is None

        await first.close()
        await vault.deposit(ALICE, 20)
        await until(lambda: figures(second) == (120, 120, 0, 0))
        await send(ALICE, Withdraw(30))
        await until(lambda: figures(second) == (120, 90, 30, 0))
        assert BOB.address not in second.service().engine.market.accounts

        await send(NODE, CreditDeposit(BOB.address, 7))
        await until(lambda: figures(second) == (120, 97, 30, 7))


async def test_deposits_are_credited_from_before_the_first_start_and_under_a_new_node_key(rpc, chain, tmp_path):
    mint = rpc.new_mint()
    rpc.fund(BOB, mint, 3)
    vault = await new_vault(rpc, chain, mint, WITNESSES)
    await vault.deposit(BOB, 1)
    founding = await backing.founding(vault, OPERATOR, NODE, "USD")
    server = Node(str(tmp_path / "market.db"), Settings(), node_key=NODE, found=lambda: founding)
    async with AsyncExitStack() as stack:
        await start(stack, server, vault, rpc)
        await until(lambda: figures(server) == (1, 1, 0, 0))

        rotation = RotateKey(ensure_key("next").address, "node")
        await server.service().engine.submit(sign(OPERATOR, founding.id, None, [rotation]))
        await vault.deposit(BOB, 2)
        await until(lambda: figures(server) == (3, 3, 0, 0))
