"""The keys under which the prefix cache finds a sequence's blocks."""

import hashlib
from array import array

from phalanx.protos import BLOCK_SIZE
from phalanx.scheduler.request import Request


def block_key(previous_key: bytes, packed_tokens: bytes) -> bytes:
    """Names a full block's tokens, and all tokens before them. A collision would leak one user's context."""
    return hashlib.blake2b(previous_key + packed_tokens, digest_size=16).digest()


class PrefixKeys:
    """Each key is computed once. The keys of the prompt are kept on the request, so that completions share them."""

    def __init__(self, request: Request, output: "array[int]", rope_len: int) -> None:
        """`output` is the sequence's own array, which grows."""
        self._request, self._output, self._rope_len = request, output, rope_len
        self._of_output: list[bytes] = []

    def key(self, index: int) -> bytes:
        """The key of a block whose tokens are all known."""
        request = self._request
        first = 0 if index < (in_prompt := len(request.prompt) // BLOCK_SIZE) else in_prompt
        keys = request.prompt_keys.setdefault(self._rope_len, []) if index < in_prompt else self._of_output
        while (block := first + len(keys)) <= index:
            previous = keys[-1] if keys else self._key_before(block)
            keys.append(block_key(previous, self._contents(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE)))
        return keys[index - first]

    def _key_before(self, index: int) -> bytes:
        return self.key(index - 1) if index else self._request.shared.salt + self._rope_len.to_bytes(4, "little")

    def _contents(self, start: int, stop: int) -> bytes:
        """The tokens of all images look alike, so a block also names each image that begins in it."""
        contents = token_range(self._request, self._output, start, stop).tobytes()
        for first, image in self._request.images if start < self._request.images_end else ():
            if start <= first < stop:
                contents += bytes([first - start]) + image.digest
        return contents


def token_range(request: Request, output: "array[int]", start: int, stop: int) -> "array[int]":
    if stop <= (prompt_len := len(prompt := request.prompt)):
        return prompt[start:stop]
    return prompt[start:stop] + output[max(start - prompt_len, 0) : stop - prompt_len]
