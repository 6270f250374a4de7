"""Loads the images of prompts, and bounds the memory that they take."""

import asyncio
import contextlib
import gc
import hashlib
import json
import time
import weakref
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from phalanx.errors import InvalidRequestError, OverloadedError
from phalanx.formats.chat_content import ImagePart
from phalanx.host.resources import available_memory
from phalanx.protos import MAX_IMAGE_ROWS
from phalanx.scheduler.config import ModelConfig
from phalanx.scheduler.image import Image, Piece
from phalanx.scheduler.images import cutter, sources
from phalanx.scheduler.images.cutters import Cutters
from phalanx.scheduler.model import Model
from phalanx.scheduler.request import Limits
from phalanx.scheduler.text.tokenizer import Tokenizer

_MOST_HELD_BYTES = 4 << 30
_MOST_WAITING_BYTES = 1 << 30
_FETCHES, _AT_ONCE_IN_A_PROMPT, _RECENT = 16, 4, 8


class ImageLoader:
    def __init__(self, config: ModelConfig, model: Model, tokenizer: Tokenizer, keeps_files: bool = False) -> None:
        assert tokenizer.image_side
        self._config, self._tokenizer, self._keeps_files = config, tokenizer, keeps_files
        self._patch_id = tokenizer.backend.token_to_id(tokenizer.image_side.patch_token)
        self._is_tiled = tokenizer.image_side.is_tiled
        self._cutters = Cutters(model.config_json, model.image_settings)
        self._known = weakref.WeakValueDictionary[bytes, Image]()
        """By a hash of their files, for as long as anything holds them."""
        self._recent = deque[Image](maxlen=_RECENT)
        """A chat sends its pictures again with each turn."""
        self._fetches = asyncio.Semaphore(_FETCHES)
        self._most_held_bytes = min(_MOST_HELD_BYTES, available_memory() // 4)
        self._waiting_bytes = 0
        self._collected_at = 0.0

    async def load(self, parts: Sequence[ImagePart], limits: Limits, salt: str) -> list[Image]:
        """Those of one prompt. It stops as soon as they cannot fit the context.

        Prompts with different salts share nothing, so that timing cannot tell one tenant of another's pictures.
        """
        if len(parts) > (most := self._config.image_limit):
            raise InvalidRequestError(
                f"The prompt has {len(parts):,} images, and this server takes {most:,}; raise --limit-mm-per-prompt."
            )
        images: list[Image] = []
        with self._waiting(sum(len(part.source) for part in parts)):
            for first in range(0, len(parts), _AT_ONCE_IN_A_PROMPT):
                loads = [
                    asyncio.create_task(self._load(part, salt)) for part in parts[first : first + _AT_ONCE_IN_A_PROMPT]
                ]
                try:
                    images += [await load for load in loads]
                finally:
                    for load in loads:
                        load.cancel()
                    await asyncio.gather(*loads, return_exceptions=True)
                if (tokens := sum(len(image.token_ids) for image in images)) >= limits.max_model_len:
                    raise limits.too_long(f"images of at least {tokens:,} tokens")
                if sum(image.size_bytes for image in set(images)) > self._most_held_bytes // 2:
                    raise InvalidRequestError("The prompt's images take more memory than this server has for them.")
        return images

    async def close(self) -> None:
        await self._cutters.close()

    async def _load(self, part: ImagePart, salt: str) -> Image:
        try:
            if sources.is_inline(part.source):
                return await self._decode(part.source, salt)
            async with self._fetches:
                return await self._decode(await sources.fetch(part.source, self._config), salt)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"The image at {part.where} {error}.", part.where) from None

    async def _decode(self, source: str | bytes, salt: str) -> Image:
        kind, payload, key = await asyncio.to_thread(_identify, source)
        key += (mark := hashlib.sha256(salt.encode(errors="surrogatepass")).digest())
        if not (image := self._known.get(key)):
            self._check_room()
            image = await asyncio.to_thread(self._assemble, mark, *await self._cutters.cut(kind, payload))
            image = self._known.setdefault(key, replace(image, file=source) if self._keeps_files else image)
            self._recent.append(image)
            # Again, since many that were waiting for a process all found room.
            self._check_room()
        return image

    def _assemble(self, mark: bytes, pixels: list[bytes], cut: bytes) -> Image:
        text, described, grid = json.loads(cut)
        token_ids = array("i", self._tokenizer.encode(text, add_special_tokens=False))
        patches = [index for index, token_id in enumerate(token_ids) if token_id == self._patch_id]
        sources, rows, pieces = array("i", [-1]) * len(token_ids), array("i", [0]) * len(token_ids), list[Piece]()
        for (key, places), own in zip(described, pixels, strict=True):
            if len(places) > MAX_IMAGE_ROWS:
                raise InvalidRequestError(f"has {len(places):,} tokens, and the limit is {MAX_IMAGE_ROWS:,}")
            for row, place in enumerate(places):
                if place >= 0:
                    sources[patches[place]], rows[patches[place]] = len(pieces), row
            pieces.append(Piece(bytes.fromhex(key) + mark, own, len(places), is_whole=not self._is_tiled))
        return Image(hashlib.sha256(cut).digest(), token_ids, pieces, sources, rows, tuple(grid))

    def _check_room(self) -> None:
        if self._held_bytes > self._most_held_bytes and time.monotonic() - self._collected_at > 1:
            # A request that has ended may be in a cycle.
            self._recent.clear()
            gc.collect()
            self._collected_at = time.monotonic()
        if (held := self._held_bytes) > self._most_held_bytes:
            raise OverloadedError(f"The images of open requests take {held >> 20:,} MiB; try later.")

    @property
    def _held_bytes(self) -> int:
        return sum(image.size_bytes for image in self._known.values())

    @contextlib.contextmanager
    def _waiting(self, size: int) -> Iterator[None]:
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            raise OverloadedError("Too many images are waiting to be decoded; try later.")
        self._waiting_bytes += size
        try:
            yield
        finally:
            self._waiting_bytes -= size


def _identify(source: str | bytes) -> tuple[int, bytes, bytes]:
    kind, payload = (cutter.FILE, source) if isinstance(source, bytes) else (cutter.DATA_URL, source.encode())
    return kind, payload, bytes([kind]) + hashlib.sha256(payload).digest()
