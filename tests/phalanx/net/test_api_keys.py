"""Key files: names, comments, and what a server makes of one that is changed or cut short."""

import argparse
import asyncio
import contextlib
import os

import pytest

from phalanx.cli import Parser, serve
from phalanx.cli.requests import AccessFlags
from phalanx.errors import ConfigError, UnauthenticatedError
from phalanx.host.flags import add_flags, read_flags
from phalanx.net import reloading
from phalanx.net.api_keys import ApiKeys, key_words
from phalanx.net.reloading import KeyFile, watch_files
from phalanx.scheduler.config import Config
from phalanx.scheduler.telemetry.usage import MOST_TENANTS, OTHERS, UsageByTenant

BAD_NAMES = ["Ann Lee: k\n", "ann : k\n", "ann/prod: k\n", "José: k\n", "ann: k bob/prod: l\n"]


def tenant(keys, key):
    with contextlib.suppress(UnauthenticatedError):
        return keys.tenant_of(f"Bearer {key}")
    return None


def config(*words):
    serve.add_arguments(parser := Parser())
    return Config.of(**serve.read_settings(parser.parse_args(["m", *map(str, words)]))).server


def test_a_name_covers_the_rest_of_its_line():
    keys = ApiKeys(key_words("alice: a1 a2 bob: b1\nloose\nalice: a3  # since May\ncarol:\nother"))
    assert [tenant(keys, key) for key in ("a1", "a2", "a3", "b1")] == ["alice", "alice", "alice", "bob"]
    assert len({tenant(keys, "loose"), tenant(keys, "other"), "alice", "bob", "carol", None}) == 6
    assert {tenant(keys, word) for word in ("alice:", "alice", "carol:", "#", "since", "", "a1 a2")} == {None}


def test_keys_with_no_name_may_have_any_characters():
    words = ["a:b", "c=d==", "e#", "[f]", "sk-proj_1"]
    keys = ApiKeys(key_words("a:b c=d==\ne#\t[f]\nsk-proj_1"))
    assert len({tenant(keys, word) for word in words} - {None}) == len(words)


@pytest.mark.parametrize("line", ["# old", "## old", "# bob: old", "#bob: old", "#old", "#production keys"])
def test_a_key_that_is_commented_out_is_revoked(line):
    assert key_words(f"{line}\nkept") == ["kept"]


def test_a_made_up_name_depends_on_the_key_alone():
    # Replicas and versions must agree on it, or usage could not be added up.
    assert tenant(ApiKeys(["b", "a"]), "a") == tenant(ApiKeys(["a"]), "a") == "key-dcbe144a1a0cd8b3"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# soon\n", "only comments"),
        ("alice:\n", "has no key"),
        ("a: k\nb: k\n", "two"),
        ("k\nb: k\n", "two"),
        *((line, "a name that cannot be read") for line in BAD_NAMES),
    ],
)
def test_a_server_does_not_start_with_a_bad_key_file(tmp_path, text, cause):
    (path := tmp_path / "keys").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        config("--api-key-file", path)


def test_a_file_is_watched_only_if_the_keys_came_from_it(tmp_path):
    (path := tmp_path / "keys").write_text("# café\nalice: a1\n")
    assert config("--api-key-file", path).watched_key_file == str(path)
    assert config("--api-key-file", path, "--api-key", "other").watched_key_file is None

    add_flags(parser := argparse.ArgumentParser(), AccessFlags)
    flags = AccessFlags(**read_flags(AccessFlags, parser.parse_args(["--api-key-file", str(path)])))
    assert flags.access()["api_key"] == "a1"


def test_no_start_of_a_file_admits_a_key_that_can_be_guessed():
    old, new = "0123456789abcdef0123456789abcdef", "fedcba9876543210fedcba9876543210"
    before = f"the-customer-support-team: {old}\n"
    after = f"{before}# the new one\n#gone: x\nbob: {new}\n"
    for end in range(len(after) + 1):
        keys = ApiKeys(words := key_words(before))
        KeyFile("keys", keys, words).apply((after[:end].encode(),))
        admitted = {word for word in ("", *after[:end].split()) if tenant(keys, word) is not None}
        assert all(word == old or word.startswith(new[:16]) for word in admitted), after[:end]
    assert admitted == {old, new}


@pytest.mark.parametrize(
    "flaw", [b"caf\xc3\xa9\n", b"\xff\n", b"a: twice\nb: twice\n", b"alice:\n", b"short", *map(str.encode, BAD_NAMES)]
)
def test_a_flaw_in_the_file_does_not_keep_a_revoked_key(flaw):
    keys = ApiKeys(words := ["revoked", "kept"])
    KeyFile("keys", keys, words).apply((b"kept\n" + flaw,))
    assert (keys.count, tenant(keys, "revoked")) == (1, None) and tenant(keys, "kept")


def test_content_counts_once_two_reads_agree(monkeypatch, tmp_path):
    (path := tmp_path / "keys").touch()
    reads, applied = iter([(b"a",), (b"a",), (b"",), (b"b",), (b"b",), (b"b",), "gone", "gone", (b"c",), (b"c",)]), []
    monkeypatch.setattr(reloading, "_INTERVAL_S", 0)
    monkeypatch.setattr(reloading, "_read", lambda _: next(reads, None) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(watch_files([path], applied.append))
    assert applied == [(b"a",), (b"b",), (b"c",)]


def test_a_pipe_is_not_read_again(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    asyncio.run(watch_files([path], pytest.fail))


def test_usage_has_a_bounded_number_of_names():
    usage = UsageByTenant()
    for index in range(MOST_TENANTS + 50):
        usage.add(f"t{index}", "ok", {"prompt_tokens": 2})
    seen = usage.seen_by("monitoring", ["idle"])
    assert (len(seen), seen[OTHERS].tokens["prompt"]) == (MOST_TENANTS + 1, 100)
    assert (list(usage.seen_by("t1", [])), usage.seen_by(f"t{MOST_TENANTS}", [])) == (["t1"], {})
