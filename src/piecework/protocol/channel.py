"""A channel: a WebSocket that carries one small request at a time, for less than HTTP costs."""

from typing import Annotated, Final

from msgspec import Meta, Raw, Struct

CHANNEL_PATH: Final = "/v1/channel"
# A larger request goes by HTTP, whose own cost is then small beside it. A larger reply comes in several messages.
MAX_BODY_BYTES: Final = 64 * 1024
# The server closes a channel that has carried nothing for this long.
IDLE_S: Final = 75

# The first byte of each message from the server.
LAST_PIECE: Final = b"\x00"
MORE_FOLLOWS: Final = b"\x01"
PROBLEM: Final = b"\x02"


class ChannelRequest(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """What HTTP would carry in its path and headers, and then the envelope or the query."""

    path: Annotated[str, Meta(max_length=100)]
    token: Annotated[str, Meta(max_length=200)] | None
    seen: Annotated[int, Meta(ge=0)]
    body: Raw
