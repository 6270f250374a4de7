"""phalanx run-batch, and how it and phalanx generate carry on from an earlier run."""

import contextlib
import http.server
import json
import math
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from phalanx.bench.deployment import wait_for
from phalanx.offline.files.results_file import PENDING_SUFFIX
from tests.commands import phalanx

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}>"
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(shards, tiny):
    flags = "--api-key", "secret", "--chat-template", TEMPLATE, "--max-num-seqs", 4, "--max-queued-requests", 4
    with shards.serving(tiny, 1, *flags) as server:
        yield server


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


@pytest.fixture
def commands(server, files):
    shared = "-i", files[0], "-o", files[1], "--api-key", "secret"
    return {
        "run-batch": ("run-batch", *shared, "--base-url", f"http://{server.address('http')}/v1"),
        "generate": ("generate", *shared, "--address", server.address("grpc")),
    }


def request(name, **body):
    body = {"prompt": f"No. {name}", "max_tokens": 5, "temperature": 0, **body}
    return {"custom_id": str(name), "method": "POST", "url": "/v1/completions", "body": body}


def save(path, lines, encoding="utf-8"):
    path.write_text("\r\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines), encoding)


def load(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@contextlib.contextmanager
def running(*arguments):
    with subprocess.Popen([sys.executable, "-P", "-m", "phalanx", *map(str, arguments)], stderr=subprocess.PIPE) as run:
        try:
            yield run
        finally:
            run.kill()


def wait_for_pending(run, output, count):
    path = output.with_name(output.name + PENDING_SUFFIX)
    wait_for(lambda: run.poll() is not None or (path.exists() and path.read_bytes().count(b"\n") >= count), "results")
    assert run.poll() is None, run.stderr.read()
    return path


def test_a_batch_longer_than_the_queue_with_bad_lines(server, commands, files):
    messages = [{"role": "user", "content": "Hi"}]
    chat = request("chat") | {"url": "/v1/chat/completions"}
    chat["body"] = {"messages": messages, "max_tokens": 5, "temperature": 0}
    bad = {
        "It is not JSON": '{"custom_id": "cut',
        "It has no custom_id": {"url": "/v1/completions", "body": {}},
        'custom_id "3" is also on line 4': request(3),
        'url is "/v1/moderations"': request("a") | {"url": "/v1/moderations"},
        'method is "GET"': request("b") | {"method": "GET"},
        "cannot stream": request("c", stream=True),
        "top_p is 2": request("d", top_p=2),
        "absent": request("e", model="absent"),
    }
    save(files[0], [*map(request, range(30)), chat, "", *bad.values()], "utf-16")
    result, records = phalanx(*commands["run-batch"]), load(files[1])
    assert result.returncode == 1 and len({record["id"] for record in records}) == 39
    with server.client() as client:
        for i, record in enumerate(records[:30]):
            assert list(record) == ["id", "custom_id", "response", "error"]
            assert (record["custom_id"], record["response"]["status_code"], record["error"]) == (str(i), 200, None)
            expected = client.generate(f"No. {i}", max_tokens=5, temperature=0).text
            assert record["response"]["body"]["choices"][0]["text"] == expected and record["response"]["request_id"]
        expected = client.generate(messages, max_tokens=5, temperature=0).text
    assert records[30]["response"]["body"]["choices"][0]["message"]["content"] == expected
    for line, (cause, record, said) in enumerate(zip(bad, records[31:], result.stderr.splitlines(), strict=True), 33):
        assert cause in record["error"]["message"] and f"line {line}: {record['error']['message']}" in said
    assert [r["response"] and r["response"]["status_code"] for r in records[31:]] == [None] * 6 + [400, 404]


def test_a_tables_gaps_leave_fields_unset(commands, files):
    gaps = request("gaps", max_tokens=math.nan, seed=math.nan, ignore_eos=True)
    save(files[0], [gaps, request("floats", max_tokens=3.0, ignore_eos=True)])
    assert phalanx(*commands["run-batch"]).returncode == 0
    assert [record["response"]["body"]["usage"]["completion_tokens"] for record in load(files[1])] == [16, 3]


@pytest.mark.parametrize(
    ("name", "number"), [("run-batch", signal.SIGKILL), ("run-batch", signal.SIGINT), ("generate", signal.SIGTERM)]
)
def test_an_interrupted_run_carries_on(commands, files, name, number):
    source, output = files
    save(source, lines := [request(0), request(1, **ENDLESS), request(2), request(3)])
    with running(*commands[name]) as run:
        pending = wait_for_pending(run, output, 2)
        wait_for(lambda: output.read_bytes() and b'"3"' in pending.read_bytes() and b'"2"' in pending.read_bytes(), "")
        assert "Another run is writing" in phalanx(*commands[name]).stderr
        run.send_signal(number)
        assert (run.wait() in (-number, 128 + number), run.stderr.read()) == (True, b"")
    finished = {*output.read_bytes().splitlines(), *(s.split(b" ", 1)[1] for s in pending.read_bytes().splitlines())}
    save(source, [lines[0], request(1), *lines[2:]])
    with output.open("ab") as file:
        file.write(output.read_bytes()[:30])
    result = phalanx(*commands[name])
    assert result.stderr == f"phalanx {name}: keeping 3 of 4 results in {output}; running the other 1.\n"
    assert result.returncode == 0 and not pending.exists() and finished < set(output.read_bytes().splitlines())
    assert [record["custom_id"] for record in load(output)] == list("0123")


@pytest.mark.parametrize("name", ["run-batch", "generate"])
def test_failures_are_run_again_and_other_results_are_refused(commands, files, name):
    source, output = files
    save(source, [request(0, **ENDLESS), request(1)])
    assert phalanx(*commands[name], "--timeout", 2).returncode == 1 and load(output)[0]["error"]
    save(source, [request(0), request(1)])
    with output.open("rb") as held:
        assert phalanx(*commands[name]).returncode == 0
        assert held.read() == (before := output.read_bytes())
    assert [(record["custom_id"], record.get("error")) for record in load(output)] == [("0", None), ("1", None)]
    other = commands["generate" if name == "run-batch" else "run-batch"]
    assert "line 1 is not a result of" in phalanx(*other).stderr
    if name == "generate":
        assert "other flags" in phalanx(*commands[name], "--top-k", 3).stderr
    save(source, [request(0), request(1, max_tokens=6)])
    result = phalanx(*commands[name])
    assert result.returncode == 1 and "its line 2 answers another" in result.stderr and output.read_bytes() == before


def test_results_of_the_release_without_fingerprints_are_kept(server, commands, files):
    source, output = files
    source.write_text(json.dumps(["One", {"id": 7, "prompt": "Two"}, {"messages": "Three"}, "Four"]))
    with server.client() as client:
        lengths = [len(client.tokenize(prompt)) for prompt in ("One", [{"role": "user", "content": "Three"}])]
    one, three = ({"line": 1, "text": "old", "finish_reason": "length", "usage": {"prompt_tokens": n}} for n in lengths)
    output.write_text("".join(f"{json.dumps(r)}\n" for r in (one, {"line": 1, "id": 7, "error": "Gone."}, three)))
    assert "keeping 2 of 4" in phalanx(*commands["generate"], "--max-tokens", 3).stderr
    records = load(output)
    assert (records[0], records[1]["id"], records[2], len(records)) == (one, 7, three, 4) and "usage" in records[1]
    source.write_text(source.read_text().replace("One", "Something else"))
    assert "answers another prompt" in phalanx(*commands["generate"], "--max-tokens", 3).stderr
    assert load(output) == records


def test_outputs_that_are_no_files_and_what_is_refused_by_name(commands, files):
    save(files[0], [request(0)])
    command = commands["run-batch"]
    assert json.loads(phalanx(*command, "-o", "/dev/stdout").stdout)["custom_id"] == "0"
    assert phalanx(*command, "-o", "/dev/null").returncode == 0
    for cause, flags in {
        "--input-file is a URL": ("-i", "http://127.0.0.1/in"),
        "--output-file is a URL": ("-o", "s3://bucket/out"),
        "--max-model-len is for a server that run-batch starts": ("--max-model-len", 9),
    }.items():
        result = phalanx(*command, *flags)
        assert result.returncode == 1 and cause in result.stderr and not files[1].exists()


def test_a_recovery_is_waited_out_and_a_lost_server_is_left_for_the_next_run(files):
    """Against a stand-in, which answers 503 when the test wants it."""
    statuses, paths = [503, 429, 503, 200], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self, status=200):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b'{"data": [{"id": "m"}]}')

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            paths.append(self.path)
            self.do_GET(statuses.pop(0))

    def serve():
        with stand_in:
            while statuses:
                stand_in.handle_request()

    stand_in = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=serve, daemon=True).start()
    save(files[0], [request(name) | {"url": "/v1/responses"} for name in "abc"])
    url = f"127.0.0.1:{stand_in.server_port}"
    result = phalanx("run-batch", "-i", files[0], "-o", files[1], "--base-url", url, "--max-inflight", 1)
    assert [r["error"] and r["error"]["code"] for r in load(files[1])] == [None, *["server_unavailable"] * 2]
    (said,) = result.stderr.splitlines()
    assert result.returncode == 1 and "left for the next run: 2" in said and paths == ["/v1/responses"] * 4


def test_a_server_of_its_own_ends_with_it(server, commands, tiny, files):
    source, output = files
    save(source, [request(0, **ENDLESS), request(1, model=str(tiny))])
    command = "run-batch", "-i", source, "-o", output, "--model", tiny, "--device", "cpu"
    # The template is a part of the model's identity, and the running server finishes this file.
    command += "--chat-template", TEMPLATE
    with running(*command, "--port", server.address("http").rpartition(":")[2]) as run:
        wait_for_pending(run, output, 1)
        children = psutil.Process(run.pid).children(recursive=True)
        run.terminate()
        assert run.wait() == 128 + signal.SIGTERM and b"is private: --port" in run.stderr.read()
    assert children and not psutil.wait_procs(children, timeout=60)[1]
    save(source, [request(0), request(1, model=str(tiny))])
    assert "keeping 1 of 2" in phalanx(*commands["run-batch"]).stderr
    # No server can start with this flag, and none is needed.
    result = phalanx(*command, "--tokenizer", source)
    assert result.returncode == 0 and "nothing is left to run" in result.stderr
    assert "another model" in phalanx(*command, "--served-model-name", "other").stderr
