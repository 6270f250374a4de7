"""Pages from one mirror, through a real Valkey, to other mirrors."""

import contextlib
import os
import queue
import socket
import threading
from functools import partial

import pytest
import torch
import trustme
from structlog.testing import CapturingLogger

from phalanx.bench.deployment import reserve_port, wait_for
from phalanx.kernels.reference import ReferenceOps
from phalanx.net import store_connection
from phalanx.protos import BLOCK_SIZE
from phalanx.protos import shard_pb2 as pb
from phalanx.shard.cache.spec import CachePlan, CacheSpec, VectorSpec
from phalanx.shard.cache.state_store import StateStore
from phalanx.shard.cache.store import CacheStore
from phalanx.shard.mirror import cache_mirror, files
from phalanx.shard.mirror.kv_store import client
from phalanx.shard.mirror.kv_store.mover import key_of
from phalanx.shard.mirror.mirror import Turn
from phalanx.shard.weights.partition import split_heads
from tests.shard.mirror.rig import new_memory, state_specs
from tests.shard.stand_ins import packed
from tests.valkey import Valkey, needs_valkey

pytestmark = needs_valkey

LOOK, FETCH, WRITE, DROP = (pb.StoreJob.Kind.Value(f"KIND_{kind}") for kind in ("LOOK", "FETCH", "WRITE", "DROP"))
KEY, EPOCH, COUNT = b"k" * 32, pb.Epoch(run_id="run", number=1), 4
NAMES, STATE_NAMES = ([bytes([first + number]) * 32 for number in range(COUNT)] for first in (0, 100))
WRITTEN, FETCHED = [5, 6, 7, 600], [40, 2, 9, 11]
"""The pages of the group that writes, and of one that fetches."""
ALL, NONE = [1] * COUNT, [0] * COUNT


def heads(dtype, rank, size):
    return [CacheSpec(3, (split_heads(9, 3, size)[rank].kv,), 16, dtype)] * 3


def two_shapes(dtype, rank, size):
    full = CacheSpec(2, (split_heads(6, 2, size)[rank].kv,), 48, dtype)
    sliding = CacheSpec(6, (split_heads(6, 6, size)[rank].kv,), 16, dtype, 8)
    return [sliding, sliding, full] * 2


def latents(dtype, rank, size):
    return [VectorSpec(widths, dtype) for widths in ((40, 18), (40,))]


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def pairs(pages):
    return packed(*(value for pair in enumerate(pages) for value in pair))


class StoreRank:
    """Block or state n holds the n-th name's contents."""

    def __init__(self, url, memory, turn, specs, ops, state_heads, key):
        self.cache = CacheStore(plan := CachePlan.of(dict(enumerate(specs)), 64), ops, COUNT)
        self.states = StateStore(state_specs(state_heads), ops.device, COUNT)
        self.shapes = [block % len(plan.shapes) for block in range(COUNT)]
        self.dtype, self.answers = ops.cache_dtype, queue.SimpleQueue()
        self.mirror = cache_mirror.CacheMirror(ops, plan, 64)
        self.mirror.open(memory, 1, self.cache, lambda: None, self.states, turn)
        self.mirror.open_store(pb.StoreAccess(url=url, key=key), EPOCH, self.answers.put)

    def compute(self):
        for block, number in enumerate(self.shapes):
            rows = self.cache.rows[number]
            rows.write(torch.tensor([block]), rows.views(self._rows_of(block), BLOCK_SIZE))
        for tensor, values in self._states():
            tensor.copy_(values)
        step = pb.StepRequest(step=1, pages=pairs(WRITTEN), saves=packed(*range(COUNT)), state_saves=pairs(WRITTEN))
        self._run(step)

    def check_restore(self):
        """The rank has had blocks of these numbers before, if it has computed."""
        step = pb.StepRequest(restores=pairs(FETCHED), state_restores=pairs(FETCHED))
        step.fetched_blocks = packed(*range(COUNT))
        response = self._run(step)
        assert not response.damaged_pages and not response.damaged_state_pages
        for block, number in enumerate(self.shapes):
            rows, found = self.cache.rows[number], torch.empty_like(expected := self._rows_of(block))
            rows.read(torch.arange(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE), rows.views(found, BLOCK_SIZE))
            assert torch.equal(found, expected)
        assert all(torch.equal(tensor, values) for tensor, values in self._states())

    def begin(self, kind, is_state=False, timeout_s=60, epoch=EPOCH):
        names, pages = STATE_NAMES if is_state else NAMES, WRITTEN if kind == WRITE else FETCHED
        entries = [
            pb.StoreEntry(name=name, page=page, shape=0 if is_state else shape, is_state=is_state)
            for name, page, shape in zip(names, pages, self.shapes, strict=True)
        ]
        job = pb.StoreJob(number=kind, kind=kind, entries=entries, timeout_s=timeout_s)
        self.mirror.take_store_job(pb.StepRequest(epoch=epoch, store_job=job))

    def do(self, kind, is_state=False, timeout_s=60):
        self.begin(kind, is_state, timeout_s)
        response = self.answers.get(timeout=120)
        assert (response.epoch, response.store_result.number) == (EPOCH, kind)
        return response.store_result

    def _run(self, step):
        step.block_shapes = packed(*(value for pair in enumerate(self.shapes) if pair[1] for value in pair))
        self.mirror.before(step)
        self.mirror.after(step, [])
        self.mirror.report(response := pb.StepResponse())
        return response

    def _rows_of(self, block):
        shape = self.cache.plan.shapes[self.shapes[block]]
        whole = noise(block, shape.heads, BLOCK_SIZE * shape.row_bytes // self.dtype.itemsize)
        return whole.to(self.dtype).view(torch.uint8)[list(shape.held_heads)].flatten()

    def _states(self):
        for layer, spec in self.states.specs.items():
            ours, channels = self.states.by_layer[layer], [each for run in spec.held_channels for each in run]
            yield ours.inputs, noise(layer, COUNT, spec.taps, spec.channels)[..., channels]
            yield ours.heads, noise(layer, COUNT, spec.heads, *spec.head_shape)[:, list(spec.held_heads)]


@pytest.fixture(scope="module")
def server():
    with Valkey() as valkey:
        yield valkey


@pytest.fixture
def store(server):
    server.client.flushall()
    return server


@pytest.fixture
def new_group(monkeypatch):
    # Several batches are in flight even with pages this small.
    monkeypatch.setattr(store_connection, "_BATCH_BYTES", 10_000)
    monkeypatch.setattr(store_connection, "SILENCE_S", 60)
    with contextlib.ExitStack() as stack:

        def new(url, machines="a", specs=heads, fp8=False, key=KEY):
            """`machines` has a letter for each rank."""
            memories = {name: stack.enter_context(contextlib.closing(new_memory())) for name in set(machines)}
            ops, size, group = ReferenceOps(torch.device("cpu"), torch.bfloat16, fp8), len(machines), []
            for rank, name in enumerate(machines):
                held = range(6 * rank // size, 6 * (rank + 1) // size)
                layers = specs(ops.cache_dtype, rank, size)
                group.append(StoreRank(url, memories[name], Turn.of(rank, machines), layers, ops, held, key))
                group[-1].memory = memories[name]
                stack.callback(group[-1].mirror.close)
            return group

        yield new


def do(group, kind, is_state=False):
    """What all ranks have done."""
    results = [rank.do(kind, is_state) for rank in group]
    assert not any(result.error for result in results)
    return list(map(min, zip(*(result.done for result in results), strict=True)))


def write_all(group):
    for rank in group:
        rank.compute()
    assert do(group, WRITE) == ALL


@pytest.mark.parametrize(
    ("specs", "fp8", "writers", "readers"),
    [
        (heads, False, "a", ["aaa", "ab"]),
        (heads, True, "abc", ["a", "aa"]),
        (two_shapes, False, "aab", ["a", "ab"]),
        (latents, False, "aa", ["aab", "a"]),
        (latents, True, "ab", ["aaa"]),
    ],
)
def test_a_group_of_any_size_on_any_machines_restores_what_another_wrote(
    store, new_group, specs, fp8, writers, readers
):
    first = new_group(store.url, writers, specs, fp8)
    assert do(first, LOOK) == do(first, FETCH) == NONE
    write_all(first)
    assert do(first, LOOK, True) == do(first, FETCH, True) == NONE
    assert do(first, WRITE, True) == ALL
    for rank in first:
        for tensor in rank.cache.tensors:
            tensor.view(torch.uint8).zero_()
    for group in first, *(new_group(store.url, machines, specs, fp8) for machines in readers):
        assert do(group, LOOK) == do(group, FETCH) == ALL
        assert do(group, LOOK, True) == do(group, FETCH, True) == ALL
        for rank in group:
            rank.check_restore()
    assert store.client.dbsize() == 2 * COUNT and all(store.client.ttl(key) > 0 for key in store.client.scan_iter())
    assert do(first, DROP) == ALL and do(first, LOOK) == NONE


@pytest.mark.parametrize("is_state", [False, True])
def test_a_write_skips_what_is_there_and_completes_what_another_group_left_unfinished(store, new_group, is_state):
    part, (whole,) = new_group(store.url, "abc")[2], new_group(store.url)
    part.compute()
    whole.compute()
    assert list(part.do(WRITE, is_state).done) == ALL
    result = whole.do(FETCH, is_state)
    assert (list(result.done), result.rejected) == (NONE, 0)
    assert whole.do(WRITE, is_state).moved_bytes > 0
    result = whole.do(WRITE, is_state)
    assert (list(result.done), result.moved_bytes) == (ALL, 0)
    assert do([whole], FETCH, is_state) == ALL


def change(edit, redis, keys, field):
    redis.hset(keys[-1], field, edit(redis.hget(keys[-1], field)))


def swap_fields(redis, keys, field):
    redis.hset(keys[-1], field, redis.hget(keys[-1], field[:-1] + b"0"))


def swap_names(redis, keys, field):
    redis.hset(keys[-1], field, redis.hget(keys[0], field))


HARMS = [
    partial(change, lambda value: value[:-1]),
    partial(change, lambda value: b""),
    partial(change, lambda value: value + b"x"),
    partial(change, lambda value: value + bytes(1 << 20)),
    partial(change, lambda value: value[:99] + bytes([value[99] ^ 1]) + value[100:]),
    swap_fields,
    swap_names,
    lambda redis, keys, field: redis.set(keys[-1], "not a hash"),
]


@pytest.mark.parametrize(("is_state", "field"), [(False, b"h1"), (True, b"h5.1")])
def test_a_bad_value_is_a_miss_and_the_next_write_replaces_it(store, new_group, is_state, field):
    (rank,) = new_group(store.url)
    rank.compute()
    keys = list(map(key_of, STATE_NAMES if is_state else NAMES))
    for harm in HARMS:
        assert do([rank], WRITE, is_state) == do([rank], FETCH, is_state) == ALL
        harm(store.client, keys, field)
        result = rank.do(FETCH, is_state)
        assert (list(result.done), result.rejected, result.error) == ([1, 1, 1, 0], 1, "")
        assert not store.client.exists(keys[-1])


def test_a_write_replaces_what_no_rank_wrote(store, new_group):
    store.client.set(key_of(NAMES[0]), "not a hash")
    store.client.hset(key_of(NAMES[3]), mapping=dict.fromkeys(range(2000), ""))
    write_all(group := new_group(store.url))
    assert do(group, FETCH) == ALL and store.client.hlen(key_of(NAMES[3])) == 3


def test_values_hide_their_bytes_and_need_the_key_and_the_layout(store, new_group):
    for foreign in new_group(store.url, key=b"x" * 32), new_group(store.url, fp8=True):
        write_all(group := new_group(store.url))
        before = store.client.hgetall(key_of(NAMES[0]))
        assert group[0]._rows_of(0).numpy().tobytes()[:16] not in b"".join(before.values())
        assert do(foreign, FETCH) == NONE
    write_all(group)
    nonces = {value[:12] for value in (*before.values(), *store.client.hvals(key_of(NAMES[0])))}
    assert len(nonces) == 6


@pytest.mark.parametrize("is_state", [False, True])
def test_a_page_that_fails_its_checksums_is_not_served(store, new_group, monkeypatch, is_state):
    (rank,), written, write = new_group(store.url), [], os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda fd, parts, at: written.append((fd, at)) or write(fd, parts, at))
    rank.compute()
    fd, offset = written[-1 if is_state else 0]
    os.pwrite(fd, bytes([os.pread(fd, 1, offset)[0] ^ 1]), offset)
    assert do([rank], WRITE, is_state) == do([rank], FETCH, is_state) == ([1, 1, 1, 0] if is_state else [0, 1, 1, 1])


def threads_have_ended():
    return not [thread for thread in threading.enumerate() if thread.name.startswith("store")]


@pytest.mark.parametrize("ending", ["deadline", "epoch"])
def test_a_frozen_store_holds_up_nothing_and_its_late_reply_reaches_no_page(store, new_group, ending):
    write_all(writers := new_group(store.url))
    writers[0].mirror.close()
    (rank,) = new_group(store.url)
    assert do([rank], LOOK) == ALL
    store.freeze()
    try:
        if ending == "deadline":
            result = rank.do(FETCH, timeout_s=0.05)
            assert list(result.done) == NONE and "in time" in result.error
        else:
            rank.begin(FETCH)
            rank.mirror.close()
    finally:
        store.thaw()
    if ending == "deadline":
        # This waits behind the late fetch.
        assert do([rank], FETCH, is_state=True) == NONE
        rank.mirror.close()
    wait_for(threads_have_ended, "the end of the store's threads")
    assert rank.memory.committed_bytes == 0 and rank.answers.empty()


def test_an_answer_waits_for_the_page_under_way_and_a_page_read_too_late_is_not_sent(store, new_group, monkeypatch):
    (rank,), read, events = new_group(store.url), files.read, []
    rank.compute()

    def read_slowly(transfers):
        (ticket,) = rank.mirror._store._unanswered
        ticket.deadline = 0
        closer.start()
        closer.join(0.1)
        read(transfers)
        events.append("read")

    closer = threading.Thread(target=lambda: (rank.mirror.close(), events.append("closed")))
    monkeypatch.setattr(files, "read", read_slowly)
    monkeypatch.setattr(store_connection, "_BATCH_BYTES", 1)
    rank.begin(WRITE)
    wait_for(lambda: len(events) == 2 and threads_have_ended(), "the end of the store's threads")
    assert events == ["read", "closed"] and store.client.dbsize() == 0


def test_a_job_of_another_epoch_is_dropped(store, new_group):
    (rank,) = new_group(store.url)
    rank.compute()
    rank.begin(WRITE, epoch=pb.Epoch(run_id="run", number=2))
    # This would be answered after that write.
    assert do([rank], DROP) == ALL and rank.answers.empty()


@pytest.fixture
def logged(monkeypatch):
    monkeypatch.setattr(client, "log", logger := CapturingLogger())
    return logger.calls


def test_an_outage_is_logged_once_and_the_store_is_used_again_afterwards(store, new_group, logged):
    write_all(group := new_group(store.url))
    store.kill()
    store.start()
    # A connection that broke while it was idle costs no job.
    assert do(group, WRITE) == ALL and not logged
    store.kill()
    try:
        for kind in (LOOK, FETCH, WRITE) * 5:
            result = group[0].do(kind)
            assert list(result.done) == NONE and "refused" in result.error
    finally:
        store.start()
    wait_for(lambda: not group[0].do(WRITE).error, "the store's return")
    assert do(group, FETCH) == ALL
    assert [line.method_name for line in logged] == ["warning", "info"]


def test_a_silent_store_counts_as_down(store, new_group, monkeypatch):
    monkeypatch.setattr(store_connection, "SILENCE_S", 0.05)
    store.freeze()
    try:
        assert "silent" in new_group(store.url)[0].do(LOOK).error
    finally:
        store.thaw()


def test_a_full_store_is_still_read(store, new_group, logged):
    write_all(group := new_group(store.url))
    store.client.config_set("maxmemory", 1)
    try:
        assert all("full" in group[0].do(WRITE, True).error for _ in range(3))
        assert do(group, FETCH) == ALL and len(logged) == 1
    finally:
        store.client.config_set("maxmemory", 0)


def test_a_password_is_used_and_never_shown(new_group, logged):
    with Valkey("--requirepass", "right/one") as valkey:
        write_all(new_group(f"redis://:right%2Fone@127.0.0.1:{valkey.port}/2"))
        error = new_group(f"redis://:wrong-one@127.0.0.1:{valkey.port}")[0].do(LOOK).error
    assert "password" in error and logged and "-one" not in error + str(logged)


def test_tls_is_used_and_the_certificate_is_checked(new_group, tmp_path):
    authority, port, ours = trustme.CA(), reserve_port(), tmp_path / "ours"
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(ours)
    with Valkey("--tls-port", port, "--tls-cert-file", ours, "--tls-key-file", ours, "--tls-auth-clients", "no"):
        write_all(group := new_group(f"rediss://127.0.0.1:{port}?ssl_ca_certs={tmp_path}/ca"))
        assert do(group, FETCH) == ALL
        assert "CERTIFICATE_VERIFY_FAILED" in new_group(f"rediss://127.0.0.1:{port}")[0].do(LOOK).error


@pytest.mark.parametrize(
    "reply",
    [b"*4000000000\r\n", b"$4000000000\r\n", b"%9\r\n", b"HTTP/1.1 400\r\n", b"+" * 5000, b"-ERR AUTH hunter2\r\n"],
    ids=["array", "string", "map", "http", "line", "echo"],
)
def test_a_server_that_is_no_store_only_fails_the_job(new_group, logged, reply):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (rank,) = new_group(f"redis://:hunter2@127.0.0.1:{listener.getsockname()[1]}")
        rank.begin(FETCH)
        with listener.accept()[0] as peer:
            peer.sendall(reply)
            result = rank.answers.get(timeout=120).store_result
    assert list(result.done) == NONE and result.error and "in time" not in result.error
    assert "hunter2" not in result.error + str(logged)
