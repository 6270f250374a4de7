"""Which results of an earlier run a later one carries on from."""

import functools

import pytest

from phalanx.errors import ConfigError
from phalanx.offline.batches.http_transport import HttpResult
from phalanx.offline.files import batch_file, prompt_results
from phalanx.offline.files.results_file import open_results
from phalanx.protos import inference_pb2 as pb


def prompts(models=("", "")):
    entries = [(n, {"prompt": "a", "model": model}) for n, model in enumerate(models, 1)]
    records = prompt_results.PromptResults(entries, {"model": "m"})
    return prompt_results.START, records, lambda ours: pb.GenerateResponse(usage={"prompt_tokens": 1}, weights_id=ours)


def batch(models=("", "")):
    bodies = enumerate(({"prompt": "a", "model": model} for model in models), 1)
    lines = [(n, {"custom_id": str(n), "url": "/v1/completions", "body": body}) for n, body in bodies]
    return (
        batch_file.START,
        batch_file.BatchFile(lines, "m"),
        lambda ours: HttpResult(200, "", {"system_fingerprint": ours}),
    )


def run(kind, path, index, weights_id):
    start, records, outcome = kind()
    with open_results(str(path), start, records.identify) as results:
        results.add(index, records.record(index, outcome(weights_id)))
        return results.kept


@pytest.mark.parametrize("kind", [prompts, batch])
def test_other_weights_under_the_same_name_are_refused(tmp_path, kind):
    run(kind, path := tmp_path / "results", 0, "a" * 32)
    before = path.read_bytes()
    with pytest.raises(ConfigError, match=f"made with the weights {'a' * 32}, and the server has {'b' * 32}"):
        run(kind, path, 1, "b" * 32)
    assert path.read_bytes() == before
    assert run(kind, path, 1, "a" * 32) == {0}


@pytest.mark.parametrize("kind", [prompts, batch])
def test_lines_may_name_other_adapters_but_no_adapter_or_base_may_change(tmp_path, kind):
    kind, base = functools.partial(kind, ("x", "y", "x")), "a" * 32
    run(kind, path := tmp_path / "results", 0, f"{base}+1")
    for index, other in ((1, f"{'b' * 32}+2"), (2, f"{base}+2"), (2, base)):
        with pytest.raises(ConfigError, match="made with the weights"):
            run(kind, path, index, other)
    assert run(kind, path, 1, f"{base}+2") == {0}
    assert run(kind, path, 2, f"{base}+1") == {0, 1}


@pytest.mark.parametrize("kind", [prompts, batch])
def test_results_with_an_earlier_releases_short_id_are_kept(tmp_path, kind):
    run(kind, path := tmp_path / "results", 0, "a" * 16)
    assert run(kind, path, 1, "b" * 32) == {0}
    assert len(path.read_text().splitlines()) == 2
