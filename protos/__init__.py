"""The contracts (under phalanx/), their stubs (from scripts/generate-stubs), and the constants that they state."""

MAX_MESSAGE_BYTES = 32 << 20
MAX_PIXEL_BYTES = 64 << 20
"""What a step may hold of images, on top of that."""

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # Otherwise a new channel inherits the connection, and the back-off, of an old one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
)
"""For channels between our own processes. The limit is the one that the contracts state."""

SERVER_OPTIONS = (
    # With the default, two servers share one port in silence.
    ("grpc.so_reuseport", 0),
    # Clients may ping to detect a frozen server, also while a stream is paused.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    # gRPC cancels the calls that Python has yet to take, from 1,000 of them or after 30 s. The queue's limit is ours.
    ("grpc.server.max_pending_requests", 65_536),
    ("grpc.server.max_pending_requests_hard_limit", 65_536),
    ("grpc.server_max_unrequested_time_in_server", 300),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 300_000),
)

OLDEST_FLEET_PROTOCOL = FLEET_PROTOCOL = 1
"""The versions of phalanx.fleet.v1 that this code speaks. A change that an older peer would misread is a new one."""

RUN_ID_KEY = "phalanx-run-id"
BLOCK_SIZE = 16
"""Tokens in a KV block. setup.py compiles it into the CPU kernels."""
MAX_LOGPROBS = 20
MAX_GUESSING_STEP = 64
"""The most tokens, and so samples, in a step that has guesses."""
MAX_RUN_STEPS = 16
"""The most decode steps that one message orders."""
MAX_IMAGE_ROWS = 32_768
"""The encoded rows of images that a group keeps."""
MAX_BLOCKS = 2**26
"""So that the index of any slot fits an int32."""


def as_int64(seed: int) -> int:
    """Completion i has seed + i, which can pass the end of the field. Shards read a seed modulo 2**64."""
    return (seed + 2**63) % 2**64 - 2**63
