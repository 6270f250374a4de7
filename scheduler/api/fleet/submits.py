"""A prompt and its completions on the wire: how a gateway writes them, and how a replica checks and reads them."""

import functools
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from phalanx.errors import InvalidRequestError, OverloadedError, require
from phalanx.formats.chat_content import ImagePart
from phalanx.formats.peft import Adapter
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.api.fleet.settings import read_plan, read_sampling, write_plan, write_sampling
from phalanx.scheduler.api.fleet.tenancy import Tenancy
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.frontend.frontend import Frontend, check_scored
from phalanx.scheduler.frontend.guidance import Guidance, PromptEnd
from phalanx.scheduler.frontend.prompts import WithImages
from phalanx.scheduler.image import Image, PlacedImage
from phalanx.scheduler.request import Illustrated, Pool, Request, cache_scope, carry_on, new_pool_requests, new_request
from phalanx.scheduler.runtime.door import MaskTerms, Parcel

MAX_SUBMIT_BYTES = 256 << 20
_MAX_PARCEL_BYTES = MAX_SUBMIT_BYTES // 2
"""The rest is for the tokens that its completions may have when they move."""


class Prepared(NamedTuple):
    requests: list[Request]
    guidance: Guidance | None


def write_parcels(
    firsts: Sequence[Request], terms: MaskTerms, flags: ModelConfig, weights_id: str, adapter: str, tenant_proof: bytes
) -> list[Parcel]:
    """Serialised messages merge when they are joined, so a parcel is written once however often its prompt moves."""
    first, sampling_json = firsts[0], write_sampling(firsts[0].sampling)

    def common(leaves_thought_open: bool) -> bytes:
        return pb.Submit(
            request_id=first.id.encode(errors="replace").decode(),
            weights_id=weights_id,
            adapter=adapter,
            tenant=first.shared.tenant,
            tenant_proof=tenant_proof,
            sampling_json=sampling_json,
            plan_json=write_plan(first.sampling, terms, leaves_thought_open, flags),
        ).SerializeToString()

    commons = {is_open: common(is_open) for is_open in set(terms.open_thoughts)}
    parcels: list[Parcel] = []
    for request, is_open in zip(firsts, terms.open_thoughts, strict=True):
        own = pb.Submit(prompt=request.prompt.tobytes(), max_len=request.max_len)
        if task := request.task:
            own.pool.CopyFrom(pb.PoolTask(**task._asdict()))
        for start, image in request.images:
            if isinstance(image.file, str):
                own.images.add(start=start, data_url=image.file)
            else:
                own.images.add(start=start, file=image.file)
        parcels.append((commons[is_open], own.SerializeToString()))
    if (size := sum(len(part) for parcel in parcels for part in parcel)) > _MAX_PARCEL_BYTES:
        raise InvalidRequestError(
            f"The prompts, each with its images and settings, take {size >> 20:,} MiB, and a gateway passes on at most "
            f"{_MAX_PARCEL_BYTES >> 20} MiB; send fewer at once.",
            "prompt",
        )
    return parcels


async def prepare(submit: pb.Submit, tenancy: Tenancy, frontend: Frontend, adapter: Adapter | None) -> Prepared:
    """Checks all that the other APIs check: a gateway is only a caller with a key."""
    (model, _, tokenizer), limits = frontend.served(), frontend.prompts.limits
    if submit.HasField("pool") != bool(model.pooling):
        does = (
            "gives embeddings or scores, and no text; upgrade the gateway" if model.pooling else "only generates text"
        )
        raise InvalidRequestError(f"This model {does}.", "model")
    whose = tenancy.tenant, submit.weights_id, adapter
    prompt, settings_size = _token_ids(submit.prompt), (len(submit.sampling_json) + len(submit.plan_json)) // 4
    options = await frontend.off_loop(settings_size, functools.partial(read_sampling, submit.sampling_json))
    options["cache_salt"] = tenancy.salt(options.get("cache_salt", ""))
    if model.pooling:
        require(len(submit.completions) == 1, "The number of completions", len(submit.completions), "1 for pooling")
        inputs = [(prompt, Pool(submit.pool.first_position, submit.pool.second_segment_start))]
        settings = options["cache_salt"], options.get("priority", 0)
        pool = functools.partial(new_pool_requests, submit.request_id, inputs, limits, *whose, *settings)
        return Prepared(await frontend.off_loop(len(prompt) // 8, pool), None)
    images = await _load_images(submit, prompt, cache_scope(tenancy.tenant, options["cache_salt"]), frontend)

    def work() -> Prepared:
        plan, is_open = read_plan(submit.plan_json, options, tokenizer)
        frontend.check_logprobs(plan.sampling)
        count, outputs = len(submit.completions), [_token_ids(each.resumed) for each in submit.completions]
        require(count <= plan.sampling.n, "The number of completions", count, "at most n")
        most = frontend.config.batch.max_queued_requests
        require(count <= most, "The number of prompts times n", count, f"from 1 to {most:,}")
        longest = len(prompt) + max(map(len, outputs))
        require(longest < submit.max_len, "max_len", submit.max_len, "above the number of tokens so far")
        if longest >= limits.max_model_len:
            # Another replica may have a larger cache.
            raise OverloadedError(f"This replica takes only {limits.max_model_len:,} tokens in a request.")
        first = new_request(submit.request_id, Illustrated(prompt, images), plan.sampling, limits, None, *whose)
        max_len = min(first.max_len, submit.max_len)
        # The gateway got the prompt's scores with the first token of any completion.
        if any(outputs):
            first = replace(first, sampling=replace(first.sampling, prompt_logprobs=None))
        requests = [replace(first, seed=completion.seed, max_len=max_len) for completion in submit.completions]
        requests = [carry_on(r, output, limits) if output else r for r, output in zip(requests, outputs, strict=True)]
        check_scored(requests)
        if first.sampling.unmasked_tokens is None:
            return Prepared(requests, None)
        plan.sampling, end = first.sampling, PromptEnd.known(first.prompt, is_open, tokenizer)
        return Prepared(requests, Guidance(plan, [end], tokenizer, limits, first.shared.salt))

    tokens = len(prompt) + sum(len(each.resumed) // 4 + 200 for each in submit.completions)
    sifted = sum(100 + len(word) for word in options.get("bad_words", ()))
    prepared = await frontend.off_loop(settings_size + sifted + tokens // 8, work)
    if prepared.guidance:
        await prepared.guidance.check(frontend.grammars, list(prepared.requests[0].resumed))
    return prepared


async def _load_images(
    submit: pb.Submit, prompt: "array[int]", scope: str, frontend: Frontend
) -> tuple[PlacedImage, ...]:
    if not submit.images:
        return ()
    parts = [ImagePart(each.data_url or each.file, f"images[{index}]") for index, each in enumerate(submit.images)]
    loaded: Sequence[Image] = await frontend.prompts.load_images(WithImages((), parts), scope)
    placed, free_from = [PlacedImage(each.start, image) for each, image in zip(submit.images, loaded, strict=True)], 0
    for each in placed:
        if each.start < free_from or prompt[each.start : each.stop] != each.image.token_ids:
            raise InvalidRequestError(f"The prompt lacks an image's tokens at {each.start:,}.", "prompt")
        free_from = each.stop
    return tuple(placed)


def _token_ids(packed: bytes) -> "array[int]":
    require(len(packed) % 4 == 0, "The size of a list of tokens", len(packed), "a multiple of 4 bytes", "prompt")
    return array("i", packed)
