"""Turns prompts and conversations into tokens, and tokens into text."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer as Backend

from phalanx.errors import InvalidRequestError, OverloadedError
from phalanx.host.resources import available_memory
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.text.control_tokens import ControlTokens
from phalanx.scheduler.text.conversation import Conversation
from phalanx.scheduler.text.replies.reasoning import find_reasoning
from phalanx.scheduler.text.templates.images import MARKER
from phalanx.scheduler.text.templates.masking import Masking
from phalanx.scheduler.text.templates.rendering import render_chat
from phalanx.scheduler.text.templates.switches import with_thinking_switch
from phalanx.scheduler.text.tools import find_format
from phalanx.scheduler.text.tools.syntax.format import ToolFormat
from phalanx.vision.side import ImageSide

_MEMORY_PER_BYTE = 200
"""About the peak of tokenising English."""


class ChatText(NamedTuple):
    """A conversation as the template wrote it."""

    text: str
    masked: str | None = None
    """The same, with what users and tools said masked so that it spells no control token. None if that hid nothing."""
    must_mask: bool = False
    """Whether they are already known to have spelled one."""
    template: str = ""

    def changed(self, change: Callable[[str], str]) -> "ChatText":
        return self._replace(text=change(self.text), masked=self.masked and change(self.masked))


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, pretrained: Any, image_side: ImageSide | None = None, flags: ModelConfig | None = None) -> None:
        self.pretrained, flags = pretrained, flags or ModelConfig("")
        self.image_side = image_side
        self.tool_format = find_format(flags.tool_call_parser, pretrained.chat_template)
        self.reasoning = find_reasoning(flags.reasoning_parser, pretrained.chat_template)
        self._variables = flags.json["default_chat_template_kwargs"]
        self.start_token: str = pretrained.bos_token or pretrained.eos_token or ""
        self.backend: Backend = pretrained.backend_tokenizer
        # A saved tokenizer may be set to cut or pad its input, in silence.
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.eos_token_id: int | None = pretrained.eos_token_id
        self.has_chat_template = bool(pretrained.chat_template)
        vocabulary = self.backend.get_vocab()
        self.vocab_size = max(vocabulary.values(), default=-1) + 1
        self.longest_token = max(map(len, vocabulary), default=1)
        """No token stands for more characters than this."""
        self.pieces: dict[int, str | None] = {}
        """What `piece` has found."""
        self._anchor = self.encode("a", add_special_tokens=False)
        self._joins_by_context = any(name in str(self.backend.decoder) for name in ("WordPiece", "BPEDecoder", "CTC"))
        self.controls = ControlTokens(self.backend, str(pretrained.chat_template))
        spellings = [token.content for token in self.controls.tokens.values()]
        self._masking = Masking(spellings, self.controls.are_normalized, image_side.placeholder if image_side else None)
        self._not_variables = {
            *inspect.signature(pretrained.apply_chat_template).parameters,
            "messages",
            "self",
            "image_side",
            "tool_format",
        }

    def encode(self, prompt: str, add_special_tokens: bool = True) -> list[int]:
        check_text(prompt)
        # Unlike encode, this releases the GIL.
        token_ids: list[int] = self.backend.encode_batch_fast([prompt], add_special_tokens=add_special_tokens)[0].ids
        return token_ids

    def encode_chat(self, chat: ChatText, add_special_tokens: bool = False) -> list[int]:
        """Only the template and the caller's own turns write control tokens. All else is tokenised as plain text."""
        if chat.masked is None:
            return self.encode(chat.text, add_special_tokens)
        check_text(chat.text)
        check_text(chat.masked)
        if chat.must_mask or not self.controls.agree(token_ids := self.encode(chat.text, False), chat.masked):
            token_ids = self.controls.encode(chat.masked, lambda text: self._masking.unmask(text, chat.template))
        if not add_special_tokens:
            return token_ids
        around = self.backend.encode("a")
        first = [*around.special_tokens_mask, 0].index(0)
        return [*around.ids[:first], *token_ids, *around.ids[first + len(self._anchor) :]]

    def decode(self, token_ids: Sequence[int]) -> str:
        """With special tokens. Like `encode`, it releases the GIL."""
        text: str = self.backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0]
        return text

    def piece(self, token_id: int) -> str | None:
        """The text that a token adds after whole characters. None for part of one, or if neighbours matter."""
        if token_id not in self.pieces:
            before, after = (self.backend.decode(self._anchor + ids, False) for ids in ([], [token_id]))
            is_own = before and after.startswith(before) and "\ufffd" not in after and not self._joins_by_context
            self.pieces[token_id] = after[len(before) :] if is_own else None
        return self.pieces[token_id]

    def render(self, conversation: Conversation) -> str:
        """For people to read. `encode` would take a control token that a user spelled for a real one."""
        return self.write_chat(conversation).text

    def write_chat(self, conversation: Conversation) -> ChatText:
        if not self.has_chat_template:
            raise InvalidRequestError(
                "This model has no chat template; send a prompt in place of messages, or set --chat-template."
            )
        template = str(self.pretrained.chat_template)
        variables = self._variables | with_thinking_switch(conversation.template_variables, template)
        # One of these is chat_template, with which a caller could run a template of its own.
        if reserved := sorted(self._not_variables.intersection(variables) - {"documents"}):
            raise InvalidRequestError(
                f"{reserved[0]} cannot be set as a variable of the chat template.", "template_variables"
            )
        arguments = conversation.template_arguments() | variables
        silenced = self.reasoning if variables.get("reasoning_effort") == "none" else None
        if silenced:
            arguments |= {"enable_thinking": False, "thinking": False, "reasoning_effort": "low"}
        chat = self.apply_template(arguments, self.tool_format)
        if self.reasoning and conversation.continue_final_message:
            reopen, last = self.reasoning.reopen, conversation.messages[-1].content
            chat = chat.changed(lambda prompt: reopen(prompt, last))
        if silenced and arguments["add_generation_prompt"]:
            chat = chat.changed(lambda prompt: silenced.silence(prompt, template))
        return chat

    def apply_template(self, arguments: Mapping[str, Any], tool_format: ToolFormat | None = None) -> ChatText:
        """Takes the arguments of transformers' apply_chat_template, with a marker in the text for each image."""
        render = functools.partial(render_chat, self.pretrained, image_side=self.image_side, tool_format=tool_format)
        template = str(arguments.get("chat_template") or self.pretrained.chat_template)
        has_images = any(MARKER in turn["content"] for turn in arguments["conversation"])
        try:
            masked, must_mask = self._masking.mask(arguments, template, has_images)
            if masked == arguments:
                return ChatText(render(**arguments))
        except RecursionError:
            raise InvalidRequestError(
                "A tool, a call's arguments or a template variable is nested too deeply."
            ) from None
        if not must_mask:
            # A template may act on a masked character, so text that spells no control token is given to it as it is.
            return ChatText(render(**arguments), render(**masked), False, template)
        try:
            text = render(**masked)
        except InvalidRequestError as error:
            raise InvalidRequestError(self._masking.unmask(str(error))) from error
        return ChatText(self._masking.unmask(text, template), text, True, template)


def check_text(prompt: str) -> None:
    try:
        size = len(prompt.encode())
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"The prompt has half of a surrogate pair, at {error.start:,}.") from None
    if size > 1 << 20 and size * _MEMORY_PER_BYTE > available_memory():
        raise OverloadedError(f"The server has too little memory to tokenise {size:,} bytes; send less at once.")
