"""Gives each call of any gRPC service its record, its id and the status of its error."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from phalanx.errors import PhalanxError
from phalanx.net.rpc import Context, caller, with_statuses
from phalanx.scheduler.telemetry.call_log import ID_HEADER, CallLog, CallRecord

_RUNNING = ("/Generate", "/GenerateStream", "/Embed", "/Score", "/Rerank")
"""The methods that run the model, whose calls are counted."""


@contextlib.asynccontextmanager
async def recorded(records: CallLog, method: str, context: Context, message: Any = None) -> AsyncIterator[CallRecord]:
    """`method` is a whole path, such as /phalanx.v1.InferenceService/Generate."""
    api, generates = "vllm_grpc" if method.startswith("/vllm.") else "grpc", method.endswith(_RUNNING)
    async with with_statuses(context, message):
        try:
            with records.open(api, method[:200], context.invocation_metadata() or (), generates) as record:
                record.tenant = caller.get()
                record.rename(getattr(message, "request_id", ""))
                # Not in the initial metadata: once a client has any, it no longer retries the call.
                context.set_trailing_metadata((*(context.trailing_metadata() or ()), (ID_HEADER, record.header_id)))
                try:
                    yield record
                # A write to a caller that has left can fail before its task is cancelled.
                except grpc.aio.BaseError:
                    record.end("cancelled")
                    raise
        except PhalanxError:
            raise
        except Exception:
            if record.error is None:
                raise
            await context.abort(grpc.StatusCode.INTERNAL, "The server failed; its log has the cause.")
