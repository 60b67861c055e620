"""The fixed limits. Those that an operator sets are in `settings`; docs/reference/limits.md lists both."""

KIB = 1024
MIB = 1024 * KIB

MAX_JSON_BYTES = 8 * MIB
MAX_CODE_CHARS = 1_000_000
MAX_INPUT_CHARS = 1_000_000
MAX_STDIN_BYTES = 4 * MIB
MAX_ARGUMENTS = 1024
MAX_ARGUMENT_CHARS = 120_000
MAX_PATH_CHARS = 4096
MAX_ENV_ENTRIES = 128
MAX_ENV_VALUE_CHARS = 8192
MAX_METADATA_ENTRIES = 64
MAX_METADATA_CHARS = 1024
MAX_IDEMPOTENCY_KEY_CHARS = 255

MAX_FUNCTIONS = 256
"""The functions that one execution may declare."""
MAX_FUNCTION_DESCRIPTION_CHARS = 16 * KIB
MAX_FUNCTION_SCHEMA_BYTES = 64 * KIB
MAX_FUNCTIONS_BYTES = 1 * MIB
MAX_FUNCTION_CALLS = 10_000
"""The calls that one execution may make."""
MAX_PENDING_ARGUMENT_BYTES = 8 * MIB
MAX_FUNCTION_JSON_DEPTH = 64
MAX_FUNCTION_ERROR_CHARS = 64 * KIB
ARGUMENT_CHECK_S = 2
AUDITED_ARGUMENT_BYTES = 16 * KIB
FUNCTION_TIMEOUT_S = 3600
MAX_FUNCTION_TIMEOUT_S = 7 * 24 * 3600

MAX_KERNELS = 8
MAX_QUEUED_EXECUTIONS = 1000
MAX_QUEUED_CODE_CHARS = 32 * MAX_CODE_CHARS
MAX_RUNNING_COMMANDS = 32
MAX_SANDBOX_REQUESTS = 64
"""The file transfers, listings and the like that one session may have under way."""
MAX_SUBSCRIBERS = 64
MAX_WAITING_FOR_ADMISSION = 1024
MAX_PROFILES = 16

MAX_TERMINALS = 16
KEPT_ENDED_TERMINALS = 8
MAX_TERMINAL_VIEWERS = 32
"""The clients that one session's terminals may have in all."""
MAX_TERMINAL_SIDE = 2000
MAX_TERMINAL_ARGUMENTS = 64
MAX_TERMINAL_ARGUMENT_CHARS = 4096
MAX_TERMINAL_INPUT_BYTES = 1 * MIB

MAX_JUPYTER_MESSAGE_BYTES = 15 * MIB
MAX_JUPYTER_BUFFERS = 1000
MAX_JUPYTER_HEADER_BYTES = 8 * KIB
MAX_JUPYTER_ID_BYTES = 255
MAX_CELL_EXTRAS_BYTES = 128 * KIB
MAX_JUPYTER_REQUESTS = 256
"""The completions and the like that one kernel's clients may be waiting for."""
MAX_JUPYTER_SESSIONS = 100
MAILBOX_BYTES = 24 * MIB
"""How far a Jupyter client may fall behind before it misses output."""
KEPT_MAILBOXES = 8
"""How many of a kernel's departed clients can come back for what they missed."""
MAX_CONTENTS_BYTES = 32 * MIB
MAX_CONTENTS_ENTRIES = 10_000

MAX_MARKDOWN_CHARS = 50_000
"""The longest output that the console formats as Markdown."""
MAX_UNSTORED_AUDIT_RECORDS = 10_000
MAX_COMPLETIONS = 1000
COMPLETION_TIMEOUT_S = 30

MAX_LINK_TTL_S = 30 * 24 * 3600
MAX_TOOL_IMAGES = 8
MAX_TOOL_IMAGE_CHARS = 5_000_000
"""The longest image, as base64, that model vendors' APIs take."""
MAX_TOOL_IMAGE_SIDE = 2000
"""The longest side, in pixels, that model vendors' APIs take in a conversation with many images."""
SCALE_TIMEOUT_S = 30
MAX_TOOL_FIGURE_PAGES = 4
MAX_TOOL_LINKS = 10
MAX_TOOL_WAIT_S = 24 * 3600
MAX_MCP_BATCH = 32
MAX_MCP_REQUESTS = 256
"""The requests that one stdio connection may have under way."""

MAX_E2B_FORKS = 20
MAX_E2B_ENTRIES = 10_000
"""The entries in one listing or upload."""
MAX_WATCHERS = 16
MAX_WATCHED_FOLDERS = 20_000
"""The folders that one recursive watcher may cover."""
MAX_UNREAD_CHANGES = 50_000
MAX_UNREAD_NAME_CHARS = 4 * MIB
"""The length of all the names in one watcher's unread changes."""
USAGE_SAMPLES = 360

MAX_LIBRECHAT_BATCH_BYTES = 150 * MIB
"""The size of an upload, and of the files that one call returns."""
MAX_LIBRECHAT_FILES = 1000
"""The files in an upload, and those that one call may name."""
MAX_LIBRECHAT_OUTPUTS = 50
MAX_LIBRECHAT_STORED_FILES = 2000
"""The files of one user's, past which the oldest are dropped."""

QUERY_TIMEOUT_S = 30
MAX_QUERY_BYTES = 6 * MIB
"""The size, as JSON, of a search's matches, a document's text or a comparison."""

MAX_SCRIPT_BYTES = 64 * MIB
"""The size of a /run_code request, and the total size of the files that one fetches."""
MAX_SCRIPT_FILES = 1000
MAX_QUEUED_SCRIPTS = 1024
MAX_QUEUED_SCRIPT_BYTES = 512 * MIB

MAX_RUN_BYTES = 64 * MIB
"""The size of a /v1/run request, and of a request for a batch."""
MAX_RUN_FILES = 1000
"""The files that one run may be given, and those that it may fetch."""
MAX_RUN_STDIN_CHARS = 16 * MIB
MAX_FETCHED_BYTES = 8 * MIB
"""The total size of the files that one run fetches."""
MAX_BATCH_RUNS = 20_000
MAX_BATCHES = 10_000
"""The batches that one project may keep."""
MAX_UNFINISHED_BATCHES = 100

MAX_PROJECTS = 10_000
MAX_TOKENS = 10_000
"""The tokens that one project may have."""
MAX_USER_TOKENS = 100
"""The tokens of their own that one user may have. They may have as many sign-ins besides."""
MAX_USERS = 100_000
MAX_SHARED_USERS = 100
MAX_ISSUERS = 1000
MAX_GRANTS = 10_000
"""The grants of one issuer."""
MAX_JWT_CHARS = 32 * KIB
ISSUER_TIMEOUT_S = 10
SIGN_IN_TIMEOUT_S = 600
"""How long a user may take at the issuer's pages."""
SIGN_INS_PER_MINUTE = 600
"""The codes that one address may ask to have exchanged."""
MAX_SECRETS = 64
"""The secrets that one project may have."""
MIN_SECRET_CHARS = 4
MAX_SECRET_CHARS = 4096
MAX_SECRET_HOSTS = 32
MAX_ANCESTORS = 32
"""How many of the sessions that a fork descends from have their placeholders honoured in it."""
MAX_EGRESS_RULES = 500
MAX_CODE_RULES = 100
MAX_PATTERN_CHARS = 2000
MAX_PATTERN_STEPS = 2000
"""The size of a compiled regular expression."""
MAX_JUDGE_ANSWER_BYTES = 64 * KIB
MAX_PENDING_APPROVALS = 32
"""The approvals that one session may have pending."""
MAX_MASKED_CHARS = 2_000_000
"""The text that is masked in one output, not counting images."""
PREVIEW_TIMEOUT_S = 30
PREVIEW_BYTES = 1 * MIB

MAX_USAGE_INTERVALS = 800
MAX_USAGE_ITEMS = 100_000

ALERTS_PER_MINUTE = 60
"""The new alerts of one type that one project may raise on one node."""
MAX_WAITING_ALERTS = 1000
ALERT_QUIET_S = 600
QUOTA_ALERT_QUIET_S = 24 * 3600
NEARLY_SPENT = 0.8
WEBHOOK_TIMEOUT_S = 10
ALERT_RETRIED_FOR_S = 24 * 3600
PROCESS_BURST = 100
PROCESS_BURST_S = 5

TRACE_RECORDS_PER_MINUTE = 1000
"""The records of each type that one session's trace may add to the audit log."""

MAX_VOLUMES = 1000
MAX_PROJECT_VOLUMES = 100
MAX_SHARED_FOLDERS = 100
MAX_SESSION_VOLUMES = 16
MAX_SUBPATH_CHARS = 1024
MAX_PATHS_IN_USE = 2000
"""The open files and working folders in its volumes that a saved session remembers."""

MAX_EGRESS_CONNECTIONS = 128
MAX_PORT_CONNECTIONS = 128
MAX_HTTP_HEAD_BYTES = 64 * KIB
MAX_URL_CHARS = 16 * KIB
MAX_RECORDED_URL_CHARS = 2000
EGRESS_IDLE_TIMEOUT_S = 600
LOOKUP_TIMEOUT_S = 10
MAX_PROJECT_LOOKUPS = 16
SHARED_LOOKUPS = 512
"""The DNS lookups under way past which each project may have only one."""
MAX_LOOKUPS = 2048

MAX_PAGE_ITEMS = 1000
PAGE_BYTES = 1 * MIB
"""The size of a page of events or executions, which ends with the item that takes it past this."""

RESULT_STREAM_CHARS = 1 * MIB
RESULT_RICH_BYTES = 16 * MIB
RESULT_OUTPUTS = 2000
TEXT_HTML_CHARS = 200_000
"""The markup that is converted for a result's displays, and again for its value. A tag counts for more."""
BACKGROUND_STREAM_CHARS = 32_000
BACKGROUND_RICH_BYTES = MIB // 4
BACKGROUND_OUTPUTS = 100

MAX_IMAGE_BYTES = 64 * 1024 * MIB
MAX_IMAGE_ENTRIES = 2_000_000
MAX_IMAGE_LAYERS = 256
MAX_IMAGE_DOCUMENT_BYTES = 4 * MIB
"""The size of an image's index, manifest or configuration."""
MAX_PROJECT_IMAGES = 1000
MAX_IMAGES = 10_000
IMPORTS_AT_ONCE = 4
PROJECT_IMPORTS_AT_ONCE = 2
MAX_PROJECT_IMPORTS = 64
"""A project's pulls and uploads, running or waiting for their turn."""
IMPORT_TIMEOUT_S = 2 * 3600
PULL_IDLE_TIMEOUT_S = 120
FAILED_IMPORT_KEPT_S = 3600

MAX_ON_DEMAND_TEMPLATES = 16
"""The templates and pools that are kept for projects' images and for sessions with root."""
ON_DEMAND_TEMPLATE_IDLE_S = 1800

MIN_MEMORY_MB = 128
MIN_PIDS = 32

CLIENT_IDLE_TIMEOUT_S = 120
"""How long a client may leave an upload or a download standing still."""
ANONYMOUS_TIMEOUT_S = 10
"""How long a connection may take to send a request's headers, until it has shown a valid token."""
MAX_ANONYMOUS_CONNECTIONS = 1024
FAILED_AUTHENTICATIONS_PER_MINUTE = 300
MAX_FAILING_CLIENTS = 10_000
"""The clients whose failed authentications are remembered."""
