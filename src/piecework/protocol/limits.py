"""The bounds that the market enforces and that clients keep within."""

from typing import Final

SECOND: Final = 1000
MINUTE: Final = 60 * SECOND
HOUR: Final = 60 * MINUTE
DAY: Final = 24 * HOUR
MIB: Final = 1 << 20

MAX_INTEGER: Final = 2**64 - 1
MAX_DURATION_MS: Final = 30 * DAY
MAX_ACTIVE: Final = 10_000
MAX_CLAIM: Final = 1000
MAX_KINDS: Final = 100
# The accounts that one job or task names or excludes, that one claim avoids, and that one creator blocks.
MAX_NAMED: Final = 32
MAX_AVOIDED: Final = 100
MAX_BLOCKED: Final = 1000
MAX_NEEDS: Final = 16
MAX_OFFERS: Final = 32
# How often one account, and all accounts together, may release one job without using a retry.
MAX_OWN_RELEASES: Final = 5
MAX_RELEASES: Final = 100
# For how long after its claim a job is released for nothing, in a queue that charges for giving back.
FREE_RELEASE_MS: Final = MINUTE
DEFAULT_HEARTBEAT_MS: Final = 2 * MINUTE
MAX_RETRY_AFTER_MS: Final = DAY
# The jobs that one job comes after, and the unfinished jobs that come after one.
MAX_AFTER: Final = 1000
MAX_DEPENDENTS: Final = 10_000
# For each account.
MAX_GRANTS: Final = 1000
MAX_PUBLISHED_KINDS: Final = 50
MAX_SCHEDULES: Final = 100
MAX_ROTATIONS: Final = 100
MAX_SEATS: Final = 3
MAX_ROUNDS: Final = 100
# In a market on a chain, so that the proof of a balance fits a transaction there.
MAX_ACCOUNTS: Final = 1 << 24

MAX_NAME_CHARS: Final = 64
MAX_KEY_CHARS: Final = 200
MAX_REASON_CHARS: Final = 2000
MAX_JSON_DEPTH: Final = 128
MAX_ATTACHMENT_BYTES: Final = 8 * MIB
MAX_MESSAGE_BYTES: Final = 2 * MIB
MAX_REQUEST_BYTES: Final = 32 * MIB
MAX_INLINE_BYTES: Final = 4 * MIB

MAX_INSTRUCTIONS: Final = 1000
MAX_LIFETIME_MS: Final = 5 * MINUTE
MAX_WAIT_MS: Final = 20 * SECOND
MAX_PAGE: Final = 1000
MAX_REPORT_ROWS: Final = 100_000
