"""Renders a conversation so that the model sees all of it, in the template's own form wherever that is possible."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from phalanx.errors import InvalidRequestError, first_line
from phalanx.scheduler.text.templates import harmony, kimi, rewrites
from phalanx.scheduler.text.templates.calls import write_calls
from phalanx.scheduler.text.templates.images import find_adapter
from phalanx.scheduler.text.templates.omissions import ChatPart, left_out
from phalanx.scheduler.text.templates.rewrites import Chat, Turn
from phalanx.scheduler.text.templates.switches import with_thinking_switch
from phalanx.scheduler.text.tools.syntax.format import ToolFormat
from phalanx.vision.side import ImageSide

Rewrite = Callable[[Chat], Chat]

_NAMES_DEVELOPER = re.compile(r"""["']developer["']""")


def render_chat(
    pretrained: Any,
    conversation: Sequence[Turn],
    tools: Sequence[Any] | None = None,
    image_side: ImageSide | None = None,
    tool_format: ToolFormat | None = None,
    **options: Any,
) -> str:
    """Takes the arguments of the tokenizer's apply_chat_template."""
    try:
        template = pretrained.get_chat_template(options.pop("chat_template", None), tools)
        adapt = find_adapter(pretrained, template, image_side.placeholder, image_side.markup) if image_side else list

        def render(chat: Chat) -> str:
            variables = with_thinking_switch(options, template) | kimi.tool_variables(template, chat.tools)
            apply = pretrained.apply_chat_template
            return str(apply(adapt(chat.turns), chat_template=template, tokenize=False, **variables))

        chat = Chat(conversation, tools)
        if system := harmony.system_message(template, bool(tools), render):
            endings = (bool(options.get(name)) for name in ("add_generation_prompt", "continue_final_message"))
            return system + harmony.write_turns(chat, *endings)
        if tool_format and tool_format.prepare and tool_format.sign in template:
            chat = tool_format.prepare(chat)
        if not _NAMES_DEVELOPER.search(template):
            chat = rewrites.developer_as_system(chat)
        prompt, missing = _complete(*_accepted(chat, render, tool_format), render, tool_format)
    except Exception as error:
        raise InvalidRequestError(f"The chat template refuses the messages: {first_line(error)}") from error
    if roles := sorted(part for part in missing if isinstance(part, str)):
        raise InvalidRequestError(
            f"The chat template would leave out a message with the role {roles[0]!r}; use system, user or assistant."
        )
    if parts := sorted(part.value for part in missing if isinstance(part, ChatPart)):
        raise InvalidRequestError(f"The chat template would leave out {parts[0]}; set another with --chat-template.")
    return prompt


def _accepted(chat: Chat, render: Callable[[Chat], str], tool_format: ToolFormat | None) -> tuple[Chat, str]:
    """The least changed form for which the template raises no error, and its prompt."""
    tried: list[Chat] = []
    for form in _forms(chat, tool_format):
        if form not in tried:
            tried.append(form)
            try:
                return form, render(form)
            except Exception as error:
                # The last error is the one that no rewrite cures.
                refusal = error
    raise refusal


def _forms(chat: Chat, tool_format: ToolFormat | None) -> Iterator[Chat]:
    yield chat
    yield rewrites.arguments_as_text(chat)
    yield (chat := rewrites.short_ids(chat))
    in_place = rewrites.late_system_in_place(chat)
    for placings in ((in_place, rewrites.one_system(chat)), (rewrites.system_as_text(chat),)):
        for form in itertools.chain(placings, (rewrite(placings[0]) for rewrite in _call_rewrites(tool_format))):
            yield form
            yield rewrites.alternating(form)


def _call_rewrites(tool_format: ToolFormat | None) -> list[Rewrite]:
    """A model copies the calls in its history, so they are written in the format in which its replies are read."""
    in_content = functools.partial(rewrites.calls_in_content, write=functools.partial(write_calls, tool_format))

    def all_as_text(chat: Chat) -> Chat:
        return in_content(rewrites.results_as_text(chat))

    # A model with no format of calls was not trained on the role of a tool either.
    return [in_content, all_as_text] if tool_format else [all_as_text]


def _complete(
    chat: Chat, prompt: str, render: Callable[[Chat], str], tool_format: ToolFormat | None
) -> tuple[str, set[ChatPart | str]]:
    """The prompt that leaves out least, and what that is."""
    missing: set[ChatPart | str] = set()
    # A template that parses its messages may take the real ones and refuse the numbers. Then nothing is known.
    with contextlib.suppress(Exception):
        missing = left_out(chat, render)
    # The rewrite that changes least comes first.
    remedies: list[tuple[set[ChatPart], Rewrite]] = [
        *([({ChatPart.CALLS}, tool_format.rewrite)] if tool_format and tool_format.rewrite else []),
        ({ChatPart.REMARKS}, rewrites.remarks_apart),
        *(({ChatPart.CALLS, ChatPart.REMARKS, ChatPart.RESULTS}, rewrite) for rewrite in _call_rewrites(tool_format)),
        ({ChatPart.SYSTEM}, rewrites.late_system_in_place),
        ({ChatPart.SYSTEM}, rewrites.system_as_text),
        *([({ChatPart.TOOLS}, tool_format.declare)] if tool_format and tool_format.declare else []),
        ({ChatPart.TOOLS}, rewrites.tools_as_text),
    ]
    for parts, rewrite in remedies:
        if missing & parts and (other := rewrite(chat)) != chat:
            for form in (other, merged) if (merged := rewrites.alternating(other)) != other else (other,):
                # A template can raise anything, which only means that this form is not for it.
                with contextlib.suppress(Exception):
                    if not (still := left_out(form, render)) & parts:
                        prompt, chat, missing = render(form), form, still
                    break
    return prompt, missing
