"""Sets of descriptors, as their holders keep them. A pipe stands in for weights: its reader sees the last close."""

import asyncio
import contextlib
import os
import resource
import secrets
import select
import signal
import subprocess
import sys
import threading

import pytest

from phalanx.host import held_weights
from phalanx.host.handover import Handover
from phalanx.host.held_weights import WeightsHolder, commit, drop, fetch, keep_only

HOLDER = """
import asyncio, sys
from phalanx.host.held_weights import WeightsHolder
async def main():
    holder = WeightsHolder()
    task = asyncio.create_task(holder.hold(bytes.fromhex(sys.argv[1]), 3))
    await holder.is_settled.wait()
    print(flush=True)
    await task
asyncio.run(main())
"""


@contextlib.contextmanager
def holding(key, ranks=3):
    """A holder on a thread. Yields a function that moves it to another key."""
    loop, holder, tasks = asyncio.new_event_loop(), WeightsHolder(), []

    async def move(key):
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if key:
            tasks.append(asyncio.create_task(holder.hold(key, ranks)))
            await holder.is_settled.wait()

    def move_to(key):
        asyncio.run_coroutine_threadsafe(move(key), loop).result(60)

    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        move_to(key)
        yield move_to
    finally:
        move_to(b"")
        holder.let_go()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
def key():
    return secrets.token_bytes(16)


@pytest.fixture
def committed():
    """Commits a pipe's writing end, and returns a function that tells whether that has been freed."""
    with contextlib.ExitStack() as cleanup:

        def commit_pipe(key, rank, name):
            reader, writer = os.pipe()
            cleanup.callback(os.close, reader)
            commit(key, rank, name, [writer])
            os.close(writer)
            return lambda wait_s=60: bool(select.select([reader], [], [], wait_s)[0])

        yield commit_pipe


def is_held(key, rank, name):
    for fd in (fds := fetch(key, rank, name)) or ():
        os.close(fd)
    return fds is not None


def test_a_set_of_hundreds_comes_back_in_order_and_only_by_its_key_rank_and_name(key):
    fds = [os.memfd_create("chunk") for _ in range(300)]
    with holding(key):
        commit(key, 1, "a", fds)
        for _ in range(2):
            found = fetch(key, 1, "a")
            assert [os.fstat(fd).st_ino for fd in found] == [os.fstat(fd).st_ino for fd in fds]
            assert not any(map(os.get_inheritable, found))
            list(map(os.close, found))
        assert [fetch(key, 1, "b"), fetch(key, 0, "a"), fetch(key, 3, "a"), fetch(b"another", 1, "a")] == [None] * 4
    list(map(os.close, fds))


def test_a_commit_says_why_it_cannot_be_held(key, monkeypatch):
    drop(key, 0)
    with pytest.raises(OSError, match="no service"):
        commit(key, 0, "a", [0])
    with holding(key):
        monkeypatch.setattr(resource, "getrlimit", lambda _: (500, 500))
        with pytest.raises(OSError, match="limit of 600 open files"):
            commit(key, 0, "a", [0] * 100)


def test_a_frozen_holder_keeps_no_stale_set_and_the_last_to_die_frees_all(key, committed):
    with contextlib.ExitStack() as cleanup:
        with holding(key):
            replaced, dropped, surplus = (committed(key, rank, "old") for rank in range(3))
            late = cleanup.enter_context(
                subprocess.Popen([sys.executable, "-P", "-c", HOLDER, key.hex()], stdout=subprocess.PIPE)
            )
            cleanup.callback(late.kill)
            assert late.stdout.readline()
            late.send_signal(signal.SIGSTOP)
            keep_only(key, [0, 1])
            assert surplus() and not replaced(0) and not dropped(0)
            drop(key, 1)
            latest = committed(key, 0, "new")
            assert replaced() and dropped()
        late.send_signal(signal.SIGCONT)
        assert [is_held(key, 0, "new"), is_held(key, 0, "old"), is_held(key, 1, "old")] == [True, False, False]
        assert not latest(0)
    assert latest()


def test_sets_follow_a_holder_to_a_new_key_and_disturb_neither_run(key, committed):
    new_key = secrets.token_bytes(16)
    with holding(key), holding(key) as move_to, holding(new_key):
        freed = [committed(key, 0, "old"), committed(key, 1, "old"), committed(new_key, 1, "new")]
        move_to(new_key)
        assert is_held(new_key, 0, "old") and is_held(new_key, 1, "new")
        drop(new_key, 0)
        assert is_held(key, 0, "old") and is_held(key, 1, "old")
    assert all(is_freed() for is_freed in freed)


def test_a_gpu_that_changes_its_rank_is_cleared(key, committed):
    with holding(key):
        freed = [committed(key, rank, f"GPU-{gpu}/name") for rank, gpu in enumerate((2, 1, 10))]
        drop(key, 0, "GPU-1")
        assert freed[0]() and freed[1]() and not freed[2](0)


def test_the_key_is_not_enough_for_another_user(key, monkeypatch):
    ours = held_weights._handover(key)
    expects_another = Handover(ours.subject, key, os.geteuid() + 1)
    with holding(key), pytest.raises(PermissionError):
        expects_another.ask()
    monkeypatch.setattr(held_weights, "_handover", lambda _: expects_another)
    with holding(key), pytest.raises(OSError):
        ours.ask()
