"""The contracts and the derived classes agree with the one declaration of each sampling field."""

import dataclasses
import typing
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor as Proto

from phalanx.formats.sampling_options import OPTIONS, SamplingOptions
from phalanx.formats.step_columns import COLUMNS, ROW_SLICES, pack_row
from phalanx.offline.params import SamplingParams
from phalanx.protos import inference_pb2, shard_pb2
from phalanx.scheduler.api.grpc.messages import read_sampling
from phalanx.scheduler.api.http.openai.requests import CompletionRequest
from phalanx.scheduler.sampling import Sampling

MESSAGE = inference_pb2.SamplingParams.DESCRIPTOR
WIRE = {
    int: ({Proto.TYPE_INT32, Proto.TYPE_INT64}, 2),
    float: ({Proto.TYPE_FLOAT}, 0.5),
    bool: ({Proto.TYPE_BOOL}, True),
    str: ({Proto.TYPE_STRING}, "a"),
    Sequence[str]: ({Proto.TYPE_STRING}, ["a"]),
    Collection[int]: ({Proto.TYPE_INT32}, [2]),
    Mapping[int, float]: ({Proto.TYPE_MESSAGE}, {2: 0.5}),
}
"""For each declared type, the proto's types and a value."""


def wire(option):
    return WIRE[option.kind.__origin__ if typing.get_origin(option.kind) is typing.Annotated else option.kind]


def test_the_proto_has_the_declared_fields_and_no_others():
    constraints = {field.name for field in MESSAGE.oneofs_by_name["constraint"].fields}
    assert set(MESSAGE.fields_by_name) - constraints - {"model_defaults"} == OPTIONS.keys()


@pytest.mark.parametrize("name", OPTIONS)
def test_the_proto_has_the_declared_type_and_can_send_zero(name):
    option, field = OPTIONS[name], MESSAGE.fields_by_name[name]
    assert field.type in wire(option)[0]
    # Without `optional`, a zero is not sent, and the scheduler would use the default.
    assert field.has_presence == (option.default is None or bool(option.default))


@pytest.mark.parametrize("name", OPTIONS)
def test_every_api_delivers_the_field(name):
    given = {name: not OPTIONS[name].default if OPTIONS[name].kind is bool else wire(OPTIONS[name])[1]}
    delivered = [
        Sampling(**read_sampling(inference_pb2.SamplingParams(**given))),
        Sampling(**CompletionRequest(prompt="a", **given).sampling()),
    ]
    if name not in ("cache_salt", "priority"):
        delivered.append(SamplingParams(**given).checked())
    for sampling in delivered:
        value = getattr(sampling, name)
        assert (list(value) if isinstance(value, tuple) else value) == given[name] != OPTIONS[name].default


def test_sampling_params_has_the_defaults_of_vllm():
    defaults = dataclasses.asdict(SamplingParams())
    expected = {"max_tokens": 16, "temperature": 1.0, "top_k": 0, "seed": None, "stop": [], "logit_bias": None}
    assert repr({name: defaults[name] for name in expected}) == repr(expected)


def test_rows_slice_into_the_columns_of_a_step():
    hot = SamplingOptions(temperature=1e300, top_k=-1, top_p=0.5, logprobs=3)
    greedy = SamplingOptions(temperature=1e-6, top_k=2**40, min_p=0.25)
    rows = memoryview(pack_row(hot, 2**63) + pack_row(greedy, -1))
    step = shard_pb2.StepRequest(**{name: rows.cast(code)[part].tobytes() for name, code, part in ROW_SLICES})
    found = {column.name: np.frombuffer(getattr(step, column.name), column.dtype).tolist() for column in COLUMNS}
    expected = {
        "temperatures": [float(np.float32(1e30)), 0],
        "top_ks": [0, 2**31 - 1],
        "top_ps": [0.5, 1],
        "min_ps": [0, 0.25],
        "logprobs": [3, -1],
        "seeds": [-(2**63), -1],
    }
    assert {name: found[name] for name in expected} == expected
