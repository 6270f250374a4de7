"""What every API calls: prompts in, text out.

call = await frontend.prepare(record, prompts, frontend.sampling(given))
async with frontend.generate(call) as deltas:
    async for delta in deltas: ...
"""

import asyncio
import contextlib
import functools
import random
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from phalanx.errors import InvalidRequestError, NotFoundError, require
from phalanx.formats.peft import Adapter
from phalanx.scheduler.config import Config
from phalanx.scheduler.frontend.admission import Admission
from phalanx.scheduler.frontend.call_stream import CallStream, read_within
from phalanx.scheduler.frontend.guidance import Guidance, PromptEnd, RenderedChat
from phalanx.scheduler.frontend.lane import Lane
from phalanx.scheduler.frontend.masker import Masker
from phalanx.scheduler.frontend.output import Output
from phalanx.scheduler.frontend.pooler import PoolCalls
from phalanx.scheduler.frontend.prompts import INLINE_CHARACTERS, LONG_CHARACTERS, Prompt, Prompts, size_of
from phalanx.scheduler.frontend.variant import ModelVariant, base_id, no_such_model, no_such_weights
from phalanx.scheduler.request import Request, cache_scope, check_token_ids, new_requests, resume
from phalanx.scheduler.runtime.door import Door, MaskTerms, Parcel, Relay, Served
from phalanx.scheduler.runtime.pacer import Pacer
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.telemetry.call_log import CallLog, CallRecord, current_tenant
from phalanx.scheduler.telemetry.call_timing import RequestTiming
from phalanx.scheduler.telemetry.counters import Counters
from phalanx.scheduler.telemetry.snapshot import Snapshot
from phalanx.scheduler.telemetry.status import describe
from phalanx.scheduler.text.conversation import Conversation
from phalanx.scheduler.text.grammars.guides import Grammars
from phalanx.scheduler.text.replies.plan import ReplyPlan

T = TypeVar("T")

_WAITING_CHARACTERS = 128 << 20
_MAX_DETOKENIZED = _MAX_SCORED = 1 << 20


@dataclass(frozen=True)
class Call:
    """A call that has been validated and is ready to run."""

    record: CallRecord
    outputs: list[Output]
    """The n completions of the first prompt, then those of the second, and so on."""
    guidance: Guidance | None
    """None on a gateway, whose replicas compute the masks."""
    weights_id: str
    """As responses give it, so with the adapter."""
    parcels: Sequence[Parcel] = ()
    """On a gateway, one for each prompt."""

    @property
    def id(self) -> str:
        return self.record.id

    @functools.cached_property
    def requests(self) -> list[Request]:
        return [output.request for output in self.outputs]


class Frontend:
    def __init__(self, config: Config, door: Door | Relay, pacer: Pacer, counters: Counters) -> None:
        self.config = config
        self.call_log = CallLog(config.server, counters)
        self._door = door
        self._relay = door if isinstance(door, Relay) else None
        self.prompts = Prompts(config.model, door.served, keeps_files=self._relay is not None)
        self._pacer = pacer
        self._counters = counters
        # Huge prompts queue apart, so that they delay only each other.
        self._lanes = Lane("tokenize", 2, _WAITING_CHARACTERS), Lane("tokenize-long", 1, _WAITING_CHARACTERS)
        self.admission = Admission(config.batch, door.served)
        self.pooler = PoolCalls(config.batch, door, self.prompts, self.admission, counters, self.off_loop)
        self._seeds = None if self.config.model.seed is None else random.Random(self.config.model.seed)
        self._grammars: Grammars | None = None

    @property
    def ready(self) -> bool:
        return self._door.ready

    @property
    def open_calls(self) -> int:
        return self._counters.open_requests

    @property
    def grammars(self) -> Grammars:
        self._grammars = self._grammars or Grammars(self.served().tokenizer, self.prompts.limits)
        return self._grammars

    def served(self) -> Served:
        return self._door.served()

    def names(self) -> list[str]:
        return [*self.config.model.served_names, *self.adapters()]

    def adapters(self) -> Mapping[str, Adapter]:
        return self._door.adapters()

    def variant(self, model: str | None = None, weights_id: str | None = None) -> ModelVariant:
        """What a call with these fields would run on. Raises NotFoundError if the server has no such thing."""
        is_base = not model or model in self.config.model.served_names
        if not (is_base or model in self.adapters()):
            if model in self.config.model.adapter_paths:
                # Until the server has started, it says that and not that the adapter is unknown.
                self.served()
            raise no_such_model(model or "", self.names())
        served = self.served()
        adapter = served.model.adapter if is_base else self.adapters()[model or ""]
        current = ModelVariant(served.placement.weights_id, adapter)
        if not weights_id or weights_id == current.id:
            return current
        if (older := ModelVariant(base_id(weights_id), adapter)).id == weights_id and older.weights_id:
            with contextlib.suppress(NotFoundError):
                self._door.hold_weights(older.weights_id).release()
                return older
        raise no_such_weights(weights_id, [current.id])

    def hold(self, model: str | None = None, weights_id: str | None = None) -> ModelVariant:
        """Like `variant`. Its weights stay loaded until the current task, which serves the call, has ended."""
        variant, task = self.variant(model, weights_id), asyncio.current_task()
        lease = self._door.hold_weights(variant.weights_id)
        assert task
        task.add_done_callback(lambda _: lease.release())
        return variant

    def snapshot(self) -> Snapshot:
        return self.own_door.snapshot()

    def status(self) -> dict[str, Any]:
        return describe(self.config, self.snapshot())

    def metrics(self) -> bytes:
        from phalanx.scheduler.telemetry.metrics import render

        return render(self.config, self.snapshot(), self._counters)

    def sampling(self, given: Mapping[str, Any], model_defaults: bool = True) -> Sampling:
        """`given` holds the fields that the caller set. The model's generation config can fill in the rest."""
        defaults = self.served().model.sampling_defaults if model_defaults else {}
        if given.get("min_tokens", 0) > defaults.get("max_tokens", 0):
            defaults = {name: value for name, value in defaults.items() if name != "max_tokens"}
        return Sampling(**{**defaults, **given})

    async def tokenize(self, record: CallRecord, prompt: Prompt, add_special_tokens: bool | None = None) -> list[int]:
        """The result may be longer than the context."""
        self.served()
        images = await self.prompts.load_images(prompt, cache_scope(record.tenant))
        encode = functools.partial(self.prompts.encode, prompt, images, add_special_tokens, None)
        return list((await self.off_loop(size_of(prompt, images), encode)).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        model, _, tokenizer = self.served()
        count = len(token_ids)
        require(count <= _MAX_DETOKENIZED, "The number of tokens", count, f"at most {_MAX_DETOKENIZED:,}", "token_ids")

        def work() -> str:
            check_token_ids("token_ids", token_ids, tokenizer.vocab_size if tokenizer.image_side else model.vocab_size)
            return tokenizer.decode(token_ids)

        return await self.off_loop(count, work)

    async def prepare(
        self,
        record: CallRecord,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        add_special_tokens: bool | None = None,
        resumed: Sequence[int] = (),
        rendered: RenderedChat | None = None,
        variant: ModelVariant | None = None,
    ) -> Call:
        """Only a single prompt may be a conversation, have images, or be a rendered chat. `variant` is from `hold`."""
        if pooling := self.served().model.pooling:
            gives = "embeddings" if pooling.task == "embed" else "scores for reranking"
            advice = "" if pooling.is_encoder else " To have it generate, serve it with --runner generate."
            raise InvalidRequestError(f"This model gives {gives}, and generates no text.{advice}")
        held = variant or self.hold()
        limits, count, most = self.prompts.limits, len(prompts) * sampling.n, self.config.batch.max_queued_requests
        require(1 <= count <= most, "The number of prompts times n", count, f"from 1 to {most:,}")
        self.check_logprobs(sampling)
        record.sampling, tokenizer = sampling, self.served().tokenizer
        chat = prompts[0] if isinstance(prompts[0], Conversation) else None
        asked = chat.separate_reasoning if chat else rendered is not None
        separates = self.config.model.reasoning_parser != "none" if asked is None else asked

        def work() -> Call:
            encoded = (self.prompts.encode(prompt, images, add_special_tokens, sampling) for prompt in prompts)
            firsts = new_requests(record.id, encoded, sampling, limits, self._seeds, record.tenant, *held)
            requests = (replace(each, seed=each.seed + i) if i else each for each in firsts for i in range(sampling.n))
            is_read = chat or rendered or plan.limited
            ends = [PromptEnd.of(r.prompt, chat or rendered, tokenizer) if is_read else PromptEnd() for r in firsts]
            readers = (plan.reader(end.tail, end.is_within) for end in ends for _ in range(sampling.n))
            outputs = [
                Output(index, resume(request, resumed, limits), tokenizer, reader, plan.markers)
                for index, (request, reader) in enumerate(zip(requests, readers, strict=True))
            ]
            # The guidance keeps the plan, which must not keep the caller's own lists of tokens.
            plan.sampling = firsts[0].sampling
            if self._relay:
                terms = MaskTerms(chat, separates, [end.is_within for end in ends])
                parcels = self._relay.pack([output.request for output in outputs[:: sampling.n]], terms)
                return Call(record, outputs, None, held.id, parcels)
            guidance = Guidance(plan, ends, tokenizer, limits, firsts[0].shared.salt)
            return Call(record, outputs, guidance, held.id)

        with self.admission.holding(record.tenant, count):
            planning = functools.partial(
                ReplyPlan, chat, sampling, tokenizer.tool_format, tokenizer.reasoning, separates
            )
            plan = await self.off_loop(INLINE_CHARACTERS * bool(chat and chat.tools), planning)
            sampling = plan.sampling
            images = await self.prompts.load_images(prompts[0], cache_scope(record.tenant, sampling.cache_salt))
            # A gateway compiles its template as it loads, and so can spare a short chat the trip to a thread.
            size = sum(size_of(each, images, bool(self._relay)) for each in prompts) + 50 * (count + len(resumed))
            call = await self.off_loop(size + _settings_size(sampling), work)
            # The caller's own lists are far larger than what its requests keep of them.
            sampling = record.sampling = call.requests[0].sampling
            check_scored(call.requests)
            if call.guidance:
                await call.guidance.check(self.grammars, list(resumed))
        return call

    @contextlib.asynccontextmanager
    async def generate(self, call: Call) -> AsyncIterator[CallStream]:
        """Entering queues the call, or raises. Leaving cancels what is left of it."""
        stream = CallStream(self._door, self._pacer)
        with self.admission.holding(call.record.tenant, len(call.requests)), contextlib.closing(stream):
            for output in call.outputs:
                timing = RequestTiming(self._counters, output.request, call.record.arrived_at)
                prompt = output.index // output.request.sampling.n
                guide = call.guidance.new_guide(self.grammars, prompt) if call.guidance else None
                stream.start(output, timing, Masker(self.own_door, output.request, guide) if guide else None)
                call.record.timings.append(timing)
            if self._relay:
                await self._relay.send(call.requests, call.parcels)
            call.record.is_accepted = True
            with read_within(stream, self.config.server.send_timeout_s):
                yield stream

    async def off_loop(self, characters: int, work: Callable[[], T]) -> T:
        """Runs `work` in a thread, unless it is quick. `characters` is its cost, as a length of text to tokenise."""
        if characters < INLINE_CHARACTERS:
            return work()
        return await self._lanes[characters > LONG_CHARACTERS].run(current_tenant(), characters, work)

    async def close(self, timeout_s: float) -> None:
        """Waits for readers first: a request is over for the engine before its last tokens have been sent."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.admission.wait_until_idle()
        for lane in self._lanes:
            lane.close()
        await self.prompts.close()
        if self._grammars:
            await self._grammars.close()

    def check_logprobs(self, sampling: Sampling) -> None:
        most = self.config.model.max_logprobs
        for name, count in (("logprobs", sampling.logprobs), ("prompt_logprobs", sampling.prompt_logprobs)):
            require((count or 0) <= most, name, count, f"at most {most}, which is this server's --max-logprobs")

    @property
    def own_door(self) -> Door:
        assert not self._relay, "A gateway has no engine."
        return cast(Door, self._door)


def check_scored(requests: Sequence[Request]) -> None:
    scored = sum(len(request.prompt) for request in requests if request.sampling.prompt_logprobs is not None)
    name = "With prompt_logprobs, prompt tokens times n"
    require(scored <= _MAX_SCORED, name, scored, f"at most {_MAX_SCORED:,}", "prompt_logprobs")


def _settings_size(sampling: Sampling) -> int:
    """The cost of preparing the settings, in characters to tokenise. A constraint's characters cost far less."""
    text = sum(map(len, sampling.stop)) + (len(sampling.constraint.text) if sampling.constraint else 0)
    listed = len(sampling.stop_token_ids) + len(sampling.logit_bias) + len(sampling.allowed_token_ids)
    return listed + text // 50 + sum(100 + len(word) for word in sampling.bad_words)
