"""API keys, and the tenant that each belongs to.

Keys are words. A word such as `alice:` names the keys that follow it on its line, and the keys of one name are one
tenant. A key with no name is a tenant of its own.
"""

import functools
import hashlib
import hmac
import itertools
import re
from collections.abc import Iterator, Sequence

from phalanx.errors import ConfigError, UnauthenticatedError

VLLM_KEY_VARIABLE = "VLLM_API_KEY"
"""A server that replaces vLLM and ignored this would be open."""

_NAME = re.compile(r"[A-Za-z0-9][\w.@-]{0,63}:", re.ASCII)
NAME_RULE = "a name begins its line, and is one word of up to 64 letters, digits and _.@- with a colon at its end"


def key_words(text: str) -> list[str]:
    """A key file as the words of one --api-key, which has neither lines nor comments."""
    unnamed, named = list[str](), list[str]()
    for line in text.splitlines():
        # With or without a space after it: a key that is commented out must not leave `#KEY` as a key.
        words = list(itertools.takewhile(lambda word: not word.startswith("#"), line.split()))
        names = [index for index, word in enumerate(words) if word.endswith(":")]
        if not names:
            unnamed += words
        elif names[0] == 0 and not any(map(is_bad_name, words)):
            named += words
        else:
            # In `Ann Lee: KEY`, the word `Ann` must not become a key. So the line is kept as one bad name.
            unnamed.append(" ".join(words) + " :")
    return unnamed + named


def is_bad_name(word: str) -> bool:
    return word.endswith(":") and not _NAME.fullmatch(word)


def named_keys(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each key's name, which may be empty, and the key."""
    name = ""
    for word in words:
        if _NAME.fullmatch(word):
            name = word[:-1]
        else:
            yield name, word


def first_key(words: Sequence[str]) -> str | None:
    """What a client sends, when it is given the server's own list."""
    return next((key for _, key in named_keys(words)), None)


def shared_keys(words: Sequence[str]) -> set[str]:
    """The keys that are listed for two tenants."""
    names: dict[str, str] = {}
    return {key for name, key in named_keys(words) if names.setdefault(key, name) != name}


def check_key_words(words: Sequence[str]) -> None:
    if any(map(is_bad_name, words)):
        raise ConfigError(f"--api-key has a name that cannot be read: {NAME_RULE}.")
    if words and first_key(words) is None:
        raise ConfigError("--api-key has no key: a word that ends in a colon is a name, as in `alice: KEY`.")
    if shared_keys(words):
        raise ConfigError("--api-key lists one key for two tenants; give each tenant a key of its own.")


class ApiKeys:
    """Whether a server needs a key is settled at its start: one whose keys are all revoked refuses everyone."""

    def __init__(self, words: Sequence[str] = ()) -> None:
        self.are_required = bool(words)
        self.replace(words)

    def replace(self, words: Sequence[str]) -> None:
        refused = shared_keys(words)
        self._tenants = {_digest(key): name for name, key in named_keys(words) if key not in refused}
        self.names = sorted(set(self._tenants.values()) - {""})
        """Those that the operator gave."""
        self.has_several_tenants = len({name or digest for digest, name in self._tenants.items()}) > 1
        self._proofs = {_proof(digest): digest for digest in self._tenants}
        self.joint_digest = hashlib.sha256(b"".join(sorted(self._tenants))).digest()
        """Only someone with all the keys can work it out."""
        self._first_digests = {name: digest for digest, name in reversed(self._tenants.items()) if name}
        self.first = next((key for _, key in named_keys(words) if key not in refused), None)
        """What a gateway sends to replicas that have the same keys."""

    @property
    def count(self) -> int:
        return len(self._tenants)

    def tenant_of(self, authorization: str | None) -> str:
        """Takes the value of an Authorization header. With no keys, anyone may call, as the tenant with no name."""
        if not self.are_required:
            return ""
        scheme, _, given = (authorization or "").partition(" ")
        # Keys are looked up by their digests, so the time that it takes says nothing of how close a guess was.
        if scheme.lower() != "bearer" or (digest := _digest(given.strip())) not in self._tenants:
            problem = "is wrong" if given else "is missing"
            raise UnauthenticatedError(f"The API key {problem}; send it as 'Authorization: Bearer KEY'.")
        return self._name_of(digest)

    def proof_of(self, tenant: str) -> bytes:
        """Shows another server with the same keys that we hold this tenant's. It cannot be used as a key."""
        return _proof(digest) if (digest := self._first_digests.get(tenant)) else b""

    def tenant_with(self, proof: bytes) -> str | None:
        return self._name_of(digest) if (digest := self._proofs.get(proof)) else None

    def _name_of(self, digest: bytes) -> str:
        if not self._tenants[digest]:
            self._tenants[digest] = _made_up_name(digest)
            self._first_digests[self._tenants[digest]] = digest
        return self._tenants[digest]


class AdminKey:
    """The one key of the calls that change a server. It is no tenant's, and opens nothing else."""

    def __init__(self, key: str) -> None:
        self._digest = _digest(key)

    def check(self, authorization: str | None) -> None:
        """Takes the value of an Authorization header."""
        scheme, _, given = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(given.strip()), self._digest):
            problem = "is wrong" if given else "is missing"
            raise UnauthenticatedError(
                f"The admin key {problem}; send that of --admin-key as 'Authorization: Bearer KEY'. An API key will "
                "not do."
            )


def _proof(digest: bytes) -> bytes:
    return hashlib.sha256(b"phalanx tenant proof" + digest).digest()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


@functools.cache
def _made_up_name(digest: bytes) -> str:
    """The same on every replica. The hash is slow (10 ms), since a reader of the log can test guesses against it."""
    return "key-" + hashlib.scrypt(digest, salt=b"phalanx tenant", n=2**12, r=8, p=1, dklen=8).hex()
