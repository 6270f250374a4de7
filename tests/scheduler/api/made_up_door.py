"""The real ports and frontend, in the test's own process, in front of a door that makes its outputs up."""

import asyncio
import functools
import hashlib
from array import array
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from phalanx.errors import NotFoundError
from phalanx.net import event_loop
from phalanx.scheduler.api import ports
from phalanx.scheduler.api.admin import Admin
from phalanx.scheduler.api.frontends import OneFrontend
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Pooled, Started, Token
from phalanx.scheduler.frontend.frontend import Frontend
from phalanx.scheduler.model import Model
from phalanx.scheduler.runtime.door import Served
from phalanx.scheduler.telemetry.counters import Counters
from phalanx.scheduler.text.tokenizer import Tokenizer
from phalanx.scheduler.text.tokenizer_files import load_tokenizer

CONTEXT = 32


@functools.cache
def tokenizer():
    pretrained = load_tokenizer("sentence-transformers/all-MiniLM-L6-v2", None, trust_remote_code=False)
    pretrained.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    return Tokenizer(pretrained)


def made_up(token_ids, width):
    """What the door pools those tokens to."""
    return [(byte - 127.5) / 32 for byte in hashlib.sha256(array("i", token_ids).tobytes()).digest()[:width]]


class MadeUpDoor:
    ready = True

    def __init__(self, pooling=None):
        self.model = Model("m", "", "", "{}", "bert", "", CONTEXT, 30_522, frozenset(), pooling=pooling)
        self.weights, self.named, self.admin = ["new", "old"], {}, mock.create_autospec(Admin, instance=True)
        self.submitted, self.open, self.leases = [], set(), Counter()
        self.answers = True

    def served(self):
        placement = SimpleNamespace(weights_id=self.weights[0], max_model_len=CONTEXT, dtype="float32", device="cpu")
        placement.limits = SimpleNamespace(max_seqs=4)
        return Served(self.model, placement, tokenizer())

    def snapshot(self):
        return mock.MagicMock(**{"load.running_prompt_tokens": 0})

    def adapters(self):
        return self.named

    def hold_weights(self, weights_id=""):
        if weights_id not in self.weights:
            raise NotFoundError("No such weights.", "weights_id")
        self.leases[weights_id] += 1
        return SimpleNamespace(release=lambda: self.leases.subtract([weights_id]))

    def submit(self, request, listener):
        assert self.leases[request.weights_id]
        self.submitted.append(request)
        self.open.add(request)
        listener.on_start(Started(0, 0, []))
        if pooling := self.model.pooling:
            output = Pooled(array("f", made_up(request.prompt, pooling.width)).tobytes())
        else:
            output = Token(2000, None, "length")
        if self.answers:
            loop = asyncio.get_running_loop()
            loop.call_soon(listener.on_output, output, loop.time())

    def cancel(self, requests):
        for request in requests:
            self.open.remove(request)


def serve(door, check, **flags):
    """Calls `check(server)` in a thread. Afterwards no request may be open, and no weights held."""

    async def main():
        config, counters = Config.of("m", port=0, grpc_port=0, **flags), Counters()
        bound = ports.Ports(config.server, 16, 0)
        async with bound.serve(OneFrontend(Frontend(config, door, None, counters)), []):
            await bound.set_ready(True)
            server = SimpleNamespace(address=bound.addresses.get, api_key=next(iter(config.server.api_key), None))
            await asyncio.to_thread(check, server)
            async with asyncio.timeout(60):
                while door.open or door.leases.total() or counters.open_requests:  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
        return counters

    # A server ends by ignoring stop signals, which the test's process must not.
    with mock.patch.object(ports, "STOP_SIGNALS", ()):
        return event_loop.run(main())
