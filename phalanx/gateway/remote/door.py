"""The door of a gateway's frontend. It leads to the replicas that have one version of a model."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from phalanx.formats.peft import Adapter
from phalanx.gateway.remote.streams import Handover, RemoteCompletion, RemotePrompt
from phalanx.gateway.routing.events import Flight, ModelVersion
from phalanx.protos import MAX_BLOCKS
from phalanx.protos import fleet_pb2 as pb
from phalanx.scheduler.api.fleet.model_text import ModelText
from phalanx.scheduler.api.fleet.submits import write_parcels
from phalanx.scheduler.group.device_limits import DeviceLimits
from phalanx.scheduler.group.placement import Placement
from phalanx.scheduler.request import Request
from phalanx.scheduler.runtime.door import Lease, Listener, MaskTerms, Parcel, Served


class Carrier(Protocol):
    def dispatch(self, prompt: RemotePrompt) -> None:
        """Has it run by a replica with the same names, weights and adapter, or fails it."""

    def cancel(self, completion: RemoteCompletion) -> None: ...


def routed_version(identity: pb.Identity) -> ModelVersion:
    """The text settings are left out. The gateway applies those, so a stream can go on where only they differ."""
    return ModelVersion(tuple(identity.served_names), identity.weights_id)


class _KeptByLinks(NamedTuple):
    """A lease with nothing to do: the links keep a version's weights for as long as the version has calls."""

    weights_id: str

    def release(self) -> None:
        pass


class RemoteDoor:
    def __init__(
        self, text: ModelText, identity: pb.Identity, carrier: Carrier, proof_of: Callable[[str], bytes]
    ) -> None:
        self.ready = False
        self.text = text
        self.named_adapters: Mapping[str, Adapter] = {}
        self._identity, self._carrier, self._proof_of = identity, carrier, proof_of
        self._unsent: dict[Request, Listener] = {}
        self._sent: dict[Request, RemoteCompletion] = {}
        self.fit([identity])

    def fit(self, replicas: Sequence[pb.Identity]) -> None:
        """A request may move to any of these replicas, so it must fit the shortest context."""
        limits = DeviceLimits(max_step_tokens=0, max_seqs=sum(each.max_seqs for each in replicas), abort_timeout_s=0)
        placement = Placement(
            self._identity.device,
            self._identity.dtype,
            reference_kernels=False,
            limits=limits,
            positions=min(each.max_model_len for each in replicas),
            num_blocks=MAX_BLOCKS,
            weights_id=self._identity.weights_id,
        )
        self._served = Served(self.text.model, placement, self.text.tokenizer)

    def served(self) -> Served:
        return self._served

    def hold_weights(self, weights_id: str = "") -> Lease:
        return _KeptByLinks(self._identity.weights_id)

    def adapters(self) -> Mapping[str, Adapter]:
        return self.named_adapters

    def pack(self, firsts: Sequence[Request], terms: MaskTerms) -> list[Parcel]:
        proof = self._proof_of(firsts[0].shared.tenant)
        return write_parcels(firsts, terms, self.text.flags, self._identity.weights_id, self._digest(firsts[0]), proof)

    def submit(self, request: Request, listener: Listener) -> None:
        self._unsent[request] = listener

    async def send(self, requests: Sequence[Request], parcels: Sequence[Parcel]) -> None:
        handover, n = Handover(len(parcels)), len(requests) // len(parcels)
        version = routed_version(self._identity)._replace(adapter=self._digest(requests[0]))
        flights = [Flight(first, version, n, len(first.resumed)) for first in requests[::n]]
        prompts = [RemotePrompt(flight, parcel, handover) for flight, parcel in zip(flights, parcels, strict=True)]
        for index, request in enumerate(requests):
            prompt, listener = prompts[index // n], self._unsent.pop(request)
            self._sent[request] = completion = RemoteCompletion(request, listener, array("i", request.resumed), prompt)
            prompt.completions.append(completion)
        for prompt in prompts:
            # A refusal of one prompt cancels the rest.
            if prompt.completions:
                self._carrier.dispatch(prompt)
        await handover.wait()

    def cancel(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if not self._unsent.pop(request, None):
                self._carrier.cancel(self._sent.pop(request))

    def _digest(self, request: Request) -> str:
        """Every replica of the model has the adapter that came with the model, so that one needs no name."""
        own = self.text.model.adapter
        return request.adapter.digest if request.adapter and not (own and own.digest == request.adapter.digest) else ""
