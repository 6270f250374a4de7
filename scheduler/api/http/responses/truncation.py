"""`truncation: "auto"`: shortens a conversation that is longer than the context."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from phalanx.scheduler.text.conversation import Conversation, Message

_INSTRUCTIONS = ("system", "developer")

Fits = Callable[[Conversation, int], Awaitable[bool]]
"""Whether a conversation has at most so many tokens."""


async def shorten(chat: Conversation, context: int, max_tokens: int | None, fits: Fits) -> Conversation:
    """Drops the oldest messages, and cuts text only if that is not enough. The result may still be too long.

    It leaves room for the reply, but at most a quarter of the context: agents ask for far more than they use.
    """
    room = context - max(1, min(max_tokens or context, context // 4))
    groups = _droppable(chat.messages)

    def with_newest(count: int) -> Conversation:
        dropped = {index for group in groups[: len(groups) - count] for index in group}
        return replace(chat, messages=[message for index, message in enumerate(chat.messages) if index not in dropped])

    if await fits(least := with_newest(0), context - 1):
        return with_newest(await _largest(lambda count: fits(with_newest(count), room), 1, len(groups)))
    cut, longest = functools.partial(_with_ends, least), max(len(message.content) for message in least.messages)
    # If not one character fits, the caller gets the usual refusal.
    length = await _largest(lambda length: fits(cut(length), room), room, longest)
    return cut(length) if length else least


def _droppable(messages: Sequence[Message]) -> list[list[int]]:
    """Indexes of messages that go together, oldest first.

    Templates refuse a result without its call, and some refuse a conversation that does not open with the user. So a
    user's message goes with all that answers it. The last one is the task, and stays: after it, each of the
    assistant's turns goes with the results of its calls. The instructions and the last group stay too.
    """
    task = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
    groups: list[list[int]] = []
    for index, message in enumerate(messages):
        if message.role in _INSTRUCTIONS or index == task:
            continue
        is_first_after_task = index > task and (not groups or groups[-1][0] < task)
        if not groups or is_first_after_task or message.role == ("user" if index < task else "assistant"):
            groups.append([])
        groups[-1].append(index)
    return groups[:-1] if groups and groups[-1][0] > task else groups


def _with_ends(chat: Conversation, length: int) -> Conversation:
    """Keeps the last characters of each message. Instructions stay whole, and so does text that places images."""
    messages = [
        message
        if message.role in _INSTRUCTIONS or message.images
        else replace(message, content=message.content[-length:])
        for message in chat.messages
    ]
    return replace(chat, messages=messages)


async def _largest(holds: Callable[[int], Awaitable[bool]], first: int, most: int) -> int:
    """The largest number up to `most` that holds, to within 2%, or else 0.

    Each try tokenises a conversation. Doubling from `first` keeps those near the size of the context, however large
    the request is.
    """
    low, high = 0, max(1, min(first, most))
    while high <= most and await holds(high):
        low, high = high, high * 2
    high = min(high, most + 1)
    while high - low > max(1, low // 50):
        middle = (low + high) // 2
        low, high = (middle, high) if await holds(middle) else (low, middle)
    return low
