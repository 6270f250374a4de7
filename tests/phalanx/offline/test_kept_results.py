"""Which results of an earlier run a later one carries on from."""

import pytest

from phalanx.errors import ConfigError
from phalanx.offline.batches.http_transport import HttpResult
from phalanx.offline.files import batch_file, prompt_results
from phalanx.offline.files.results_file import open_results
from phalanx.protos import inference_pb2 as pb


def prompts():
    records = prompt_results.PromptResults([(1, "a"), (2, "b")], {"model": "m"})
    return prompt_results.START, records, lambda ours: pb.GenerateResponse(usage={"prompt_tokens": 1}, weights_id=ours)


def batch():
    lines = [(n, {"custom_id": str(n), "url": "/v1/completions", "body": {"prompt": "a"}}) for n in (1, 2)]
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
def test_results_with_an_earlier_releases_short_id_are_kept(tmp_path, kind):
    run(kind, path := tmp_path / "results", 0, "a" * 16)
    assert run(kind, path, 1, "b" * 32) == {0}
    assert len(path.read_text().splitlines()) == 2
