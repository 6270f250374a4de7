"""Gives each HTTP request its record, and each response its id."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from phalanx.scheduler.telemetry.call_log import ID_HEADER, CallLog, CallRecord

_RUNNING = {
    *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/invocations"),
    *("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"),
}
"""The routes that run the model, whose calls are counted."""


def record_of(scope: Scope) -> CallRecord:
    record: CallRecord = scope["phalanx.record"]
    return record


def recorded(app: ASGIApp, records: CallLog) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                request_id = record.short_id if record.has_header_id else record.header_id
                message["headers"] = [*message["headers"], (ID_HEADER.encode(), request_id.strip().encode("latin-1"))]
            await send(message)

        headers = ((name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"])
        generates = scope["method"] == "POST" and scope["path"] in _RUNNING
        api = "anthropic" if scope["path"].startswith("/v1/messages") else "openai"
        with records.open(api, scope["path"][:200], headers, generates) as record:
            scope["phalanx.record"] = record
            try:
                await app(scope, receive, send_with_id)
            # The API has answered it with a 500. uvicorn would log it a second time, and without its id.
            except Exception as error:
                if error is not record.error:
                    raise

    return call
