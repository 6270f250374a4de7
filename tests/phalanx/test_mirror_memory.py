import asyncio
import os
import secrets
import socket
import threading

from phalanx.host import mirror_memory


async def fetched(key, timeout_s=20):
    """The memory's id and first bytes, which are then added to."""
    if not (memory := await asyncio.to_thread(mirror_memory.fetch, key, timeout_s)):
        return None
    found = os.pread(memory.files[3].fileno(), 9, 0)
    os.pwrite(memory.files[3].fileno(), found + b"x", 0)
    memory.close()
    return memory.id, found


async def stop(holder):
    holder.cancel()
    await asyncio.wait([holder])


def test_it_outlives_any_holder_and_goes_with_the_last(monkeypatch):
    holding, hand_out = asyncio.Semaphore(0), mirror_memory._hand_out
    monkeypatch.setattr(mirror_memory, "_hand_out", lambda *given: holding.release() or hand_out(*given))

    async def hold(key):
        holder = asyncio.create_task(mirror_memory.hold(key))
        await holding.acquire()
        return holder

    async def run(key):
        first, second = await hold(key), await hold(key)
        name, _ = await fetched(key)
        await stop(first)
        assert await fetched(key) == (name, b"x")
        await stop(second)
        assert await fetched(key, 0) is None
        third = await hold(key)
        other_name, contents = await fetched(key)
        assert other_name != name and contents == b""
        await stop(third)

    asyncio.run(run(secrets.token_bytes(16)))


def test_a_process_without_the_key_gets_nothing_and_holds_nobody_up():
    def guess(key):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
            stranger.connect(mirror_memory._handover(key).address)
            stranger.send(stranger.recv(64) * 3)
            return socket.recv_fds(stranger, 256, 20)[:2]

    async def run(key):
        holder = asyncio.create_task(mirror_memory.hold(key))
        assert await fetched(key)
        assert await asyncio.to_thread(guess, key) == (b"", [])
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as silent:
            silent.connect(mirror_memory._handover(key).address)
            assert await fetched(key)
        await stop(holder)

    asyncio.run(run(secrets.token_bytes(16)))


def test_memory_from_a_process_without_the_key_is_not_used():
    key = secrets.token_bytes(16)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as squatter:
        squatter.bind(mirror_memory._handover(key).address)
        squatter.listen()

        def offer():
            with squatter.accept()[0] as asker:
                asker.send(bytes(16))
                socket.send_fds(asker, [asker.recv(256)], [squatter.fileno()] * (1 + mirror_memory.FILES))

        (thread := threading.Thread(target=offer)).start()
        assert mirror_memory.fetch(key, 0) is None
        thread.join()
