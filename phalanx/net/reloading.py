"""Reads a server's key file and certificates again when they change."""

import asyncio
import re
import ssl
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path

import grpc

from phalanx.errors import ConfigError
from phalanx.host.encodings import decode_text
from phalanx.host.logs import log
from phalanx.net.api_keys import NAME_RULE, ApiKeys, is_bad_name, key_words, shared_keys
from phalanx.net.tls import Tls

_INTERVAL_S = 0.5
_SHORTEST_UNFINISHED_KEY = 16

Contents = tuple[bytes, ...]


async def watch_files(paths: Sequence[str | PathLike[str]], apply: Callable[[Contents], None]) -> None:
    """Calls `apply` with each new content, once two reads in a row agree: a file may be caught while it is written.

    It compares contents, since times and inodes miss a quick rewrite, and Kubernetes swaps a link further up the path.
    """
    # A pipe, as from a shell's <(...), can be read only once.
    if not await asyncio.to_thread(lambda: all(Path(path).is_file() for path in paths)):
        return
    settled: Contents | str = ()
    previous: Contents | str = ()
    while True:
        latest = await asyncio.to_thread(_read, paths)
        if latest == previous != settled:
            settled = latest
            try:
                if isinstance(latest, str):
                    raise ConfigError(latest)
                apply(latest)
            except ConfigError as error:
                log.warning(f"{error} What was read before stays in use.")
        previous = latest
        await asyncio.sleep(_INTERVAL_S)


def _read(paths: Sequence[str | PathLike[str]]) -> Contents | str:
    """Or why they cannot be read."""
    try:
        return tuple(Path(path).read_bytes() for path in paths)
    except OSError as error:
        return f"Cannot read {error.filename}: {error.strerror}."


class KeyFile:
    """A flaw in the file costs only the key that has it, so that no flaw keeps a revoked key working."""

    def __init__(self, path: str, keys: ApiKeys, words: Sequence[str]) -> None:
        self._path = path
        self._keys = keys
        self._words = list(words)
        self._has_been = set(words)

    async def watch(self) -> None:
        await watch_files([self._path], self.apply)

    def apply(self, contents: Contents) -> None:
        text = decode_text(contents[0], errors="replace")
        words = key_words(text)
        if text[-1:].strip() and self._may_be_cut_short(last := text.split()[-1]) and last in words:
            log.warning(f"The last key in {self._path} may be cut short, and is refused until a newline follows it.")
            words.remove(last)
        if any(map(is_bad_name, words)):
            log.warning(f"A line of {self._path} is refused: {NAME_RULE}.")
            words = [word for word in words if not is_bad_name(word)]
        if (printable := [word for word in words if re.fullmatch("[!-~]+", word)]) != words:
            log.warning(f"A key in {self._path} is not printable ASCII, and is refused.")
        if shared_keys(words := printable):
            log.warning(f"A key in {self._path} is listed for two tenants, and is refused.")
        if words != self._words:
            self._words = words
            self._has_been.update(words)
            self._keys.replace(words)
            if self._keys.count:
                log.info("Read the API keys again", keys=self._keys.count)
            else:
                log.warning(f"{self._path} has no key, so every call is refused.")

    def _may_be_cut_short(self, word: str) -> bool:
        """A writer that stops, as on a full disk, must not leave the start of a key or a name as a key."""
        if word in self._has_been or word.endswith(":"):
            return False
        return len(word) < _SHORTEST_UNFINISHED_KEY or any(known.startswith(word) for known in self._has_been)


class Certificates:
    """A server's TLS, for both ports. A change applies to new connections, and open ones carry on."""

    def __init__(self, tls: Tls) -> None:
        self._tls = tls
        self._files = [file for file in (tls.ca_file, tls.cert_file, tls.key_file or tls.cert_file) if file]
        self.context: ssl.SSLContext = tls.context(is_server=True)
        self._configuration = tls.server_configuration()
        self._contents = _read(self._files)

    def grpc_credentials(self) -> grpc.ServerCredentials:
        in_use = self._configuration

        def fetch() -> grpc.ServerCertificateConfiguration | None:
            """gRPC calls it before each handshake, on a thread of its own. None means no change."""
            nonlocal in_use
            before, in_use = in_use, self._configuration
            return None if in_use is before else in_use

        # gRPC's type stubs leave out the None that its documentation allows.
        return grpc.dynamic_ssl_server_credentials(in_use, fetch, bool(self._tls.ca_file))  # type: ignore[arg-type]

    async def watch(self) -> None:
        await watch_files(self._files, self.apply)

    def apply(self, contents: Contents) -> None:
        loaded = self._tls.context(is_server=True), self._tls.server_configuration()
        # The files were read by name just now. If they have changed again, the next call has the result.
        if _read(self._files) == contents:
            self.context, self._configuration = loaded
            if contents != self._contents:
                log.info("Read the certificates again")
            self._contents = contents
