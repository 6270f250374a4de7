import asyncio
import socket

from phalanx.host.frames import FrameSocket


def test_frames_of_any_size_arrive_in_order_before_the_end_is_known():
    async def talk():
        payloads, received = [b"early", b"", bytes(range(256)) * 10_000, b"last"], asyncio.Queue()
        sender, receiver = FrameSocket(print), FrameSocket(received.put_nowait)
        sender.send(0, payloads[0])
        for end, wire in zip((sender, receiver), socket.socketpair(), strict=True):
            await end.connect(wire)
        for kind, payload in enumerate(payloads[1:], 1):
            sender.send(kind, payload)
        assert [(await received.get())[::2] for _ in payloads] == list(enumerate(payloads))
        assert not receiver.closed.is_set()
        sender.abort()
        await receiver.closed.wait()
        # A peer that has gone is no error for the side that still writes.
        receiver.send(0, b"lost")
        assert received.empty()

    asyncio.run(asyncio.wait_for(talk(), 120))
