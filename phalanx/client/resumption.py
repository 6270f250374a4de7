"""Carries a stream on with another server. No I/O."""

from phalanx.protos import as_int64
from phalanx.protos import inference_pb2 as pb


class Resumption:
    """Remembers what each completion has had. Once a stream has broken, they are finished one at a time."""

    def __init__(self, request: pb.GenerateRequest) -> None:
        self._request = request
        self._unfinished = {index: list(request.resume_token_ids) for index in range(request.sampling.n or 1)}
        self._first: pb.GenerateResponse | None = None
        self._only: int | None = None

    @property
    def is_done(self) -> bool:
        return not self._unfinished

    @property
    def call_is_done(self) -> bool:
        """Whether the last request has had all of its responses."""
        return self.is_done or (self._only is not None and self._only not in self._unfinished)

    def next_request(self) -> pb.GenerateRequest:
        if self._first is None:
            return self._request
        self._only, token_ids = next(iter(self._unfinished.items()))
        request = pb.GenerateRequest()
        request.CopyFrom(self._request)
        request.request_id, request.resume_token_ids[:] = self._first.request_id, token_ids
        request.sampling.n, request.weights_id = 1, self._first.weights_id
        request.sampling.seed = as_int64(self._first.seed - self._first.index + self._only)
        return request

    def take(self, response: pb.GenerateResponse) -> pb.GenerateResponse:
        if self._only is not None:
            response.index = self._only
        if self._first is None:
            self._first = pb.GenerateResponse(
                request_id=response.request_id, seed=response.seed, index=response.index, weights_id=response.weights_id
            )
        self._unfinished[response.index] += response.token_ids
        if response.finish_reason:
            del self._unfinished[response.index]
        return response
