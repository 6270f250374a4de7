"""lm-eval and guidellm, unchanged, against the real model. `.ci/run` shows how to install them."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.models import REAL, real_folder

pytestmark = pytest.mark.slow
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}


def find(program):
    """They need older versions of some of our packages, so CI gives them an environment of their own."""
    return shutil.which(program, path=f"{sys.prefix}/programs/bin") or shutil.which(program)


def needs(program):
    return pytest.mark.skipif(not find(program), reason=f"{program} is not installed")


@pytest.fixture(scope="module")
def url(shards):
    with shards.serving(REAL, 1, "--max-model-len", 512) as server:
        yield f"http://{server.address('http')}"
        assert server.complaints() == []


def run(folder, program, *arguments):
    command = find(program), *arguments
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache"), "PYTHONPATH": ""}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]


@needs("lm-eval")
def test_lm_eval_scores_and_generates(url, tmp_path):
    rows = [{"country": country, "capital": capital} for country, capital in CAPITALS.items()]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "doc_to_text": "Spain: Madrid\nEgypt: Cairo\n{{country}}:",
        "doc_to_target": "{{capital}}",
    }
    tasks = {
        "scored": {
            "output_type": "multiple_choice",
            "doc_to_choice": list(CAPITALS.values()),
            "metric_list": [{"metric": "acc"}],
        },
        "written": {
            "output_type": "generate_until",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
            "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **shared, **task}))
    model = f"model={REAL},base_url={url}/v1/completions,tokenizer={real_folder()},max_length=512"
    flags = "--tasks", ",".join(tasks), "--include_path", ".", "--batch_size", "4", "--output_path", "out"
    run(tmp_path, "lm-eval", "--model", "local-completions", "--model_args", model, *flags)
    (report,) = (tmp_path / "out").rglob("results*.json")
    results = json.loads(report.read_text())["results"]
    assert (results["scored"]["acc,none"], results["written"]["exact_match,none"]) == (1, 1)


@needs("guidellm")
@pytest.mark.parametrize("route", [pytest.param("/v1/completions", marks=pytest.mark.large), "/v1/chat/completions"])
def test_guidellm_measures_every_request(url, tmp_path, route):
    flags = {
        "--backend": f"kind=openai_http,target={url},request_format={route}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=6",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--tokenizer": f"kind=huggingface_auto,model={real_folder()}",
    }
    run(tmp_path, "guidellm", "run", *(word for pair in flags.items() for word in pair))
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    # On busy cores guidellm can write its report before it has counted its last answer.
    uncounted = benchmark["scheduler_state"]["processing_requests"]
    lengths = [request["output_tokens"] for request in requests["successful"]]
    assert (requests["errored"], lengths) == ([], [8] * (6 - min(uncounted, 1)))
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
