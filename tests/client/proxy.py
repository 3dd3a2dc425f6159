"""A loopback proxy in front of the test's own server, which loses or alters what passes."""

import asyncio
from contextlib import suppress

from piecework.local.loop_thread import LoopThread


class Proxy:
    def __init__(self, server_url):
        self._port = int(server_url.rpartition(":")[2])
        # How many of the next transactions lose their request, and how many their reply.
        self.lose_requests = self.lose_replies = 0
        self.transactions = 0
        self.alter = lambda reply: reply
        # What it does with a channel: "refuses", "passes", or "swallows" what follows the upgrade.
        self.channels = "refuses"
        self.upgrades = self.messages = 0
        self._thread = LoopThread("proxy")
        self._server = self._thread.run(asyncio.start_server(self._relay, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def _relay(self, from_client, to_client):
        with suppress(asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
            is_transaction = is_channel = False

            async def requests():
                nonlocal is_transaction, is_channel
                while data := await from_client.read(1 << 20):
                    if is_channel:
                        # A message is masked, so any of them may be a transaction.
                        is_transaction = True
                        self.messages += 1
                        if self.channels == "swallows":
                            continue
                    elif data.startswith(b"GET /v1/channel "):
                        self.upgrades += 1
                        is_transaction, is_channel = False, self.channels != "refuses"
                        data = data if is_channel else data.replace(b"Upgrade: websocket\r\n", b"")
                    elif data.startswith((b"POST /v1/", b"GET /v1/")):
                        is_transaction = data.startswith(b"POST /v1/transactions")
                        self.transactions += is_transaction
                        if is_transaction and self.lose_requests:
                            self.lose_requests -= 1
                            return
                    to_server.write(data)

            async def replies():
                while data := await from_server.read(1 << 20):
                    if is_transaction and self.lose_replies:
                        self.lose_replies -= 1
                        return
                    to_client.write(self.alter(data))

            pumps = [asyncio.create_task(requests()), asyncio.create_task(replies())]
            try:
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for pump in pumps:
                    pump.cancel()
                to_server.close()
                await asyncio.gather(*pumps, return_exceptions=True)
        to_client.close()

    def close(self):
        self._thread.loop.call_soon_threadsafe(self._server.close)
        self._thread.close()
