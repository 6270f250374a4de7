"""/openapi.json, and /docs, which shows it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from phalanx import __version__
from phalanx.scheduler.api.http.openai import shapes

_REFERENCE = "#/components/schemas/{model}"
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


class ApiRoute(Route):
    """A route that /openapi.json describes, with its endpoint's docstring.

    It is a POST if it has a `body`, or a `query` with the schema of each setting. With no `reply`, it answers no JSON.
    """

    def __init__(
        self,
        path: str,
        endpoint: Callable[..., Any],
        reply: type[BaseModel] | None,
        body: type[BaseModel] | None = None,
        is_admin: bool = False,
        query: Mapping[str, object] | None = None,
    ) -> None:
        self.method = "POST" if body or query else "GET"
        super().__init__(path, endpoint, methods=[self.method])
        self.reply, self.body, self.is_admin, self.query = reply, body, is_admin, query


def docs_routes(api: Sequence[Route]) -> list[Route]:
    schema = functools.cache(lambda: describe([route for route in api if isinstance(route, ApiRoute)]))

    async def openapi(_: Request) -> Response:
        return JSONResponse(schema())

    async def docs(_: Request) -> Response:
        return HTMLResponse(_DOCS)

    return [Route("/openapi.json", openapi), Route("/docs", docs)]


def describe(api: Sequence[ApiRoute]) -> dict[str, Any]:
    models: list[Any] = [model for route in api for model in (route.body, route.reply, shapes.ErrorResponse) if model]
    _, found = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    keys = {"key": {"type": "http", "scheme": "bearer", "description": "Needed if the server has --api-key."}}
    if any(route.is_admin for route in api):
        keys["admin"] = {"type": "http", "scheme": "bearer", "description": "That of --admin-key."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Phalanx", "version": __version__},
        "paths": {route.path_format: _operation(route) for route in api},
        "components": {"schemas": found["$defs"], "securitySchemes": keys},
        "security": [{"key": []}],
    }


def _operation(route: ApiRoute) -> dict[str, Any]:
    operation: dict[str, Any] = {
        "summary": route.name.replace("_", " ").title(),
        "description": route.endpoint.__doc__,
        "operationId": route.name,
        "responses": {
            "200": {"description": "Success", **({"content": _content(route.reply)} if route.reply else {})},
            "default": {"description": "A refusal or a failure", "content": _content(shapes.ErrorResponse)},
        },
    }
    if route.param_convertors:
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string", "title": name.title()}}
            for name in route.param_convertors
        ]
    if route.query:
        operation["parameters"] = [{"name": name, "in": "query", "schema": each} for name, each in route.query.items()]
    if route.is_admin:
        operation["security"] = [{"admin": []}]
    if route.body:
        operation["requestBody"] = {"required": True, "content": _content(route.body)}
        if "stream" in route.body.model_fields:
            operation["responses"]["200"]["content"]["text/event-stream"] = {}
    return {route.method.lower(): operation}


def _content(model: type) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}
