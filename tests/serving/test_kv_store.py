"""Real servers share their cache through a real Valkey, at any shard count and with the same bits."""

import json

import pytest

from phalanx.bench.faults.streams import long_calls
from tests.models import save_tiny_llama
from tests.serving.test_hybrids import content
from tests.shard.models.cases import save_case
from tests.shard.models.gemma4.variants import save_variant
from tests.valkey import Valkey, needs_valkey

PASSWORD = "known-only-to-valkey"
CALLS = long_calls(2, shared=0, own=70, max_tokens=40)
# A tiny model's prefill is quicker than any fetch.
FLAGS = "--dtype", "float32", "--max-model-len", 256, "--kv-store-timeout", 60, "--kv-store-secret", "s" * 16
LARGE = pytest.mark.large


def _ask(server, call, **more):
    with server.client() as client:
        response = client.generate(call[0], **call[1] | more)
    return content(response), response.usage.cached_tokens


def _wait_for_store(server, condition):
    server.wait_for(lambda: condition(server.status()["kv_store"]), "the KV store")


def _save(folder, family):
    if family == "gemma4":
        save_variant(folder, "experts")
    elif family == "llama":
        save_tiny_llama(folder)
    else:
        save_case(folder, family)[1](folder)


@needs_valkey
@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_5", *(pytest.param(family, marks=LARGE) for family in ("llama", "gemma4", "glm_moe_dsa"))]
)
def test_a_prompt_that_one_shard_computed_is_a_hit_on_three(shards, tmp_path, family):
    _save(tmp_path, family)
    with Valkey("--requirepass", PASSWORD) as valkey:
        flags = *FLAGS, "--kv-store", valkey.url.replace("//", f"//:{PASSWORD}@")
        flags += "--kv-cache-dtype", "fp8" if family == "glm_moe_dsa" else "auto"
        with shards.serving(tmp_path, 1, *flags) as server:
            _wait_for_store(server, lambda store: store["is_up"])
            expected = [_ask(server, call) for call in CALLS]
            _wait_for_store(server, lambda store: store["written_pages"] and not store["backlog_pages"])
        assert [cached for _, cached in expected] == [0, 0]
        with shards.serving(tmp_path, 3, *flags) as server:
            _wait_for_store(server, lambda store: store["is_up"])
            assert _ask(server, CALLS[0], cache_salt="another") == expected[0]
            assert [_ask(server, call) for call in CALLS] == [(answer, 64) for answer, _ in expected]
            assert server.status()["kv_store"]["fetched_tokens"] == 128
            assert PASSWORD not in json.dumps([server.log(), server.status()])
