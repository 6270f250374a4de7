"""Where vLLM has these."""

from phalanx.offline.params import GuidedDecodingParams, RequestOutputKind, SamplingParams, StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
