"""Images beside the engine's other features, and through faults."""

import json
import os
import signal
from array import array

import psutil
import pytest

from phalanx.bench.faults.streams import Streams
from phalanx.protos import MAX_IMAGE_ROWS
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config
from phalanx.scheduler.engine.engine import Engine
from phalanx.scheduler.image import Image, Piece, PlacedImage
from phalanx.scheduler.request import Illustrated, Limits, new_request
from phalanx.scheduler.sampling import Sampling
from tests.commands import paused, shard_address
from tests.vision.pictures import asking, noise

OPTIONS = {"seed": 1, "max_tokens": 60, "ignore_eos": True, "logprobs": 0}


def made_up(name, pieces, rows):
    sources = array("i", [index // rows for index in range(pieces * rows)])
    own = [Piece(f"{name}{index}".encode(), f"{name}{index}".encode(), rows) for index in range(pieces)]
    return Image(name.encode(), array("i", [7]) * len(sources), own, sources, array("i", range(rows)) * pieces)


def run_engine(prompts, **flags):
    """The pixels that each step sends. Every row that a step uses must be held, and those held are within the limit."""
    engine, epoch = Engine(Config.of("tiny", **flags)), pb.Epoch(run_id="run", number=1)
    engine.refusal = ""
    engine.clear_cache(20_000)
    engine.open_epoch(epoch, 500, 64, ranks=2)
    rows_of = {}
    for images in prompts:
        token_ids, placed = [1], []
        for image in images:
            rows_of |= {piece.pixels: piece.rows for piece in image.pieces}
            placed.append(PlacedImage(len(token_ids), image))
            token_ids += [*image.token_ids, 2]
        prompt = Illustrated(token_ids, tuple(placed))
        engine.submit(new_request("", prompt, Sampling(max_tokens=3), Limits(1 << 20, 9, frozenset())), 0)
    sent, held = [], {}
    while step := engine.next_step():
        held = {number: rows for number, rows in held.items() if number not in step.images.dropped}
        held |= {piece.number: rows_of[piece.pixels] for piece in step.images.pieces}
        used = array("i", step.images.rows)
        assert all(row < held[number] for number, row in zip(used[1::3], used[2::3], strict=True))
        assert len(used) // 3 == array("i", step.token_ids).count(7)
        assert sum(held.values()) <= MAX_IMAGE_ROWS
        assert len({piece.rank for piece in step.images.pieces}) == len(step.images.pieces)
        sent.append([piece.pixels for piece in step.images.pieces])
        for rank in (0, 1):
            engine.on_result(
                rank, pb.StepResponse(epoch=epoch, step=step.step, token_ids=[3] * (len(step.sampled) // 4))
            )
    assert not engine.sequences
    return sent


@pytest.mark.parametrize("caches", [True, False])
def test_an_image_is_encoded_once_for_all_chunks_and_completions(caches):
    tiles, whole = made_up("tile", 5, 64), made_up("whole", 1, 3000)
    sent = run_engine([[tiles, whole, tiles]] * 8, enable_prefix_caching=caches)
    assert list(filter(None, sent)) == [[b"tile0", b"tile1"], [b"tile2", b"tile3"], [b"tile4", b"whole0"]]


def test_the_least_recently_used_rows_give_way():
    first, second, third = (made_up(name, 1, MAX_IMAGE_ROWS // 2 - 1) for name in "abc")
    sent = run_engine([[first, second, first, third, first, second]])
    assert [pixels for step in sent for pixels in step] == [b"a0", b"b0", b"c0", b"b0"]


def test_the_prefix_cache_preemption_and_grammars(shards, qwen):
    calls = [(asking(noise(280, 200, seed), "What is it?"), OPTIONS) for seed in range(5)]
    flags = "--num-gpu-blocks-override", 24, "--max-model-len", 384, "--max-num-batched-tokens", 32
    flags += "--heartbeat-timeout", 60, "--step-timeout", 60
    with shards.serving(qwen, 2, *flags) as server, server.client() as client:
        alone = [client.generate(chat, **options) for chat, options in calls]
        assert [reply.usage.cached_tokens for reply in alone] == [0] * 5
        assert len({reply.logprobs[0].logprob for reply in alone}) == 5
        again = client.generate(calls[-1][0], n=3, **OPTIONS)
        assert (again.usage.cached_tokens, again.logprobs) == (96, alone[-1].logprobs)
        # The same tokens and the same pixels, in another shape.
        stripes = [client.generate(asking(noise(1, 1).resize(size)), **OPTIONS) for size in ((280, 140), (140, 280))]
        assert stripes[0].usage == stripes[1].usage
        # A request could otherwise end before the next one's picture has been read.
        with paused(server):
            streams = Streams(server, calls)
            server.wait_status(lambda status: sum(status["requests"].values()) == len(calls), "every request", 50)
        with streams:
            assert [stream.token_ids for stream in streams.finish()] == [reply.token_ids for reply in alone]
        assert server.status()["preemptions"]
        schema = {"type": "object", "properties": {"cat": {"type": "boolean"}}, "required": ["cat"]}
        reply = client.generate(calls[0][0], json_schema=schema | {"additionalProperties": False})
        assert json.loads(reply.text).keys() == {"cat"}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen", pytest.param("molmo", marks=pytest.mark.large)])
def test_streams_keep_their_bits_through_a_kill_and_a_shrink(deployment, request, family, tmp_path):
    calls = [(asking(noise(500, 400, n), "and", noise(90, 300, n)), OPTIONS | {"max_tokens": 300}) for n in range(3)]
    shards = [deployment.shard(), deployment.shard()]
    flags = "--min-shards", 1, "--shrink-after", 8, "--no-enable-prefix-caching", "--max-num-batched-tokens", 16
    flags += "--crash-dir", tmp_path, "--crash-report-prompts"
    server = deployment.scheduler(request.getfixturevalue(family), list(map(shard_address, shards)), *flags)
    server.wait_serving()

    def run(fault=lambda: None):
        with Streams(server, calls) as streams:
            server.wait_status(lambda status: status["requests"]["running"] == 2, "the second image")
            fault()
            return [stream.content for stream in streams.finish()]

    undisturbed, worker = run(), server.worker(1)
    for fault, size in ((lambda: os.kill(worker, signal.SIGKILL), 2), (shards[0].popen.kill, 1)):
        epoch = server.status()["epoch"]
        assert run(fault) == undisturbed
        assert (server.status()["epoch"] > epoch, len(server.status()["shards"])) == (True, size)
    assert server.logged(lifecycle="resume")["kept_tokens"]
    for report in tmp_path.glob("crash-*"):
        assert "base64" not in report.read_text() and "NUMPY" not in report.read_text()


@pytest.mark.slow
def test_a_standby_imports_the_towers_code_before_it_is_needed(deployment, idefics):
    server = deployment.serve(idefics, "--standby", 1)
    standby = psutil.Process(server.wait_serving(standbys=1)["standbys"][0]["pid"])
    # Only transformers loads it into a worker.
    server.wait_for(lambda: any("tokenizers" in mapping.path for mapping in standby.memory_maps()), "the import")
    assert server.status()["standbys"][0]["state"] == "idle"
