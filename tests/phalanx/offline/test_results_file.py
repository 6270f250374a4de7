"""The results file, stopped at every point. Leaving it does no clean-up, so that is the same as a kill."""

import itertools
import json
import os

import pytest

from phalanx.errors import ConfigError
from phalanx.offline.files.results_file import PENDING_SUFFIX, ForeignError, digest, open_results


def identify(record, place):
    if "n" not in record:
        raise ForeignError("is not ours")
    return None if "error" in record else record["n"]


def opened(path):
    return open_results(str(path), b'{"n": ', identify)


def line(n, **fields):
    return json.dumps({"n": n, **fields}).encode() + b"\n"


def complete(path, total):
    with opened(path) as results:
        for n in sorted(set(range(total)) - results.kept):
            results.add(n, {"n": n, "run": "last"})
        results.finish()
    assert os.listdir(path.parent) == [path.name]
    records = [json.loads(text) for text in path.read_bytes().splitlines()]
    assert [record["n"] for record in records] == list(range(total))
    return [record["run"] for record in records]


@pytest.mark.parametrize("old", [(), (1, 3), (0, 2)])
def test_no_result_is_lost_in_any_order_at_any_point(tmp_path, old):
    path, left = tmp_path / "out", sorted(set(range(5)) - set(old))
    for count in range(4):
        for order in itertools.permutations(left, count):
            path.write_bytes(b"".join(line(n, run="old") if n in old else line(n, error="x") for n in range(4) if old))
            with opened(path) as results:
                for n in order:
                    results.add(n, {"n": n, "run": "cut"})
            assert path.read_bytes().count(b"old") == len(old)
            assert complete(path, 5) == ["old" if n in old else "cut" if n in order else "last" for n in range(5)]


def test_either_file_torn_at_any_byte(tmp_path):
    path, whole, ahead = tmp_path / "out", line(0, run="old") + line(1, run="old"), b"3 " + line(3, run="old")
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        assert complete(path, 3).count("old") == whole[:size].count(b"}")
    for size in range(len(ahead) + 1):
        path.write_bytes(whole)
        (tmp_path / f"out{PENDING_SUFFIX}").write_bytes(ahead[:size])
        with opened(path) as results:
            results.add(4, {"n": 4, "run": "cut"})
        assert complete(path, 5)[2:] == ["last", "old" if size == len(ahead) else "last", "cut"]


def test_a_kill_while_the_end_of_the_output_is_rewritten(tmp_path, monkeypatch):
    (path := tmp_path / "out").write_bytes(line(0, error="x") + line(1, run="old") + line(2, run="old"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError), opened(path) as results:
        patch.setattr("phalanx.offline.files.results_file.Results._place", lambda _: 1 / 0)
        results.add(0, {"n": 0, "run": "cut"})
    assert path.read_bytes() == b""
    assert complete(path, 3) == ["cut", "old", "old"]


@pytest.mark.parametrize("data", [b"notes", b"notes\n", b"\0\0", b'{"a": 1}', line(0) + b"notes", line(0) * 2])
def test_another_file_is_refused_and_unchanged(tmp_path, data):
    (path := tmp_path / "out").write_bytes(data)
    with pytest.raises(ConfigError, match="delete it to start again"), opened(path):
        pass
    assert path.read_bytes() == data


def test_one_run_at_a_time_and_deleting_the_output_starts_again(tmp_path):
    with opened(path := tmp_path / "out") as results:
        results.add(1, {"n": 1, "run": "old"})
        with pytest.raises(ConfigError, match="Another run is writing"), opened(path):
            pass
    path.unlink()
    assert complete(path, 2) == ["last", "last"]


def test_a_digest_stays_what_existing_results_have():
    assert digest({"b": [1, "é"], "a": None}, 16) == "1c3d52eb78675f43"
