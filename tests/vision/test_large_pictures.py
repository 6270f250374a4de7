"""A whole picture is encoded over many steps, so that it holds up no stream and a cancel ends the work."""

import json
import os
import signal
import threading
from array import array
from io import BytesIO

import numpy as np
import pytest
import torch

from phalanx.bench.faults.streams import Streams
from phalanx.errors import QuarantinedError
from phalanx.kernels.reference import ReferenceOps
from phalanx.protos import MAX_IMAGE_ROWS
from phalanx.protos import shard_pb2 as pb
from phalanx.scheduler.config import Config, ModelConfig
from phalanx.scheduler.engine.engine import Engine
from phalanx.scheduler.image import Image, Piece, PlacedImage
from phalanx.scheduler.images.side_files import find_side
from phalanx.scheduler.request import Illustrated, Limits, new_request
from phalanx.scheduler.sampling import Sampling
from phalanx.shard.runner import images as image_rows
from tests.shard.models.checkpoints import edit_config
from tests.shard.stand_ins import new_runner
from tests.vision.pictures import asking, drawing, noise

PATCH = 7


def picture(name, rows):
    piece = Piece(name.encode(), name.encode(), rows, is_whole=True)
    return Image(name.encode(), array("i", [PATCH]) * rows, [piece], array("i", [0]) * rows, array("i", range(rows)))


class Group:
    """An engine with made-up ranks, which finish a picture when they are told to."""

    def __init__(self, ranks=1):
        self.engine, self.ranks, self.epochs = Engine(Config.of("tiny")), ranks, 0
        self.engine.refusal = ""
        self.engine.clear_cache(20_000)
        self.begun, self.patch_tokens = [], 0
        self.open()

    def open(self):
        self.epochs += 1
        self.engine.open_epoch(pb.Epoch(run_id="run", number=self.epochs), 512, 64, ranks=self.ranks)
        self.working, self.rows = {}, {}

    def submit(self, *images, max_tokens=2):
        token_ids, placed = [1], []
        for image in images:
            placed.append(PlacedImage(len(token_ids), image))
            token_ids += [*image.token_ids, 2]
        limits, sampling = Limits(1 << 20, 9, frozenset()), Sampling(max_tokens=max_tokens)
        return self.engine.submit(new_request("", Illustrated(token_ids, tuple(placed)), sampling, limits), 0)

    def run(self, steps=1000, finishing=()):
        """Returns how many steps there were."""
        for count in range(steps):
            if not (step := self.engine.next_step()):
                return count
            for number in step.images.dropped:
                del self.rows[number]
                self.working.pop(number, None)
            for piece in step.images.begun:
                self.working[piece.number] = piece.pixels.decode()
                self.begun.append((piece.pixels.decode(), piece.rank))
                self.rows[piece.number] = 0
            used = array("i", step.images.rows)
            assert not step.images.pieces and set(used[1::3]) <= self.rows.keys() - self.working.keys()
            self.rows |= dict(zip(used[1::3], used[2::3], strict=True))
            assert sum(self.rows.values()) <= MAX_IMAGE_ROWS
            self.patch_tokens += len(used) // 3
            done = [number for number, name in self.working.items() if name in finishing]
            self.working = {number: name for number, name in self.working.items() if number not in done}
            for rank in range(self.ranks):
                tokens = [3] * (len(step.sampled) // 4)
                result = pb.StepResponse(epoch=step.epoch, step=step.step, token_ids=tokens, encoded_pieces=done)
                self.engine.on_result(rank, result)
        return steps


def test_text_and_small_pictures_pass_a_large_one_whose_completions_share_one_prefill():
    group, large = Group(), picture("large", 4096)
    completions = [group.submit(large) for _ in range(4)]
    others = [group.submit(max_tokens=20), group.submit(picture("small", 100))]
    assert group.run(30, finishing=["small"]) == 30
    assert [len(sequence.output) for sequence in completions + others] == [0, 0, 0, 0, 20, 2]
    group.run(finishing=["large"])
    assert [len(sequence.output) for sequence in completions] == [2] * 4
    assert group.begun == [("large", 0), ("small", 0)]
    assert group.patch_tokens < 4096 + 100 + 4 * 16


def test_the_work_ends_when_the_last_request_for_a_picture_leaves():
    group, large = Group(), picture("large", 4096)
    first, second, queued = group.submit(large), group.submit(large), group.submit(picture("next", 4096))
    group.run(3)
    for sequence, working in ((first, ["large"]), (queued, ["large"]), (second, [])):
        group.engine.cancel(sequence)
        group.run(3)
        assert list(group.working.values()) == working
    assert (group.begun, group.run()) == ([("large", 0)], 0)


def test_pictures_that_do_not_fit_together_are_each_encoded_once_and_on_all_ranks():
    group, names = Group(ranks=2), "abcdef"
    pictures = [picture(name, MAX_IMAGE_ROWS // 3 + 1) for name in names]
    sequences = [group.submit(*pictures[first : first + 2]) for first in (0, 2, 4)]
    group.run(5)
    assert group.begun == [("a", 0), ("c", 1)]
    group.run(finishing=names)
    assert all(len(sequence.output) == 2 for sequence in sequences)
    assert sorted(name for name, _ in group.begun) == list(names)


def test_a_picture_that_crashes_the_tower_is_blamed_and_its_neighbour_is_not():
    group = Group()
    neighbour, guilty = group.submit(max_tokens=50), group.submit(picture("bad", 4096))
    for _ in range(200):
        group.run(1)
        if group.working and not guilty.finished and group.engine.next_step():
            group.engine.blame(group.engine.fence(), "a crash", 0)
            group.open()
    errors = {sequence: type(output) for sequence, output in group.engine.outputs if isinstance(output, Exception)}
    assert (errors, len(neighbour.output)) == ({guilty: QuarantinedError}, 50)


@pytest.fixture
def rows(qwen, monkeypatch):
    """A rank's image rows, which pause as often as they can."""
    monkeypatch.setattr(image_rows, "_TURN_S", 0)
    side = find_side(edit_config(qwen), ModelConfig(str(qwen)), str(qwen), None)
    ops = ReferenceOps(torch.device("cpu"), torch.float32)
    return new_runner(qwen, ops, max_model_len=2048, image_settings=json.dumps(side.settings)).images


def pieces(rows, *sizes):
    for number, size in enumerate(sizes):
        np.save(saved := BytesIO(), rows.tower.side.cut(noise(*size)).pieces[0].pixels)
        yield pb.ImagePiece(number=number, pixels=saved.getvalue())


def test_pictures_that_take_turns_get_the_bits_that_each_gets_in_one_go(rows):
    both = list(pieces(rows, (400, 300), (60, 60)))
    rows.encode(pb.Images(pieces=both), lambda: None)
    expected = dict(rows._pieces)
    rows.clear()
    rows.encode(pb.Images(begun=both), lambda: None)
    finished, turns = [], 0
    while len(finished) < 2:
        finished, turns = finished + rows.advance(False, lambda: None), turns + 1
    assert (finished, turns > 100) == ([1, 0], True)
    assert all(torch.equal(rows._pieces[number], expected[number]) for number in (0, 1))


def test_a_drop_or_an_abort_ends_the_ranks_work(rows):
    def abort():
        raise TimeoutError

    before = threading.active_count()
    rows.encode(pb.Images(begun=pieces(rows, (400, 300), (300, 400), (300, 300))), lambda: None)
    assert not any(rows.advance(False, lambda: None) for _ in range(60))
    rows.encode(pb.Images(dropped=[0]), lambda: None)
    assert threading.active_count() == before + 2
    with pytest.raises(TimeoutError):
        for _ in range(1000):
            rows.advance(False, abort)
    rows.clear()
    assert threading.active_count() == before


@pytest.mark.slow
def test_a_server_answers_beside_a_large_picture_and_keeps_its_bits_through_a_kill(deployment, qwen):
    flags = "-tp", 2, "--mm-processor-kwargs", '{"max_pixels": 12845056}', "--max-model-len", 20_000
    server = deployment.serve(qwen, *flags, "--hf-overrides", '{"text_config": {"max_position_embeddings": 20000}}')
    server.wait_serving()
    options = {"seed": 1, "max_tokens": 8, "ignore_eos": True, "logprobs": 0}

    def encoding(size, salt):
        """A stream whose picture the ranks have begun."""
        streams = Streams(server, [(asking(drawing(size, size)), options | {"cache_salt": salt})])
        server.wait_status(lambda status: status["requests"]["running"] or streams.all[0].ended, "the picture")
        assert not streams.all[0].error
        return streams

    # Its attention is over 65,536 patches, which takes hundreds of steps.
    with encoding(3584, "a") as streams, server.client() as client:
        assert len(client.generate("Hello", **options).token_ids) == 8
        assert len(client.generate(asking(noise(99, 99)), **options).token_ids) == 8
        assert not streams.all[0].token_ids and not streams.all[0].ended
    server.wait_status(lambda status: not status["requests"]["running"], "the cancel")
    with encoding(1500, "b") as streams:
        undisturbed = streams.finish()[0].content
    with encoding(1500, "c") as streams:
        os.kill(server.worker(0), signal.SIGKILL)
        assert streams.finish()[0].content == undisturbed
    assert (len(undisturbed[0]), server.status()["epoch"]) == (8, 2)
