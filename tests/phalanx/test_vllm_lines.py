"""Command lines and scripts that were written for vLLM."""

import argparse
import dataclasses
import json
import shlex
from types import SimpleNamespace

import numpy as np
import pytest

from phalanx import LLM, EngineArgs
from phalanx.cli import Parser, serve
from phalanx.engine.arg_utils import EngineArgs as EngineArgsAtVllmsPath
from phalanx.errors import ConfigError
from phalanx.host.flags import flag_fields, flag_name
from phalanx.inputs import TextPrompt
from phalanx.offline.settings import make_config
from phalanx.outputs import RequestOutput
from phalanx.sampling_params import RequestOutputKind, SamplingParams
from phalanx.scheduler.config import Config
from phalanx.scheduler.vllm_flags import OTHER_NAMES, RULES
from phalanx.utils.argparse_utils import FlexibleArgumentParser
from tests.commands import phalanx, serving
from tests.models import REAL, real_folder


def config(line):
    serve.add_arguments(parser := Parser(prog="phalanx serve", allow_abbrev=False))
    return SimpleNamespace(**Config.of(**serve.read_settings(parser.parse_args(shlex.split(line)))).flat())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "m --max_model_len 32k --kv-cache-memory-bytes=4G",
            {"max_model_len": 32_000, "kv_cache_memory_bytes": 4 << 30},
        ),
        ("m --max-model-len 1.5K --kv-cache-memory 2GB", {"max_model_len": 1536, "kv_cache_memory_bytes": 2 * 10**9}),
        ("m --max-model-len -1", {"max_model_len": None}),
        ("--max-model-len=auto --enforce_eager m", {"max_model_len": None, "enforce_eager": True}),
        ("m -tp=2 --enable-prefix-caching false --seed 0", {"tensor_parallel_size": 2, "enable_prefix_caching": False}),
        (
            "m --no_enable_prefix_caching --served-model-name a b",
            {"enable_prefix_caching": False, "served_model_name": ("a", "b")},
        ),
        (
            "m --limit-mm-per-prompt.image 3 --limit-mm-per-prompt.video=0",
            {"limit_mm_per_prompt": '{"image": 3, "video": 0}'},
        ),
        ("m --kv_cache_dtype fp8", {"kv_cache_dtype": "fp8", "ignored_flags": ()}),
        ("--served-model-name a -cc.level 3 m", {"served_model_name": ("a",)}),
        ("--enforce-eager no m --chat-template -{{a}}", {"enforce_eager": False, "chat_template": "-{{a}}"}),
        ("m --chat-template '-{{ a_b }}' --api-key=-a_b", {"chat_template": "-{{ a_b }}", "api_key": ("-a_b",)}),
        (
            "--disable-log-stats m --block-size 16 --swap-space 4 --kv-cache-dtype auto -pp 1 --task generate "
            "--grpc -O3",
            {
                "ignored_flags": (
                    "--disable-log-stats",
                    "--block-size",
                    "--swap-space",
                    "--pipeline-parallel-size",
                    "--grpc",
                    "--compilation-config",
                )
            },
        ),
        (
            "m --no-enable-lora --load_format mistral --no-enable-chunked-prefill --cuda-graph-sizes 1 2 -cc.a 3",
            {"load_format": "auto", "enable_chunked_prefill": True},
        ),
    ],
)
def test_flags_are_read_as_vllm_reads_them(line, expected):
    found = vars(config(line))
    assert {name: found[name] for name in ("model", *expected)} == {"model": "m", **expected}


def test_all_that_is_lacking_is_refused_at_once_with_what_to_do():
    with pytest.raises(ConfigError) as raised:
        config("m --enable-prompt-adapter --cpu_offload_gb 8 -dpl 4 --uds here --block-size 16")
    for said in (
        "--enable-prompt-adapter is not supported: the only adapters",
        "--cpu-offload-gb 8 is",
        "`phalanx gateway`",
        "--uds here",
    ):
        assert said in str(raised.value)


def test_a_16_bit_cache_ignores_its_type_and_calculated_scales_and_an_fp8_cache_refuses_those(monkeypatch):
    monkeypatch.setenv("PHALANX_KV_CACHE_DTYPE", "fp8")
    found = config("m --dtype bfloat16 --kv-cache-dtype float16 --calculate-kv-scales")
    assert found.kv_cache_dtype == "auto"
    assert sorted(found.ignored_flags) == ["--calculate-kv-scales", "--kv-cache-dtype float16"]
    assert config("m --no-calculate-kv-scales").kv_cache_dtype == "fp8"
    with pytest.raises(ConfigError, match="--calculate-kv-scales is not supported with an FP8 cache"):
        config("m --calculate-kv-scales")

    keywords = {"model": "m", "kv_cache_dtype": "float16", "calculate_kv_scales": True}
    assert make_config(keywords).server.ignored_flags == ("kv_cache_dtype", "calculate_kv_scales")
    assert make_config(keywords | {"kv_cache_dtype": "fp8", "calculate_kv_scales": False}).fp8_cache
    with pytest.raises(ValueError, match="not supported with an FP8 cache"):
        make_config(keywords | {"kv_cache_dtype": "fp8"})


def test_a_switch_takes_only_true_or_false():
    with pytest.raises(ConfigError, match="--enforce-eager is 'flase'; it must be true or false"):
        config("m --enforce-eager=flase")


@pytest.mark.parametrize(
    "words",
    ["--no-port 5", "--no_port=5", "--no-api-key a", "--no-block-size 16", "--no-kv-cache-memory 1", "--no-seed"],
)
def test_a_flag_that_takes_a_value_cannot_be_negated(words):
    with pytest.raises(ConfigError, match=r"There is no flag --no-.* takes a value"):
        config(f"m {words}")


def test_no_flag_is_both_ours_and_in_the_table():
    ours = {flag_name(field)[2:].replace("-", "_") for field in flag_fields(Config)}
    assert not ours & {*RULES, *OTHER_NAMES} and ours.issuperset(OTHER_NAMES.values())


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        (("serve", "m", "--max-modle-len", 9), "--max-model-len"),
        (("serve", "m", "--blok_size=9"), "--block-size"),
        (("generate", "a", "--max-token", 9), "--max-tokens"),
    ],
)
def test_a_typo_gets_a_suggestion(words, meant):
    result = phalanx(*words)
    assert (result.returncode, f"did you mean {meant}?" in result.stderr) == (2, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_the_command_line(tmp_path, encoding):
    text = """# A comment
model: from-file
port: 9000
max_model_len: 32k
tensor-parallel-size: 4
enforce-eager: true
enable-prefix-caching: false
trust-remote-code: yes
served-model-name: [a, b]
allowed-origins: ["*"]
uvicorn-log-level: info
revision:
override-generation-config: {temperature: 0.5}
"""
    (path := tmp_path / "a.yaml").write_text(text, encoding, newline="\r\n")
    found = config(f"--config {path}")
    assert (found.model, found.port, found.max_model_len, found.served_model_name) == (
        "from-file",
        9000,
        32_000,
        ("a", "b"),
    )
    assert (found.enforce_eager, found.enable_prefix_caching, found.trust_remote_code) == (True, False, True)
    assert (json.loads(found.override_generation_config), found.ignored_flags) == (
        {"temperature": 0.5},
        ("--uvicorn-log-level",),
    )
    found = config(f"m --port 1 --config={path} -tp 2 --served-model-name c --no-enforce-eager")
    assert (found.model, found.port, found.tensor_parallel_size) == ("m", 1, 2)
    assert (found.served_model_name, found.enforce_eager) == (("c",), False)


@pytest.mark.parametrize(
    ("text", "said"), [("a: [", "is not YAML, on line 1"), ("- a", "as in `port: 8000`"), (None, "No such file")]
)
def test_a_bad_config_file_is_refused_by_cause(tmp_path, text, said):
    if text:
        (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError, match=said):
        config(f"m --config {tmp_path / 'a.yaml'}")


def test_llm_has_the_same_table():
    made = make_config({"model": "m", "swap_space": 4, "task": "generate", "max_model_len": "4K"})
    assert made.batch.max_model_len == 4096
    with pytest.raises(ValueError, match="pipeline_parallel_size=2: use tensor_parallel_size"):
        make_config({"model": "m", "pipeline_parallel_size": 2})
    with pytest.raises(ValueError, match=r"did you mean swap_space\?"):
        make_config({"model": "m", "swap_spac": 2})
    with pytest.raises(TypeError, match=r"did you mean max_model_len\?"):
        EngineArgs(max_model_length=2)


def test_llm_takes_numpy_numbers_as_plain_ones():
    given = {"max_num_seqs": np.int64(3), "gpu_memory_utilization": np.float32(0.5), "step_timeout_s": np.int32(7)}
    found = make_config({"model": "m", **given}).flat()
    assert json.dumps([found[name] for name in given]) == "[3, 0.5, 7.0]"


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("max_num_seqs", "3", "int"),
        ("standby", 1.5, "int"),
        ("step_timeout_s", "3", "float"),
        ("enforce_eager", 1, "bool"),
        ("revision", 3, "str"),
    ],
)
def test_llm_refuses_a_keyword_of_the_wrong_type(name, value, kind):
    with pytest.raises(ValueError, match=f"^{name} is {value!r}; it must be of type {kind}"):
        make_config({"model": "m", name: value})


def test_a_script_in_the_shape_of_vllms_examples(tiny):
    EngineArgsAtVllmsPath.add_cli_args(parser := FlexibleArgumentParser())
    parser.set_defaults(model=str(tiny))
    arguments = parser.parse_args(["--max_model_len", "1k", "--block-size", "16", "--device", "cpu"])
    assert dataclasses.asdict(EngineArgs.from_cli_args(arguments)) == vars(arguments)
    assert isinstance(parser, argparse.ArgumentParser)
    with LLM(**vars(arguments)) as llm:
        (a,) = llm.get_tokenizer().encode("a")
        params = SamplingParams(allowed_token_ids=[a], max_tokens=3, output_kind=RequestOutputKind.FINAL_ONLY)
        results = [llm.generate(TextPrompt(prompt="b" * 20, cache_salt=salt), params)[0] for salt in "xyx"]
    assert all(isinstance(result, RequestOutput) and result.outputs[0].text == "aaa" for result in results)
    assert [result.num_cached_tokens for result in results] == [0, 0, 16]


def test_a_server_starts_from_the_download_dir_with_overrides_and_one_line_for_what_it_ignores(tmp_path, monkeypatch):
    cache = real_folder().parents[2]
    for name, value in {"HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 1}.items():
        monkeypatch.setenv(name, str(value))
    yarn = '{"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 8192}'
    with serving(REAL, "--download-dir", cache, "--rope-scaling", yarn, "--swap-space", 4, "--grpc") as server:
        with server.client() as client:
            assert client.model_info().max_model_len == 16_384
        assert [line["flags"] for line in server.log() if "no effect" in line["event"]] == ["--swap-space --grpc"]
