"""How `phalanx shards` shows a scheduler that it has the shard secret, on a port that may have no TLS.

The scheduler refuses a call with a challenge. The caller sends the call again with a keyed hash of that challenge, the
method and the request. A challenge serves once, so a recorded call can be neither repeated nor changed.
"""

import asyncio
import hmac
import secrets
from typing import Any

import grpc

from phalanx.errors import UnauthenticatedError
from phalanx.net.shard_identity import derive_key

CHALLENGE_KEY, PROOF_KEY = "phalanx-challenge", "phalanx-proof"


def prove(secret: str, challenge: str, method: str, request: Any) -> str:
    """`method` is a whole path."""
    call = f"{challenge} {method} ".encode() + request.SerializeToString(deterministic=True)
    return hmac.digest(derive_key(secret, "operator"), call, "sha256").hex()


def call_with_proof(stub: Any, method: str, request: Any, secret: str, timeout_s: float) -> Any:
    """Tries again for as long as the challenge changes, which means that another operator's call came in between."""
    challenge = ""
    for _ in range(100):
        try:
            proof = [(PROOF_KEY, prove(secret, challenge, method, request))] if challenge else []
            return getattr(stub, method.rpartition("/")[2])(request, timeout_s, proof)
        except grpc.RpcError as error:
            trailers: Any = error.trailing_metadata() or ()
            if (latest := dict(trailers).get(CHALLENGE_KEY, challenge)) == challenge:
                raise
            challenge = latest
    raise UnauthenticatedError("The challenge keeps changing; give the address of one scheduler, not a balancer's.")


class ProofCheck:
    """With no secret, nobody may call."""

    def __init__(self, secret: str | None) -> None:
        self._secret = secret
        self._challenge = secrets.token_hex(16)

    async def check(self, method: str, request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        if not self._secret:
            raise UnauthenticatedError("This scheduler has no shard secret; start it with --shard-secret-file.")
        if offered := dict(context.invocation_metadata() or ()).get(PROOF_KEY):
            challenge = self._challenge
            expected = await asyncio.to_thread(prove, self._secret, challenge, method, request)
            if hmac.compare_digest(str(offered).encode(), expected.encode()) and challenge == self._challenge:
                self._challenge = secrets.token_hex(16)
                return
        context.set_trailing_metadata(((CHALLENGE_KEY, self._challenge),))
        raise UnauthenticatedError("The shard secret is wrong or missing; an API key will not do.")
