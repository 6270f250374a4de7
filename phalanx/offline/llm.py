"""vLLM's offline interface, as a client of a server of its own."""

import contextlib
import functools
import itertools
import os
import random
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from phalanx.client.messages import detokenize_request, generate_request, tokenize_request
from phalanx.errors import InvalidRequestError
from phalanx.formats.chat_content import parts_of, text_of
from phalanx.formats.hub import cached_in
from phalanx.offline.adapters import LoadedAdapters, LoRARequest, LoRARequests, list_adapters
from phalanx.offline.calls import ServerCalls, as_server_path
from phalanx.offline.outputs import (
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
    request_output,
    scored_token_ids,
)
from phalanx.offline.params import SamplingParams
from phalanx.offline.pooling import Pooler, PoolingParamsList, embed_entries, read_truncation, score_entries
from phalanx.offline.private_server import PrivateServer
from phalanx.offline.progress import UseTqdm, progress_bar
from phalanx.offline.prompts import (
    PromptType,
    check_conversation,
    list_conversations,
    list_prompts,
    one_for_each,
    read_extras,
    read_images,
    read_prompt,
)
from phalanx.offline.refusals import ANY, as_bad_argument, refuse_others
from phalanx.offline.settings import data_parallel_size, make_config, with_keywords
from phalanx.protos import inference_pb2 as pb
from phalanx.scheduler.request import Limits, new_request
from phalanx.scheduler.text.templates.images import MARKER

Params = SamplingParams | Sequence[SamplingParams] | None
Input = list[int] | pb.TokenizeRequest
Messages = Sequence[Mapping[str, Any]]

_HARMLESS = {
    **dict.fromkeys(("prompt_adapter_request", "guided_options_request"), (None,)),
    **dict.fromkeys(("mm_processor_kwargs", "tokenization_kwargs"), ({},)),
    "chat_template_content_format": ("auto", "string", "openai"),
    "priority": ANY,
}


class LLM:
    """A model, run by child processes. Keywords are the flags of `phalanx serve`; docs/offline.md has the rest."""

    def __init__(self, model: str | os.PathLike[str], *, seed: int | None = 0, **settings: Any) -> None:
        self._config = make_config({"model": model, "seed": seed, **settings})
        # Drawn here, because the order in which requests reach the server varies.
        self._seeds = random.Random(self._config.model.seed)
        self._request_ids = itertools.count()
        groups = data_parallel_size(settings)
        self._server = PrivateServer(self._config, groups)
        self._calls = ServerCalls(self._server, self._config, groups)
        self._adapters = LoadedAdapters(self._calls, self._config.model.max_loras)
        self._pooler = Pooler(self._calls, self._config.batch.max_queued_requests)
        self._stop = weakref.finalize(self, self._server.stop)
        try:
            self._server.start()
            (self._info,) = self._calls.run("GetModelInfo", [pb.GetModelInfoRequest()])
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. Every prompt is checked before any is run."""
        refuse_others(others, _HARMLESS)
        listed = list_prompts(prompts)
        params, texts, inputs = self._list_params(sampling_params, len(listed)), [], list[Input]()
        for index, prompt in enumerate(listed):
            with as_bad_argument(index):
                (text, ids), images = read_prompt(prompt), read_images(prompt)
                given = (text or "") if ids is None else ids
                inputs.append(
                    tokenize_request(given, {"images": images}) if images or isinstance(given, str) else given
                )
            texts.append(text)
        extras = read_extras(
            listed, others.get("priority") if self._config.batch.scheduling_policy == "priority" else None
        )
        adapters = list_adapters(lora_request, len(listed))
        return self._run(texts, inputs, self._tokenize(inputs, use_tqdm), params, adapters, use_tqdm, extras)

    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        lora_request: LoRARequests = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or many. A model's thought is set apart, in each output's `reasoning`.

        Tools are shown to the model, and its calls stay in the text.
        """
        refuse_others(others, _HARMLESS)
        conversations = list_conversations(messages)
        params = self._list_params(sampling_params, len(conversations))
        adapters = list_adapters(lora_request, len(conversations))
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        variables, texts, inputs = dict(chat_template_kwargs or {}), [], list[Input]()
        for index, conversation in enumerate(conversations):
            with as_bad_argument(index):
                check_conversation(conversation)
                # A server runs no template that comes with a request.
                if chat_template:
                    arguments = {"tools": tools, **options, **variables, "chat_template": chat_template}
                    text, own_ids, images = self._render(conversation, arguments)
                    texts.append(text)
                    inputs.append(tokenize_request(own_ids, {"images": images}) if images else own_ids)
                else:
                    inputs.append(
                        tokenize_request(conversation, {"tools": tools, "template_variables": variables, **options})
                    )
        token_ids = self._tokenize(inputs, use_tqdm)
        if not chat_template:
            texts = [response.text for response in self._calls.run("Detokenize", map(detokenize_request, token_ids))]
        separates = self._config.model.reasoning_parser != "none"
        chat = pb.ChatOptions(separate_reasoning=separates, continue_final_message=bool(continue_final_message))
        return self._run(texts, inputs, token_ids, params, adapters, use_tqdm, chat=chat)

    def embed(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParamsList = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt, in order. A prompt that is too long is refused, unless it is to be truncated."""
        entries = embed_entries(prompts, pooling_params, read_truncation(truncate_prompt_tokens, tokenization_kwargs))
        with self._running(list_adapters(lora_request, len(entries)), use_tqdm) as (models, bar):
            return self._pooler.embed(entries, models, bar)

    def score(
        self,
        data_1: PromptType | Iterable[PromptType],
        data_2: PromptType | Iterable[PromptType],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        pooling_params: PoolingParamsList = None,
        lora_request: LoRARequests = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """A score for each document in `data_2`, against the one query in `data_1` or the query in its place."""
        truncation = read_truncation(truncate_prompt_tokens, tokenization_kwargs)
        entries = score_entries(data_1, data_2, pooling_params, truncation)
        with self._running(list_adapters(lora_request, len(entries)), use_tqdm) as (models, bar):
            return self._pooler.score(entries, models, bar)

    def update_weights_from_disk(self, model_path: str | os.PathLike[str]) -> str:
        """Later calls get the checkpoint's weights. Returns their `weights_id`. A refusal leaves the old weights."""
        with self._calls.admin() as admin:
            return admin.update_weights(as_server_path(model_path))

    def sleep(self, level: int = 1, mode: str | None = None) -> None:
        """Frees the memory of the weights and the KV cache until `wake_up`."""
        with self._calls.admin() as admin:
            admin.sleep(level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        with self._calls.admin() as admin:
            admin.wake_up(tags)

    def is_sleeping(self) -> bool:
        with self._calls.admin() as admin:
            return admin.is_sleeping()

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json, which apply when a call gives none."""
        given = {field.name: value for field, value in self._info.default_sampling.ListFields()}
        # 0.7 has travelled as a float32.
        given |= {name: float(f"{value:.7g}") for name, value in given.items() if isinstance(value, float)}
        return SamplingParams(**given)

    def get_tokenizer(self) -> Any:
        """A transformers tokenizer like the server's. The first call imports transformers."""
        return self._tokenizer.pretrained

    def close(self) -> None:
        """Ends the processes, and frees their devices. Garbage collection and the caller's exit do the same."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _running(self, adapters: Sequence[LoRARequest | None], use_tqdm: UseTqdm) -> Iterator[tuple[list[str], Any]]:
        """Gives the model that each prompt names, and the progress bar."""
        with (
            self._adapters.using(adapters) as models,
            contextlib.closing(progress_bar(use_tqdm, len(adapters), "Processed prompts")) as bar,
        ):
            yield models, bar

    def _list_params(self, given: Any, count: int) -> list[SamplingParams]:
        given = self.get_default_sampling_params() if given is None else given
        return one_for_each(given, count, "sampling_params", SamplingParams)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from phalanx.scheduler.loading import load_model

        config = self._config.model
        # This process may have imported the hub's library already, with another cache.
        for name, revision in (("model", config.revision), ("tokenizer", config.tokenizer_revision)):
            if config.download_dir and (folder := cached_in(config.download_dir, getattr(config, name), revision)):
                config = replace(config, **{name: folder})  # type: ignore[arg-type]
        return load_model(config)[1]

    def _render(self, conversation: Messages, arguments: Mapping[str, Any]) -> tuple[str, list[int], list[Any]]:
        """The prompt as text and as tokens, and its images. As text, it would let a user write control tokens."""
        parts = [parts_of(turn.get("content"), f"messages[{index}]") for index, turn in enumerate(conversation)]
        turns = [{**turn, "content": text_of(own, MARKER)} for turn, own in zip(conversation, parts, strict=True)]
        chat = self._tokenizer.apply_template({**arguments, "conversation": turns})
        images = [part.source for own in parts for part in own if not isinstance(part, str)]
        return chat.text, self._tokenizer.encode_chat(chat), images

    def _tokenize(self, inputs: Sequence[Input], use_tqdm: UseTqdm) -> list[list[int]]:
        with contextlib.closing(progress_bar(use_tqdm, len(inputs), "Adding requests", delay=1, leave=False)) as bar:
            responses = self._calls.run("Tokenize", (None if isinstance(each, list) else each for each in inputs), bar)
        return [
            given if isinstance(given, list) else list(response.token_ids)
            for given, response in zip(inputs, responses, strict=True)
        ]

    def _run(
        self,
        texts: Sequence[str | None],
        inputs: Sequence[Input],
        prompts: list[list[int]],
        params: Sequence[SamplingParams],
        adapters: Sequence[LoRARequest | None],
        use_tqdm: UseTqdm,
        extras: Sequence[pb.SamplingParams] = (),
        chat: pb.ChatOptions | None = None,
    ) -> list[RequestOutput]:
        limits, previous = Limits(self._info.max_model_len, self._info.vocab_size, frozenset()), None
        requests = []
        for index, own in enumerate(params):
            with as_bad_argument(index):
                if own is not previous:
                    previous, sampling, template = own, own.checked(), generate_request("", "", own.options())
                # An image's tokens need not be in the vocabulary.
                own_limits = replace(limits, vocab_size=2**31) if _has_images(inputs[index]) else limits
                try:
                    checked = new_request(
                        str(next(self._request_ids)), prompts[index], sampling, own_limits, self._seeds
                    )
                except InvalidRequestError as error:
                    raise InvalidRequestError(with_keywords(str(error))) from None
            prompts[index] = list(checked.prompt)
            requests.append((checked, template.sampling))

        def messages(models: Sequence[str]) -> Iterator[pb.GenerateRequest]:
            for index, (given, (checked, shared)) in enumerate(zip(inputs, requests, strict=True)):
                fields: dict[str, Any] = {"token_ids": checked.prompt}
                # Tokens alone hold no picture, and do not show where a message that is continued began.
                if not isinstance(given, list) and (_has_images(given) or given.chat.continue_final_message):
                    fields = {field.name: value for field, value in given.ListFields()}
                message = pb.GenerateRequest(**fields, request_id=checked.id, sampling=shared)
                message.model = models[index]
                message.chat.MergeFrom(chat or pb.ChatOptions())
                if message.messages:
                    message.chat.tool_choice = "none"
                message.sampling.MergeFrom(extras[index] if extras else pb.SamplingParams())
                message.sampling.seed = checked.seed
                yield message

        with self._running(adapters, use_tqdm) as (models, bar):
            responses = self._calls.run("Generate", messages(models), bar)
        scored = list(set(itertools.chain.from_iterable(map(scored_token_ids, responses, prompts))))
        pieces = self._calls.run("Detokenize", [detokenize_request(scored)])[0].pieces if scored else []
        named = dict(zip(scored, pieces, strict=True))
        return list(map(request_output, responses, texts, prompts, params, adapters, itertools.repeat(named)))


def _has_images(given: Input) -> bool:
    return not isinstance(given, list) and bool(given.images or any(message.parts for message in given.messages))
