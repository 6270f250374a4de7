"""Adds the bodies, which FastAPI never sees, to its OpenAPI schema."""

from collections.abc import Callable
from typing import Any

from pydantic.json_schema import models_json_schema

from phalanx.scheduler.http import requests, responses

_REFERENCE = "#/components/schemas/{model}"
_BODIES: dict[str, tuple[Any, Any]] = {
    "/v1/completions": (requests.CompletionRequest, responses.Completion),
    "/v1/chat/completions": (requests.ChatRequest, responses.ChatCompletion),
    "/v1/models": (None, responses.ModelList),
    "/v1/models/{model}": (None, responses.ModelCard),
    "/tokenize": (requests.TokenizeRequest, responses.Tokenized),
    "/detokenize": (requests.DetokenizeRequest, responses.Detokenized),
    "/version": (None, responses.Version),
}


def describe(routes_schema: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    schema = routes_schema()
    for path, (request, response) in _BODIES.items():
        (operation,) = schema["paths"][path].values()
        operation["responses"] = {
            "200": {"description": "Success", "content": _content(response)},
            "default": {"description": "A refusal or a failure", "content": _content(responses.ErrorResponse)},
        }
        if request:
            operation["requestBody"] = {"required": True, "content": _content(request)}
        if request and issubclass(request, requests.GenerationRequest):
            operation["responses"]["200"]["content"]["text/event-stream"] = {}
    models = [responses.ErrorResponse, *(model for pair in _BODIES.values() for model in pair if model)]
    _, found = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    key = {"type": "http", "scheme": "bearer", "description": "Needed if the server has --api-key."}
    return schema | {
        "components": {"schemas": found["$defs"], "securitySchemes": {"key": key}},
        "security": [{"key": []}],
    }


def _content(model: type) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
