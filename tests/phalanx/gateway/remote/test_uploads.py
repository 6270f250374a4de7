from phalanx.gateway.remote.uploads import PART_BYTES, Uploads
from phalanx.protos import fleet_pb2 as pb

LARGE = b"a" * PART_BYTES, b"b" * (2 * PART_BYTES + 1)


def drain(uploads):
    while uploads.has_news.is_set():
        yield uploads.take()


def test_a_large_prompt_holds_up_neither_a_small_one_nor_a_cancel():
    uploads = Uploads()
    uploads.submit(1, LARGE)
    first = uploads.take()
    uploads.submit(2, (b"sm", b"all"))
    uploads.cancel(7)
    rest = list(drain(uploads))
    assert (rest[0].submits, rest[0].cancelled) == ([b"small"], [7])
    assert b"".join(message.part for message in (first, *rest)) == b"".join(LARGE)
    assert [message.part_kind for message in (first, *rest)] == [pb.PART_KIND_MORE] * 3 + [pb.PART_KIND_LAST]


def test_what_is_withdrawn_is_never_finished():
    uploads = Uploads()
    for number in (1, 2, 3):
        uploads.submit(number, LARGE)
    uploads.take()
    uploads.submit(4, (b"small",))
    for number in (1, 2, 4):
        uploads.withdraw(number)
    abandoned, *rest = drain(uploads)
    assert abandoned == pb.LinkRequest(part_kind=pb.PART_KIND_ABANDONED)
    assert b"".join(message.part for message in rest) == b"".join(LARGE)
