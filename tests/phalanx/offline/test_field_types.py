"""A value of the wrong type, in a file of prompts or in SamplingParams."""

import dataclasses

import numpy as np
import pytest

from phalanx.client.messages import generate_request
from phalanx.errors import InvalidRequestError
from phalanx.offline.files.prompt_entry import make_request
from phalanx.offline.params import SamplingParams, StructuredOutputsParams
from phalanx.protos import inference_pb2 as pb

HELLO = [{"role": "user", "content": "Hi"}]
FIELDS = [*pb.SamplingParams.DESCRIPTOR.fields_by_name, *pb.ChatOptions.DESCRIPTOR.fields_by_name]
OTHER_NAMES = ["add_special_tokens", "max_completion_tokens", "chat_template_kwargs", "guided_choice", "top_logprobs"]


@pytest.mark.parametrize("name", [*FIELDS, *OTHER_NAMES, "structured_outputs", "sampling_params"])
def test_every_field_of_a_file_says_what_it_takes(name):
    fields = {"sampling": {name: [[3]]}} if name == "priority" else {name: [[3]]}
    with pytest.raises(InvalidRequestError, match=rf"^{name} is \[\[3\]\]; it must be \w"):
        make_request({"messages": HELLO, **fields}, {}, chat=False)


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(SamplingParams)])
def test_every_field_of_sampling_params_says_what_it_takes(name):
    with pytest.raises(ValueError, match=rf"^{name} is \[\[3\]\]; it must be \w"):
        SamplingParams(**{name: [[3]]})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_tokens": "3"}, "max_tokens is the string '3'; it must be an integer"),
        ({"max_tokens": 2.5}, "max_tokens is 2.5; it must be an integer"),
        ({"max_tokens": True}, "max_tokens is True; it must be an integer"),
        ({"top_k": 2**31}, "top_k is 2147483648; it must be an integer of at most 32 bits"),
        ({"seed": 2**63}, "it must be a signed 64-bit integer"),
        ({"temperature": "0"}, "temperature is the string '0'; it must be a number"),
        ({"temperature": 10**400}, "it must be a number"),
        ({"ignore_eos": "false"}, "it must be true or false"),
        ({"stop": {"a": 1}}, "it must be a string or a list of strings"),
        ({"stop": 0}, "it must be a string or a list of strings"),
        ({"stop_token_ids": ""}, "it must be a list of token ids"),
        ({"logit_bias": {"the": 1}}, "it must be a map from token ids to numbers"),
    ],
)
def test_near_misses(fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        make_request({"prompt": "a", **fields}, {}, chat=False)
    with pytest.raises(ValueError, match=message):
        SamplingParams(**fields)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"prompt_token_ids": "1 2"}, "prompt_token_ids is the string '1 2'; it must be a list of token ids"),
        ({"prompt": [1, 2.5]}, "it must be a list of token ids"),
        ({"messages": [1, 2]}, "it must be a list of objects"),
        ({"messages": [*HELLO, {"role": 1}]}, r"messages\[1\].role is 1; it must be a string"),
        ({"messages": HELLO, "tools": [{"function": {"name": 1}}]}, r"tools\[0\].function.name is 1"),
        ({"prompt": "a", "structured_outputs": {"json": 3}}, "json is 3; it must be an object"),
    ],
)
def test_prompts_and_nested_fields(entry, message):
    with pytest.raises(InvalidRequestError, match=message):
        make_request(entry, {}, chat=False)


def test_a_string_is_not_a_choice_of_its_letters():
    with pytest.raises(ValueError, match="choice is the string 'yes'; it must be a list of strings"):
        StructuredOutputsParams(choice="yes")


def test_numpy_and_other_collections_pass():
    given = SamplingParams(max_tokens=np.int64(3), top_p=np.float32(0.5), stop=("a",), stop_token_ids=range(2))
    plain = SamplingParams(max_tokens=3, top_p=0.5, stop="a", stop_token_ids=[0, 1])
    assert generate_request("a", "", given.options()) == generate_request("a", "", plain.options())
