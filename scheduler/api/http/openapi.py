"""/openapi.json, and /docs, which shows it."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from phalanx import __version__
from phalanx.scheduler.api.http.anthropic.request import CountRequest, MessagesRequest
from phalanx.scheduler.api.http.openai import requests, shapes
from phalanx.scheduler.api.http.responses.request import ResponsesRequest

_REFERENCE = "#/components/schemas/{model}"
_BODIES: dict[str, tuple[Any, Any]] = {
    "/v1/completions": (requests.CompletionRequest, shapes.Completion),
    "/v1/chat/completions": (requests.ChatRequest, shapes.ChatCompletion),
    "/v1/responses": (ResponsesRequest, shapes.Response),
    "/v1/messages": (MessagesRequest, shapes.AnthropicMessage),
    "/v1/messages/count_tokens": (CountRequest, shapes.TokenCount),
    "/v1/models": (None, shapes.ModelList),
    "/v1/models/{model}": (None, shapes.ModelCard),
    "/tokenize": (requests.TokenizeRequest, shapes.Tokenized),
    "/detokenize": (requests.DetokenizeRequest, shapes.Detokenized),
    "/version": (None, shapes.Version),
}
# People type their key into this page, so the browser must run only the exact files that have these hashes.
_SWAGGER = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5.36.0"
_STYLE_HASH = "sha384-z/AtSaOHGn5MJ5auAHXUypohywlIWLBZo1jeGmhdpVIbCnFhxAH92cwdV41oyINc"
_SCRIPT_HASH = "sha384-fUpRgC19yPykTqzdrUbdAg8NTiu16NEKf9U12J+IJWCg8/1mEI8f2+PEIz60Wyd+"
_DOCS = f"""<!DOCTYPE html>
<title>Phalanx</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="referrer" content="no-referrer">
<link rel="stylesheet" href="{_SWAGGER}/swagger-ui.css" integrity="{_STYLE_HASH}" crossorigin="anonymous">
<main></main>
<script src="{_SWAGGER}/swagger-ui-bundle.js" integrity="{_SCRIPT_HASH}" crossorigin="anonymous"></script>
<script>SwaggerUIBundle({{url: "openapi.json", dom_id: "main", deepLinking: true}})</script>
"""


def docs_routes(api: Sequence[Route]) -> list[Route]:
    schema = functools.cache(lambda: describe(api))

    async def openapi(_: Request) -> Response:
        return JSONResponse(schema())

    async def docs(_: Request) -> Response:
        return HTMLResponse(_DOCS)

    return [Route("/openapi.json", openapi), Route("/docs", docs)]


def describe(api: Sequence[Route]) -> dict[str, Any]:
    models = [shapes.ErrorResponse, *(model for pair in _BODIES.values() for model in pair if model)]
    _, found = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    key = {"type": "http", "scheme": "bearer", "description": "Needed if the server has --api-key."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Phalanx", "version": __version__},
        "paths": {route.path_format: _operation(route) for route in api if route.include_in_schema},
        "components": {"schemas": found["$defs"], "securitySchemes": {"key": key}},
        "security": [{"key": []}],
    }


def _operation(route: Route) -> dict[str, Any]:
    request, response = _BODIES[route.path_format]
    method = "post" if request else "get"
    operation: dict[str, Any] = {
        "summary": route.name.replace("_", " ").title(),
        "description": route.endpoint.__doc__,
        # Generated clients name their functions after it.
        "operationId": re.sub(r"\W", "_", f"{route.name}{route.path_format}_{method}"),
        "responses": {
            "200": {"description": "Success", "content": _content(response)},
            "default": {"description": "A refusal or a failure", "content": _content(shapes.ErrorResponse)},
        },
    }
    if route.param_convertors:
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string", "title": name.title()}}
            for name in route.param_convertors
        ]
    if request:
        operation["requestBody"] = {"required": True, "content": _content(request)}
    if request and "stream" in request.model_fields:
        operation["responses"]["200"]["content"]["text/event-stream"] = {}
    return {method: operation}


def _content(model: type) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
