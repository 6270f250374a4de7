"""vLLM's routes for adapters and sleep, and SGLang's for new weights. `App` has checked the admin key."""

from typing import ClassVar

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from phalanx.errors import InvalidRequestError
from phalanx.scheduler.api.admin import CheckedAdmin
from phalanx.scheduler.api.http.bodies import Bodies
from phalanx.scheduler.api.http.openai import shapes
from phalanx.scheduler.api.http.openai.fields import Fields
from phalanx.scheduler.api.http.openapi import ApiRoute

ADMIN_PATHS = frozenset(
    {"/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights_from_disk"}
    | {"/sleep", "/wake_up", "/is_sleeping"}
)
_BASE = "The base model. It is needed only on a gateway whose replicas serve several."
_SLEEP_QUERY = {
    "level": {"type": "integer", "enum": [1, 2], "default": 1},
    "mode": {"type": "string", "enum": ["wait", "keep", "abort"], "default": "wait"},
}
_WAKE_QUERY = {"tags": {"type": "array", "items": {"type": "string", "enum": ["weights", "kv_cache"]}}}


class LoadAdapterBody(Fields):
    lora_name: str = Field(description="What requests will give as their model.")
    lora_path: str = Field(description="A folder that PEFT wrote, on the scheduler's machine, or a name on the hub.")
    load_inplace: bool | None = Field(None, description="Whether it may replace an adapter of the same name.")
    model: str | None = Field(None, description=_BASE)


class UnloadAdapterBody(Fields):
    lora_name: str


class UpdateWeightsBody(Fields):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "abort_all_requests": (False,),
        "is_async": (False,),
        "keep_pause": (False,),
        "load_format": ("auto",),
    }

    model_path: str = Field(description="A checkpoint's folder, which every shard can read, or a name on the hub.")
    model: str | None = Field(None, description=_BASE)


def admin_routes(admin: CheckedAdmin, bodies: Bodies) -> list[Route]:
    async def load_lora_adapter(request: Request) -> Response:
        """Reads a LoRA adapter, which requests can then name as their model."""
        async with bodies.read(request, LoadAdapterBody.model_validate) as body:
            await admin.load_adapter(body.lora_name, body.lora_path, bool(body.load_inplace), body.model or "")
        return PlainTextResponse(f"Success: the adapter {body.lora_name!a} is loaded.")

    async def unload_lora_adapter(request: Request) -> Response:
        """Takes an adapter's name away. Open requests finish with the adapter."""
        async with bodies.read(request, UnloadAdapterBody.model_validate) as body:
            await admin.unload_adapter(body.lora_name)
        return PlainTextResponse(f"Success: the adapter {body.lora_name!a} is unloaded.")

    async def update_weights_from_disk(request: Request) -> Response:
        """Returns once new requests get the new weights. Open requests finish on the old ones."""
        async with bodies.read(request, UpdateWeightsBody.model_validate) as body:
            weights_id = await admin.update_weights(body.model_path, body.model or "")
        return JSONResponse({"success": True, "message": "New requests get these weights.", "weights_id": weights_id})

    async def sleep(request: Request) -> Response:
        """Frees the shards' memory. Open requests finish first (wait), pause (keep) or fail (abort)."""
        await _refuse_body(request)
        level = request.query_params.get("level", "1")
        await admin.sleep({"1": 1, "2": 2}.get(level, level), request.query_params.get("mode", ""))
        return Response()

    async def wake_up(request: Request) -> Response:
        """Loads the weights again. With tags, the server sleeps on until both have been named."""
        await _refuse_body(request)
        await admin.wake_up(request.query_params.getlist("tags"))
        return Response()

    async def is_sleeping(_: Request) -> Response:
        """Says whether the server is asleep."""
        return JSONResponse({"is_sleeping": await admin.is_sleeping()})

    return [
        ApiRoute("/v1/load_lora_adapter", load_lora_adapter, None, LoadAdapterBody, is_admin=True),
        ApiRoute("/v1/unload_lora_adapter", unload_lora_adapter, None, UnloadAdapterBody, is_admin=True),
        ApiRoute("/update_weights_from_disk", update_weights_from_disk, shapes.Updated, UpdateWeightsBody, True),
        ApiRoute("/sleep", sleep, None, is_admin=True, query=_SLEEP_QUERY),
        ApiRoute("/wake_up", wake_up, None, is_admin=True, query=_WAKE_QUERY),
        ApiRoute("/is_sleeping", is_sleeping, shapes.IsSleeping, is_admin=True),
    ]


async def _refuse_body(request: Request) -> None:
    """Settings in a body would be ignored in silence. And until its body is read, a connection counts as idle."""
    size = 0
    async for chunk in request.stream():
        if chunk.strip(b"{} \r\n") not in (b"", b"null") or (size := size + len(chunk)) > 100:
            raise InvalidRequestError(f"{request.url.path} takes no body; put its settings in the query string.")
