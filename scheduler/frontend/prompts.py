"""Turns each kind of prompt into tokens, with its images in place."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from phalanx.errors import InvalidRequestError, about
from phalanx.formats.chat_content import ImagePart
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.image import Image
from phalanx.scheduler.images.loader import ImageLoader
from phalanx.scheduler.images.placing import place_images
from phalanx.scheduler.request import Illustrated, Limits
from phalanx.scheduler.runtime.door import Served
from phalanx.scheduler.sampling import Sampling
from phalanx.scheduler.text.conversation import Conversation
from phalanx.scheduler.text.tokenizer import ChatText

INLINE_CHARACTERS = 2_000
LONG_CHARACTERS = 200_000
_TEMPLATE_CHARACTERS = 500


class WithImages(NamedTuple):
    """Text or tokens that have a placeholder for each image."""

    prompt: str | Sequence[int]
    images: Sequence[ImagePart]


Prompt = str | Sequence[int] | Conversation | WithImages


class Prompts:
    def __init__(self, config: ModelConfig, served: Callable[[], Served], keeps_files: bool = False) -> None:
        self._config, self._served, self._keeps_files = config, served, keeps_files
        self._loader: ImageLoader | None = None
        self._limits: tuple[object, Limits] | None = None

    @property
    def limits(self) -> Limits:
        """A gateway's placement changes with its replicas."""
        model, placement, _ = self._served()
        if not (known := self._limits) or known[0] is not placement:
            known = self._limits = placement, Limits(placement.max_model_len, model.vocab_size, model.eos_token_ids)
        return known[1]

    def start(self) -> None:
        """Starts the image loader. Call this once the model is served."""
        model, _, tokenizer = self._served()
        if model.image_settings and not self._loader:
            self._loader = ImageLoader(self._config, model, tokenizer, self._keeps_files)

    async def close(self) -> None:
        if self._loader:
            await self._loader.close()

    async def load_images(self, prompt: Prompt, salt: str = "") -> list[Image]:
        if not (parts := prompt.images if isinstance(prompt, Conversation | WithImages) else ()):
            return []
        self.start()
        if self._loader:
            with about("prompt"):
                return await self._loader.load(parts, self.limits, salt)
        is_off = self._served().tokenizer.image_side
        reason = "--language-model-only or --limit-mm-per-prompt turns images off" if is_off else "it reads only text"
        raise InvalidRequestError(f"{parts[0].where} is an image, and this model takes none: {reason}.", parts[0].where)

    @about("prompt")
    def encode(
        self, prompt: Prompt, images: Sequence[Image], add_special_tokens: bool | None, to_run: Sampling | None
    ) -> Illustrated:
        """Thread-safe. `to_run` is the request's sampling, or None if the caller only wants the tokens."""
        tokenizer, is_chat = self._served().tokenizer, isinstance(prompt, Conversation)
        given = prompt.prompt if isinstance(prompt, WithImages) else prompt
        if isinstance(given, Conversation | str):
            written = tokenizer.write_chat(given) if isinstance(given, Conversation) else ChatText(given)
            if to_run and not (written.text or images):
                raise InvalidRequestError("The prompt is empty.")
            if side := tokenizer.image_side:
                start_token = "" if add_special_tokens is False else tokenizer.start_token
                written = written.changed(lambda text: side.frame(text, is_chat, bool(images), start_token))
            adds = not is_chat if add_special_tokens is None else add_special_tokens
            given = tokenizer.encode_chat(self._within_reason(written, to_run) if to_run else written, adds)
        return place_images(given, images, tokenizer) if images else Illustrated(given)

    def _within_reason(self, written: ChatText, sampling: Sampling) -> ChatText:
        """Tokenising takes hundreds of bytes for each character, so what cannot fit is not tokenised."""
        longest, length = self._served().tokenizer.longest_token, len(written.text)
        if length > (most := self.limits.max_model_len * longest + LONG_CHARACTERS):
            if not sampling.truncate_prompt_tokens:
                raise self.limits.too_long(f"{length:,} characters, over {length // longest:,} tokens")
            # Masking doubles the length of a text at most, but for very short ones.
            return written._replace(text=written.text[-most:], masked=written.masked and written.masked[-2 * most :])
        return written


def size_of(prompt: Prompt, images: Sequence[Image] = (), is_compiled: bool = False) -> int:
    """The work of encoding a prompt, in characters. `is_compiled` says that the chat template has been used before."""
    of_images = sum(len(image.token_ids) for image in images)
    if isinstance(prompt, Conversation):
        template = _TEMPLATE_CHARACTERS if is_compiled and _is_only_text(prompt) else INLINE_CHARACTERS
        return template + 32 * len(prompt.messages) + prompt.characters + of_images
    return len(prompt.prompt if isinstance(prompt, WithImages) else prompt) + of_images


def _is_only_text(chat: Conversation) -> bool:
    """Whether `characters` counts all that the template is given."""
    has_more = any(each.name or each.tool_call_id or each.tool_calls or each.images for each in chat.messages)
    return not (has_more or chat.tools or chat.template_variables)
