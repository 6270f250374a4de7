"""Deltas as OpenAI's completions and chat completions. Plain dictionaries, since this runs for every token."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from phalanx.protos import as_int64
from phalanx.scheduler.api.http.encoding import encode, encode_large
from phalanx.scheduler.api.http.errors import error_body
from phalanx.scheduler.api.http.openai.logprobs import Scores
from phalanx.scheduler.api.http.openai.requests import ChatRequest, CompletionRequest, GenerationRequest, StreamOptions
from phalanx.scheduler.frontend.frontend import Call
from phalanx.scheduler.frontend.output import Delta
from phalanx.scheduler.text.replies.reader import Part
from phalanx.scheduler.text.replies.reasoning import THINK
from phalanx.scheduler.text.tokenizer import Tokenizer

Json = dict[str, Any]

_DONE = "data: [DONE]\n\n"
_ABOUT_NO_PROMPT = dict.fromkeys(("prompt_logprobs", "prompt_token_ids"))
"""vLLM's clients read these, whether or not they asked for them."""


class OpenAiReply:
    """Keeps no reference to the body, which may be far larger than its tokens."""

    ID_PREFIX: str
    OBJECTS: tuple[str, str]
    """The value of `object` in a whole reply, and in a chunk of a stream."""

    def __init__(self, call: Call, body: GenerationRequest, model: str, scores: Scores) -> None:
        options = body.stream_options or StreamOptions()
        self.is_stream = bool(body.stream)
        self._ends_with_usage = bool(options.include_usage)
        self._usage_in_chunks = self._ends_with_usage and bool(options.continuous_usage_stats)
        self._with_token_ids = bool(body.return_token_ids)
        self._repeats_prompt = self._with_token_ids
        self._resumed = call.requests[0].resumed
        """Its caller has these tokens already, and all that came with the first of them."""
        self._prompt_logprobs = None if self._resumed else body.prompt_logprobs
        self._scores = scores
        self._call = call
        self._sampling = call.requests[0].sampling
        self._counts: dict[int, tuple[int, int]] = {}
        """Generated and cached tokens of each completion that has begun."""
        head = {"id": self.ID_PREFIX + call.id, "object": self.OBJECTS[self.is_stream], "created": int(time.time())}
        self._opening = encode({**head, "model": model, "system_fingerprint": call.weights_id})[:-1] + ',"choices":['

    def cost(self, delta: Delta) -> int:
        scores = len(delta.logprobs) * (1 + (self._sampling.logprobs or 0))
        scores += len(delta.prompt_logprobs) * (1 + (self._sampling.prompt_logprobs or 0))
        cost = 20 + 10 * scores + len(delta.token_ids)
        if delta.parts:
            cost += sum(len(part.text) for part in delta.parts) // 16
        if delta.index in self._counts:
            return cost
        return cost + len(self._resumed) + len(delta.request.prompt) * self._repeats_prompt

    def whole(self, deltas: Sequence[Delta]) -> str:
        choices = ",".join(encode_large(self._write(delta)) for delta in deltas)
        rest = encode_large(
            {
                "usage": self._total_usage(),
                "service_tier": None,
                "kv_transfer_params": None,
                **self._beside_choices(deltas[0]),
            }
        )
        return f"{self._opening}{choices}],{rest[1:]}"

    def events(self, delta: Delta, to_json: Callable[[Any], str] = encode) -> str:
        first = "" if delta.index in self._counts else self._first_event(delta)
        choice = to_json(self._write(delta))
        return first + self._event(choice, self._usage_so_far(delta))

    def last_event(self) -> str:
        return (self._event("", {"usage": self._total_usage()}) if self._ends_with_usage else "") + _DONE

    def error_event(self, error: Exception) -> str:
        return f"data: {encode(error_body(error))}\n\n{_DONE}"

    def _write(self, delta: Delta) -> Json:
        choice = self._choice(delta, is_first := delta.index not in self._counts)
        self._counts[delta.index] = delta.completion_tokens, delta.cached_tokens
        choice["finish_reason"], choice["stop_reason"] = delta.finish_reason or None, delta.stop_reason
        if self._with_token_ids or not self.is_stream:
            choice["token_ids"] = delta.token_ids if self._with_token_ids else None
        if self._with_token_ids and is_first:
            choice["seed"] = as_int64(delta.request.seed)
        return choice

    def _choice(self, delta: Delta, is_first: bool) -> Json:
        raise NotImplementedError

    def _first_event(self, delta: Delta) -> str:
        return ""

    def _beside_choices(self, delta: Delta) -> Json:
        return {}

    def _event(self, choice: str, rest: Json) -> str:
        return f"data: {self._opening}{choice}]{',' + encode_large(rest)[1:] if rest else '}'}\n\n"

    def _about_prompt(self, delta: Delta) -> Json:
        about, prompt = dict[str, Any](_ABOUT_NO_PROMPT), delta.request.prompt
        if self._prompt_logprobs is not None:
            about["prompt_logprobs"] = self._scores.for_prompt(prompt, delta.prompt_logprobs, self._prompt_logprobs)
        if self._with_token_ids:
            about["prompt_token_ids"] = list(prompt)
        return about

    def _usage_so_far(self, delta: Delta) -> Json:
        if not self._usage_in_chunks:
            return {}
        return {"usage": _usage(len(delta.request.prompt), *self._counts.get(delta.index, (0, delta.cached_tokens)))}

    def _total_usage(self) -> Json:
        """A prompt counts once, however many completions it has."""
        firsts = range(0, len(self._call.requests), self._sampling.n)
        prompt = sum(len(self._call.requests[index].prompt) for index in firsts)
        generated = sum(generated for generated, _ in self._counts.values())
        return _usage(prompt, generated, sum(self._counts[index][1] for index in firsts))


class CompletionReply(OpenAiReply):
    ID_PREFIX, OBJECTS = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, call: Call, body: CompletionRequest, model: str, scores: Scores, tokenizer: Tokenizer) -> None:
        super().__init__(call, body, model, scores)
        self._tokenizer = tokenizer
        self._echo, self._only_echoes = bool(body.echo), body.only_echoes
        self._repeats_prompt |= self._echo
        self._as_sent = body.prompts() if body.echo and not body.truncate_prompt_tokens else None
        self._offsets: dict[int, int] = {}

    def _write(self, delta: Delta) -> Json:
        if self._only_echoes:
            delta = replace(delta, text="", token_ids=[], logprobs=[], completion_tokens=0)
            delta.finish_reason, delta.stop_reason = "length", None
        return super()._write(delta)

    def _choice(self, delta: Delta, is_first: bool) -> Json:
        echo = self._prompt_text(delta) if is_first and self._echo else ""
        echoes = is_first and self._echo and not self._resumed
        choice = {"index": delta.index, "text": echo * echoes + delta.text, "logprobs": None}
        if (count := self._sampling.logprobs) is not None:
            width = functools.partial(self._scores.width, skip_special_tokens=self._sampling.skip_special_tokens)
            widths = map(width, delta.token_ids)
            start = len(echo) + sum(map(width, self._resumed)) if is_first else self._offsets[delta.index]
            *offsets, self._offsets[delta.index] = itertools.accumulate(widths, initial=start)
            prompt = delta.request.prompt if echoes else ()
            entries = [None, *delta.prompt_logprobs, *delta.logprobs] if echoes else delta.logprobs
            offsets = self._scores.prompt_offsets(prompt, echo) + offsets
            choice["logprobs"] = self._scores.for_completion([*prompt, *delta.token_ids], entries, offsets, count)
        return choice | self._about_prompt(delta) if is_first else choice

    def _prompt_text(self, delta: Delta) -> str:
        sent = self._as_sent and self._as_sent[delta.index // self._sampling.n]
        return sent if isinstance(sent, str) else self._tokenizer.decode(delta.request.prompt)


class ChatReply(OpenAiReply):
    ID_PREFIX, OBJECTS = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, call: Call, body: ChatRequest, model: str, scores: Scores) -> None:
        super().__init__(call, body, model, scores)
        self._echo, self._shows_reasoning = body.echoed(), body.include_reasoning is not False
        self._echoed_thought = ""
        if THINK.is_unfinished(self._echo.lstrip()) and call.outputs[0].begins_in_thought:
            self._echo, self._echoed_thought = "", self._echo.lstrip().removeprefix(THINK.opening).lstrip()
        if self._resumed:
            self._echo = self._echoed_thought = ""

    def _choice(self, delta: Delta, is_first: bool) -> Json:
        message: Json = {"content": self._echo + delta.text if is_first else delta.text}
        echoed_thought = self._echoed_thought if is_first else ""
        if delta.parts or echoed_thought:
            message["content"] = message["content"] or None
            if self._shows_reasoning and (reasoning := echoed_thought + delta.reasoning):
                # vLLM has had both names, and clients read either.
                message["reasoning"] = message["reasoning_content"] = reasoning
            if calls := delta.tool_calls:
                message["tool_calls"] = list(map(self._tool_call, calls))
        logprobs = self._scores.for_chat(delta.token_ids, delta.logprobs) if delta.logprobs else None
        if self.is_stream:
            return {"index": delta.index, "delta": message, "logprobs": logprobs}
        unset = {"role": "assistant", "refusal": None, "reasoning": None, "reasoning_content": None}
        return {"index": delta.index, "message": unset | message, "logprobs": logprobs}

    def _first_event(self, delta: Delta) -> str:
        role = {"role": "assistant", "content": ""}
        choice = {"index": delta.index, "delta": role, "logprobs": None, "finish_reason": None}
        return self._event(
            encode(choice), self._usage_so_far(delta) | ({} if self._counts else self._about_prompt(delta))
        )

    def _beside_choices(self, delta: Delta) -> Json:
        return self._about_prompt(delta)

    def _tool_call(self, call: Part) -> Json:
        """Only its first part has more than arguments."""
        written: Json = {"index": call.index} if self.is_stream else {}
        if call.id:
            return written | {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.text},
            }
        return written | {"function": {"arguments": call.text}}


def _usage(prompt: int, generated: int, cached: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
