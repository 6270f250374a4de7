"""Calls a server's HTTP port, through the SDK or without one."""

import http.client
import json
import socket

import openai

from phalanx.net.addresses import split_address

TEMPLATE = (
    "{% for m in messages %}{{ m | tojson }}{% endfor %}{{ tools | tojson }}{{ mood }}{{ add_generation_prompt }}"
)
CHAT = [{"role": "user", "content": "Hi"}]
COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"


def sdk(server, key=None):
    url = f"http://{server.address('http')}/v1"
    http_client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key or server.api_key or "none", max_retries=0, http_client=http_client)


def begin(server, path, body=None, headers=None):
    """Sends a request, and reads nothing. A dictionary is sent as JSON, and an iterator in chunks."""
    connection = http.client.HTTPConnection(server.address("http"), timeout=120)
    headers = {"authorization": f"Bearer {server.api_key}"} if headers is None else headers
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def ask(server, path, body=None, headers=None):
    connection = begin(server, path, body, headers)
    try:
        response = connection.getresponse()
        return response.status, strict_json(response.read())
    finally:
        connection.close()


def refusal(server, path, body=None, headers=None):
    status, reply = ask(server, path, body, headers)
    assert reply["error"].keys() == {"message", "type", "param", "code"}
    assert reply["error"]["code"] == status
    return f"{status} {reply['error']['message']}"


def strict_json(data):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


def events(data):
    *chunks, done, end = data.decode("ascii").split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [strict_json(chunk.removeprefix("data: ")) for chunk in chunks if not chunk.startswith(":")]


def connect(server, length=None):
    """A socket that takes little unread. With a length, it has sent the headers of a completion."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect(split_address(server.address("http")))
    if length is not None:
        headers = f"host: localhost\r\nauthorization: Bearer {server.api_key}\r\ncontent-length: {length}"
        connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    return connection


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def wait_for_requests(server, running, waiting):
    def reached(status):
        counts = status["requests"] == {"running": running, "waiting": waiting}
        return counts and bool(status["kv_blocks"]["used"]) == bool(running)

    return server.wait_status(reached, f"{running} requests running and {waiting} waiting", timeout_s=60)


def named_events(data):
    """Those of the Responses API, or of Anthropic's."""
    *chunks, end = data.decode("ascii").split("\n\n")
    pairs = [chunk.split("\ndata: ") for chunk in chunks if not chunk.startswith(":")]
    found = [strict_json(body) for _, body in pairs]
    assert ([name for name, _ in pairs], end) == ([f"event: {event['type']}" for event in found], "")
    return found
