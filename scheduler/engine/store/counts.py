"""What /status and the metrics say about the KV store."""

from dataclasses import dataclass


@dataclass
class StoreCounts:
    """A page is a block of one cache group, or a saved state. All but the first two fields only rise."""

    is_up: bool = False
    """Whether the scheduler can reach the store."""
    backlog_pages: int = 0
    """The pages that wait to be written, or are being written."""
    written_pages: int = 0
    """With those that the store turned out to have already."""
    lookups: int = 0
    fetched_pages: int = 0
    fetched_tokens: int = 0
    """The tokens by which fetches have lengthened prefixes."""
    skipped_fetches: int = 0
    """The prefixes that were computed because that was expected to be quicker."""
    rejected_values: int = 0
    """The values that failed authentication."""
    errors: int = 0
    """The jobs in which a rank could not use the store."""
    timeouts: int = 0
    """The look-ups and fetches that a request gave up on."""
    recalls: int = 0
    """How often all that the store had was given up, because some replica had a silent fault."""
