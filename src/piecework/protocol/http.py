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

# How often a worker sends a heartbeat while it holds jobs, and while it holds none.
BUSY_HEARTBEAT_MS: Final = 2000
IDLE_HEARTBEAT_MS: Final = 5000
# A worker reports a job that is still running this long after it started.
REPORT_START_MS: Final = 250
# A worker that has not been heard for this long is offline, and the jobs that it has not started go back.
OFFLINE_MS: Final = 15_000
# The whole body, news included.
MAX_HEARTBEAT_BYTES: Final = 256 * 1024
MAX_HOLDERS: Final = 100
# The market cuts a longer note or log line.
MAX_NOTE_CHARS: Final = 200
MAX_LINE_CHARS: Final = 2000

# In the report of a run: a name or a reason, and the number of different reasons.
MAX_RUN_TEXT_CHARS: Final = 300
MAX_RUN_FAILURES: Final = 5
