"""vLLM's `LoRARequest`, and the loading of the adapters that an `LLM`'s calls name."""

import contextlib
import os
import secrets
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from phalanx.offline.calls import ServerCalls, as_server_path
from phalanx.offline.prompts import one_for_each


@dataclass(frozen=True)
class LoRARequest:
    """Requests with the same name, id and path share one reading of the adapter's files."""

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] = ""
    """A folder that PEFT wrote, or a name on the hub. It may be empty for an adapter of `lora_modules`."""
    base_model_name: str | None = None
    """Has no effect."""
    load_inplace: bool = False
    """Whether each call reads the files again."""

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)


LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
_Key = tuple[str, int, str]


def list_adapters(given: Any, count: int) -> list[LoRARequest | None]:
    return one_for_each(given, count, "lora_request", LoRARequest, may_be_none=True)


class LoadedAdapters:
    """Loads an adapter at its first use. Unloads the least recently used, so that a training loop fills no memory."""

    def __init__(self, calls: ServerCalls, most_idle: int) -> None:
        self._calls, self._most_idle = calls, most_idle
        self._names: dict[_Key, str] = {}
        """The server's name for each adapter, least recently used first."""
        self._users = Counter[_Key]()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def using(self, requests: Sequence[LoRARequest | None]) -> Iterator[list[str]]:
        """Gives the model that each request must name, which is "" for the base model."""
        keys = {each: _key(each) for each in dict.fromkeys(requests) if each and each.path}
        if not keys:
            yield [each.name if each else "" for each in requests]
            return
        try:
            with self._lock:
                self._users.update(keys.values())
                self._unload_idle()
                names = {each: self._load(key, each.load_inplace) for each, key in keys.items()}
            yield [names.get(each, each.name) if each else "" for each in requests]
        finally:
            with self._lock:
                self._users -= Counter(keys.values())

    def _load(self, key: _Key, again: bool) -> str:
        # Two requests may have one name and different files.
        name = self._names.get(key) or f"{key[0][:64]}-{secrets.token_hex(4)}"
        if again or key not in self._names:
            with self._calls.admin() as admin:
                admin.load_adapter(name, key[2], replace=True)
        self._names.pop(key, None)
        self._names[key] = name
        return name

    def _unload_idle(self) -> None:
        for key in [key for key in self._names if not self._users[key]][: -self._most_idle]:
            with self._calls.admin() as admin:
                admin.unload_adapter(self._names.pop(key))


def _key(request: LoRARequest) -> _Key:
    return str(request.name), request.adapter_id, as_server_path(request.path)
