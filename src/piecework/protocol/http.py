"""Names that the HTTP client and server share."""

from typing import Final

DEFAULT_HOST: Final = "127.0.0.1"
DEFAULT_PORT: Final = 7420
DEFAULT_URL: Final = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"

TRANSACTIONS_PATH: Final = "/v1/transactions"
# The furthest position that the client has seen. A node whose log is shorter does not answer.
SEEN_HEADER: Final = "piecework-seen"

JSON: Final = "application/json"
MSGPACK: Final = "application/msgpack"
