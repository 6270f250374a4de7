"""API keys."""

import hmac
from collections.abc import Sequence

from phalanx.errors import UnauthenticatedError

VLLM_KEY_VARIABLE = "VLLM_API_KEY"
"""A server that replaces vLLM and ignored this would be open."""


def check_key(authorization: str | None, keys: Sequence[str]) -> None:
    """Takes the value of an Authorization header. With no keys, anyone may call."""
    scheme, _, given = (authorization or "").partition(" ")
    offered = given.strip().encode(errors="replace")
    if keys and not (scheme.lower() == "bearer" and any(hmac.compare_digest(offered, key.encode()) for key in keys)):
        problem = "is wrong" if given else "is missing"
        raise UnauthenticatedError(f"The API key {problem}; send it as 'Authorization: Bearer KEY'.")


def check_secret(authorization: str | None, secret: str | None) -> None:
    """The same for the shard secret. With none, nobody may call."""
    if not secret:
        raise UnauthenticatedError("This scheduler has no shard secret; start it with --shard-secret-file.")
    try:
        check_key(authorization, [secret])
    except UnauthenticatedError:
        raise UnauthenticatedError("The shard secret is wrong or missing; an API key will not do.") from None
