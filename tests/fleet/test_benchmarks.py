"""The benchmarks of a fleet run, and check what they claim. Nothing here is timed."""

import json

import pytest

from benchmarks import gateway
from tests.commands import phalanx
from tests.models import real_folder
from tests.valkey import needs_valkey

pytestmark = pytest.mark.large


@needs_valkey
def test_the_store_spares_a_prefill_after_a_kill_and_at_another_size(tmp_path):
    output = tmp_path / "results.json"
    result = phalanx("bench", "faults", real_folder(), "--suites", "fleet", "--output-json", output)
    assert result.returncode == 0, result.stdout + result.stderr
    with_store, without, other_size = json.loads(output.read_text())["results"]["fleet"]
    assert with_store["prefilled_again"] < 8000 / 2 < without["prefilled_again"]
    assert other_size["prefilled_again"] < other_size["prompt_tokens"] / 2


def test_a_gateway_finds_cached_chats_and_carries_many_streams(tmp_path):
    output = tmp_path / "results.json"
    gateway.main(["--chats", "60", "--pairs", "4", "--step-ms", "0", "--duration", "5", "--output-json", str(output)])
    results = json.loads(output.read_text())["results"]
    (chats,) = results["chats"]
    assert chats["in_turn"] < 0.9 * chats["one_large"] < chats["gateway"]
    assert [row["api"] for row in results["first-token"]] == ["gRPC", "gRPC", "HTTP", "HTTP"]
    assert [(row["streams"], row["ended_or_silent"]) for row in results["streams"]] == [(1000, 0)] * 2
