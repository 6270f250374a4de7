"""One-shot collectives: each GPU writes its part straight into every other GPU's memory."""

MAX_RANKS = 8
HEADER_BYTES = 2 << 20
"""The flags need 4 KiB, but the driver maps memory in units of this size."""
INBOX_BYTES = HEADER_BYTES + (32 << 20)
"""What each rank holds on its GPU, outside torch's allocator."""
