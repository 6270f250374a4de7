"""phalanx generate with a file, and phalanx chat."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from phalanx.client import Client
from tests.commands import phalanx

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}>"
GREEDY = {"temperature": 0, "max_tokens": 9}
FLAGS = "--temperature", 0, "--max-tokens", 9


@pytest.fixture(scope="module")
def server(shards, tiny):
    flags = "--api-key", "secret", "--chat-template", TEMPLATE, "--max-num-seqs", 4, "--max-queued-requests", 4
    with shards.serving(tiny, 1, *flags) as server:
        yield server


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setenv("PHALANX_ADDRESS", server.address("grpc"))
    monkeypatch.setenv("PHALANX_API_KEY", "secret other")
    with Client(server.address("grpc"), api_key="secret") as client:
        yield client


def turn(role, content):
    return {"role": role, "content": content}


def test_a_file_longer_than_the_queue_with_bad_lines(client, tmp_path):
    lines = [json.dumps({"id": i, "prompt": f"No. {i}", "max_tokens": 30 - i, "label": "x"}) for i in range(30)]
    lines[3], lines[5], lines[7] = '{"prompt": "cut', "", '{"prompt": "a", "top_p": 2}'
    (source := tmp_path / "in.jsonl").write_text("\r\n".join(lines), "utf-16")
    result = phalanx("generate", "-i", source, "-o", tmp_path / "out", "--temperature", 0)
    records = [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]
    assert [record["line"] for record in records] == [line for line in range(1, 31) if line != 6]
    assert [record["line"] for record in records if "error" in record] == [4, 8]
    for record in (record for record in records if "error" not in record):
        i = record["line"] - 1
        expected = client.generate(f"No. {i}", max_tokens=30 - i, temperature=0)
        assert (record["id"], record["extra"], record["text"]) == (i, {"label": "x"}, expected.text)
    assert result.returncode == 1
    unused, broken, refused = result.stderr.splitlines()
    assert "not used: label" in unused and "line 4: It is not JSON" in broken and "line 8: top_p is 2" in refused
    assert "is the input too" in phalanx("generate", "-i", source, "-o", source).stderr


def test_lines_of_text_from_a_pipe(client):
    result = phalanx("generate", "-i", "-", "--chat", *FLAGS, input=b"One\nTwo\n", text=False)
    expected = [client.generate([turn("user", text)], **GREEDY).text for text in ("One", "Two")]
    assert (result.returncode, [json.loads(line)["text"] for line in result.stdout.splitlines()]) == (0, expected)
    refused = phalanx("generate", "-i", "-", "--api-key", "wrong", input="One\nTwo\n")
    assert (refused.returncode, refused.stdout, len(refused.stderr.splitlines())) == (1, "", 1)


def test_a_chat_from_a_pipe(client):
    system, one = turn("system", "Be brief"), turn("user", "One")
    first = client.generate([system, one], **GREEDY).text
    second = client.generate([system, one, turn("assistant", first), turn("user", "Two")], **GREEDY).text
    typed = f"One\r\n\n{'x' * 40_000}\nTwo\n/clear\nOne".encode("utf-8-sig")
    result = phalanx("chat", "--system", "Be brief", *FLAGS, input=typed, text=False)
    assert (result.returncode, result.stdout.decode()) == (1, f"{first}\n{second}\n{first}\n")
    assert b"this model takes 32,768; shorten your message, or enter /clear" in result.stderr


def test_ctrl_c_ends_a_reply_and_not_the_chat(client):
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-P", "-m", "phalanx", "chat", "--ignore-eos", "--seed", "1"]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as chat:
        try:
            for _ in range(2):
                shown = b""
                while not shown.endswith(b"\n> ") and shown != b"> ":
                    shown += (byte := chat.stdout.read(1))
                    assert byte
                os.write(keyboard, b"Hi\n")
                assert len(chat.stdout.read(20)) == 20
                chat.send_signal(signal.SIGINT)
            os.write(keyboard, b"\x04")
            _, errors = chat.communicate(timeout=60)
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)
    assert (chat.returncode, len(errors.splitlines())) == (0, 1)
