"""Gets the bytes that an image's URL names, from the places that the flags allow. No error repeats a whole URL."""

import asyncio
import importlib
import os
import stat
import string
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from phalanx.errors import InvalidRequestError, first_line
from phalanx.scheduler.config import ModelConfig

MAX_FILE_BYTES = 64 << 20
FETCH_TIMEOUT_S = 10
_MOST_REDIRECTS = 5
_LONGEST_URL = 8192
_TOO_LARGE = f"is over {MAX_FILE_BYTES >> 20} MiB"


def is_inline(source: str | bytes) -> bool:
    return isinstance(source, bytes) or source[:5].lower() == "data:"


async def fetch(url: str, config: ModelConfig) -> bytes:
    """An error's message is the rest of a sentence about the image."""
    scheme = url[:8].partition(":")[0].lower()
    if scheme not in ("file", "http", "https") or len(url) > _LONGEST_URL:
        raise InvalidRequestError("is not a data:, https:, http: or file: URL")
    try:
        async with asyncio.timeout(FETCH_TIMEOUT_S):
            if scheme == "file":
                return await asyncio.to_thread(_read_file, url, config.allowed_local_media_path)
            return await _download(url, config.allowed_media_domains)
    except TimeoutError:
        raise InvalidRequestError(f"did not arrive within {FETCH_TIMEOUT_S} s") from None
    except ValueError:
        raise InvalidRequestError("has a malformed URL") from None


def _read_file(url: str, folder: str | None) -> bytes:
    address = urlsplit(url)
    path = Path(unquote(address.path)).resolve()
    # First, so that the answer tells nothing of the files outside.
    if not folder or address.netloc not in ("", "localhost") or not path.is_relative_to(Path(folder).resolve()):
        raise InvalidRequestError("is a file outside --allowed-local-media-path; send it as a data: URL")
    try:
        # Opening a pipe would otherwise wait for a writer.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW)) as file:
            if not stat.S_ISREG((found := os.fstat(file.fileno())).st_mode):
                raise InvalidRequestError("is not a regular file")
            if found.st_size > MAX_FILE_BYTES:
                raise InvalidRequestError(_TOO_LARGE)
            return file.read(MAX_FILE_BYTES)
    except OSError as error:
        raise InvalidRequestError(f"cannot be read: {error.strerror}") from None


async def _download(url: str, hosts: tuple[str, ...]) -> bytes:
    # In a thread, since the first import would hold up a step.
    await asyncio.to_thread(importlib.import_module, "aiohttp")
    import aiohttp

    # The host is checked as the parser of the client itself reads it.
    address, allowed = _as_written(url), {host.lower().strip("[]") for host in hosts}
    async with aiohttp.ClientSession(auto_decompress=False, headers={"accept-encoding": "identity"}) as session:
        for hop in range(_MOST_REDIRECTS + 1):
            if address.scheme not in ("http", "https") or allowed.isdisjoint((address.host, address.raw_host)):
                raise InvalidRequestError(
                    f"{'redirects to' if hop else 'is on'} the host {address.host!r:.100}, which is not in "
                    "--allowed-media-domains; add it there, or send the image as a data: URL"
                )
            try:
                async with session.get(address, allow_redirects=False) as response:
                    if response.status not in (301, 302, 303, 307, 308) or "location" not in response.headers:
                        return await _read_body(response)
                    address = _as_written(url := urljoin(url, response.headers["location"]))
            except aiohttp.ClientError as error:
                reason = first_line(error) if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
                raise InvalidRequestError(f"cannot be fetched from {address.host}: {reason}") from None
    raise InvalidRequestError(f"redirects over {_MOST_REDIRECTS} times")


def _as_written(url: str) -> Any:
    """yarl would encode the path and the query in its own way, which spoils the signature of a signed URL.

    So only characters that cannot be sent, such as spaces, are encoded.
    """
    from yarl import URL

    parsed, parts = URL(url), urlsplit(url)
    path, query = (quote(part, string.punctuation, errors="surrogateescape") for part in (parts.path, parts.query))
    return URL.build(scheme=parsed.scheme, authority=parsed.raw_authority, path=path, query_string=query, encoded=True)


async def _read_body(response: Any) -> bytes:
    if response.status != 200:
        raise InvalidRequestError(f"cannot be fetched: {response.url.host} answers {response.status}")
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if max(len(body), response.content_length or 0) > MAX_FILE_BYTES:
            raise InvalidRequestError(_TOO_LARGE)
    return bytes(body)
