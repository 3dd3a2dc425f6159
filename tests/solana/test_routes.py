"""The routes that the server and witnesses share, over real HTTP."""

import aiohttp

from piecework.server import serving
from piecework.solana.files import RootFiles
from piecework.solana.peers import LEAVES_PATH
from piecework.solana.routes import MAX_BODY_BYTES, leaves_route, post_route


async def test_leaves_are_served_whole_and_a_body_is_bounded(tmp_path):
    async def double(number):
        return 2 * number

    files, digest, leaves = RootFiles(tmp_path, "leaves"), bytes(32), b"[" + b"0," * 1_000_000 + b"0]"
    files.path(digest).write_bytes(leaves)
    listener = serving.listen(port=0)
    app = serving.application([leaves_route(files), post_route("/double", int, double)])
    async with serving.answering(app, listener), aiohttp.ClientSession(listener.url) as session:

        async def ask(method, path, body=None):
            async with session.request(method, path, data=body) as response:
                assert response.content_type == "application/json"
                return response.status, await response.read()

        assert await ask("GET", f"{LEAVES_PATH}/{digest.hex()}") == (200, leaves)
        assert [(await ask("GET", f"{LEAVES_PATH}/{name}"))[0] for name in ("1" * 64, "..%2Fother")] == [404, 404]
        assert await ask("POST", "/double", b"21".ljust(MAX_BODY_BYTES)) == (200, b"42")
        assert (await ask("POST", "/double", b"21".ljust(MAX_BODY_BYTES + 1)))[0] == 413
        assert (await ask("POST", "/double", b"{"))[0] == 400
