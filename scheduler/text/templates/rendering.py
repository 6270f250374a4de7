"""Renders a conversation so that the model sees all of it, in the template's own form wherever that is possible."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from phalanx.errors import InvalidRequestError, first_line
from phalanx.scheduler.text.templates import rewrites
from phalanx.scheduler.text.templates.images import find_adapter
from phalanx.scheduler.text.templates.omissions import Part, left_out
from phalanx.scheduler.text.templates.rewrites import Chat, Turn
from phalanx.scheduler.text.tools.format import ToolFormat
from phalanx.vision.side import ImageSide

Rewrite = Callable[[Chat], Chat]

_NAMES_DEVELOPER = re.compile(r"""["']developer["']""")

# In both tables, the rewrite that changes least comes first.
_FOR_ERRORS = rewrites.short_ids, rewrites.one_system, rewrites.calls_as_text
_FOR_OMISSIONS: list[tuple[set[Part], Rewrite]] = [
    ({Part.REMARKS}, rewrites.remarks_apart),
    ({Part.CALLS, Part.REMARKS, Part.RESULTS}, rewrites.calls_as_text),
    ({Part.SYSTEM}, rewrites.one_system),
    ({Part.SYSTEM}, rewrites.system_as_text),
    ({Part.TOOLS}, rewrites.tools_as_text),
]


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
            apply = pretrained.apply_chat_template
            return str(apply(adapt(chat.turns), tools=chat.tools, chat_template=template, tokenize=False, **options))

        chat = Chat(conversation, tools)
        if tool_format and tool_format.prepare and tool_format.sign in template:
            chat = tool_format.prepare(chat)
        if not _NAMES_DEVELOPER.search(template):
            chat = rewrites.developer_as_system(chat)
        prompt, missing = _complete(*_accepted(chat, render), render, tool_format.rewrite if tool_format else None)
    except Exception as error:
        raise InvalidRequestError(f"The chat template refuses the messages: {first_line(error)}") from error
    if roles := sorted(part for part in missing if isinstance(part, str)):
        raise InvalidRequestError(
            f"The chat template would leave out a message with the role {roles[0]!r}; use system, user or assistant."
        )
    if parts := sorted(part.value for part in missing if isinstance(part, Part)):
        raise InvalidRequestError(f"The chat template would leave out {parts[0]}; set another with --chat-template.")
    return prompt


def _accepted(chat: Chat, render: Callable[[Chat], str]) -> tuple[Chat, str]:
    """A form for which the template raises no error, and its prompt."""
    untried = iter(_FOR_ERRORS)
    while True:
        try:
            return chat, render(chat)
        except Exception:
            if not (other := next((new for rewrite in untried if (new := rewrite(chat)) != chat), None)):
                raise
            chat = other


def _complete(
    chat: Chat, prompt: str, render: Callable[[Chat], str], rewrite_calls: Rewrite | None
) -> tuple[str, set[Part | str]]:
    """The prompt that leaves out least, and what that is."""
    missing: set[Part | str] = set()
    # A template that parses its messages may take the real ones and refuse the numbers. Then nothing is known.
    with contextlib.suppress(Exception):
        missing = left_out(chat, render)
    of_format = [({Part.CALLS}, rewrite_calls)] if rewrite_calls else []
    for parts, rewrite in (*of_format, *_FOR_OMISSIONS):
        if missing & parts and (other := rewrite(chat)) != chat:
            # A template can raise anything, which only means that this form is not for it.
            with contextlib.suppress(Exception):
                if not (still := left_out(other, render)) & parts:
                    prompt, chat, missing = render(other), other, still
    return prompt, missing
