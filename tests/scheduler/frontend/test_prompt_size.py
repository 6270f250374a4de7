"""Which chats may be encoded on the event loop."""

from phalanx.scheduler.frontend.prompts import INLINE_CHARACTERS, size_of
from phalanx.scheduler.text.conversation import Conversation, Message, Tool


def test_only_a_short_chat_of_text_with_a_compiled_template_is_quick():
    hello, long = Message("user", "Hello"), "x" * INLINE_CHARACTERS
    assert size_of(Conversation([hello]), is_compiled=True) < INLINE_CHARACTERS < size_of(Conversation([hello]))
    for chat in (
        Conversation([Message("user", long)]),
        Conversation([Message("user", "Hello", name=long)]),
        Conversation([hello], [Tool("tool", long, {})]),
        Conversation([hello], template_variables={"documents": long}),
    ):
        assert size_of(chat, is_compiled=True) > INLINE_CHARACTERS
