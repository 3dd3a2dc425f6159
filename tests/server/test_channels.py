"""A channel is held to the limits of HTTP."""

import asyncio
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest
from msgspec.msgpack import decode, encode

from piecework.protocol.instructions import ClaimJob
from piecework.protocol.transactions import sign
from tests.support.processes import eventually


@asynccontextmanager
async def channel(market):
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{market.served.url}/v1/channel") as socket:
        yield socket


async def ask(socket, message):
    await socket.send_bytes(message if isinstance(message, bytes) else encode(message))
    answer = await socket.receive_bytes()
    return answer[0], decode(answer[1:])


async def test_a_bad_request_is_refused_and_the_channel_goes_on(market):
    stranger_token = f"{market.creator.address}.1.{'0' * 128}"
    async with channel(market) as socket:
        for message, code in [
            (b"\xc1", "invalid"),
            (b"\x91" * 60_000, "invalid"),
            (["/v1/files", None, 0, {}], "not_found"),
            (["/v1/head", None, 0, {"colour": 1}], "invalid"),
            (["/v1/head", None, 2**60, {}], "unavailable"),
            (["/v1/transactions", None, 0, {"message": b"", "signature": b""}], "invalid"),
            (["/v1/queues", None, 0, {}], "unauthenticated"),
            (["/v1/queues", stranger_token, 0, {}], "unauthenticated"),
        ]:
            mark, problem = await ask(socket, message)
            assert (mark, problem["code"]) == (2, code)
        mark, reply = await ask(socket, ["/v1/head", None, 0, {}])
        assert (mark, reply["position"]) == (0, market.position())


@pytest.mark.parametrize("messages", [["text"], [bytes(70_000)], [encode(["/v1/head", None, 0, {}])] * 5000])
async def test_text_a_long_message_and_a_flood_of_unanswered_ones_end_the_channel(market, messages):
    async with channel(market) as socket:
        with suppress(ConnectionError):
            for message in messages:
                await (socket.send_str(message) if isinstance(message, str) else socket.send_bytes(message))
        assert len([answer async for answer in socket if answer.type is aiohttp.WSMsgType.BINARY]) < len(messages)


async def test_a_waiting_claim_ends_with_its_channel(market):
    worker, about = market.worker(), market.anonymous.read("market")
    envelope = sign(worker.key, about["genesis"]["id"], about["now_ms"] + 20_000, [ClaimJob(queue=market.queue)])
    envelope.wait_ms = 20_000
    async with channel(market) as socket:
        await socket.send_bytes(encode(["/v1/transactions", None, 0, envelope]))
        await asyncio.to_thread(eventually, lambda: market.takers() == 1)
        with suppress(TimeoutError):
            await socket.receive(timeout=0.01)
            pytest.fail("it did not wait")
        socket.get_extra_info("socket").shutdown(2)
    eventually(lambda: market.takers() == 0)
