"""What a replica has yet to tell one gateway."""

import asyncio
from collections.abc import Iterator, Sequence

from phalanx.protos import fleet_pb2 as pb
from phalanx.protos import shard_pb2

_SCORES_IN_A_MESSAGE = 2048
_VECTOR_BYTES_IN_A_MESSAGE = 1 << 20
_VECTORS_DISCOUNT = 16
"""One step can give more bytes of vectors than a slow gateway may leave unread of tokens."""
_TOKEN_BYTES, _DETAIL_BYTES = 12, 200
_UNHURRIED_S = 0.001


class Outbox:
    """All that gathers while a message is being written goes in the next one, so a step costs one message."""

    def __init__(self) -> None:
        self.has_news = asyncio.Event()
        self._message = pb.LinkResponse()
        self._timer: asyncio.TimerHandle | None = None
        self._numbers: list[int] = []
        self._token_ids: list[int] = []
        self._scores: list[tuple[int, Sequence[shard_pb2.Logprobs]]] = []
        self._vectors: list[tuple[int, bytes]] = []
        self._vector_bytes = 0

    @property
    def message(self) -> pb.LinkResponse:
        """The next message, to add to."""
        self.has_news.set()
        return self._message

    @property
    def unhurried(self) -> pb.LinkResponse:
        """The next message, for news of a new request. Writing that at once would hold up the request's first step."""
        self._timer = self._timer or asyncio.get_running_loop().call_later(_UNHURRIED_S, self.has_news.set)
        return self._message

    @property
    def size_bytes(self) -> int:
        """About. Scores are left out: they are sent in parts, and each call's are limited."""
        message = self._message
        details = _DETAIL_BYTES * (len(message.details) + len(message.failures))
        return _TOKEN_BYTES * len(self._numbers) + details + self._vector_bytes // _VECTORS_DISCOUNT

    def add_tokens(self, number: int, token_ids: Sequence[int]) -> None:
        if not self._numbers:
            self.has_news.set()
        self._numbers += [number] * len(token_ids)
        self._token_ids += token_ids

    def describe_token(self, logprobs: shard_pb2.Logprobs | None, finish_reason: str) -> None:
        """The token that was added last."""
        packed = None if logprobs is None else logprobs.SerializeToString()
        self._message.details.add(index=len(self._numbers) - 1, logprobs=packed, finish_reason=finish_reason)

    def add_scores(self, number: int, scores: Sequence[shard_pb2.Logprobs]) -> None:
        self._scores.append((number, scores))

    def add_vector(self, number: int, values: bytes) -> None:
        self.has_news.set()
        self._vectors.append((number, values))
        self._vector_bytes += len(values)

    def take(self) -> Iterator[pb.LinkResponse]:
        self.has_news.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None
        message, all_scores, vectors = self._message, self._scores, self._vectors
        self._vectors, self._vector_bytes = [], 0
        message.numbers.extend(self._numbers)
        message.token_ids.extend(self._token_ids)
        self._message, self._numbers, self._token_ids, self._scores = pb.LinkResponse(), [], [], []
        for number, scores in all_scores:
            for start in range(0, len(scores), _SCORES_IN_A_MESSAGE):
                packed = [score.SerializeToString() for score in scores[start : start + _SCORES_IN_A_MESSAGE]]
                yield pb.LinkResponse(scores=[pb.Scores(number=number, logprobs=packed)])
        size = 0
        for number, values in vectors:
            if (size := size + len(values)) > _VECTOR_BYTES_IN_A_MESSAGE:
                yield message
                message, size = pb.LinkResponse(), len(values)
            message.vectors.add(number=number, values=values)
        yield message
