"""A balancer on loopback that serves under a prefix, and gives each call to the next replica."""

import contextlib
import http.client
import itertools
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/models/tiny"


class _Forward(BaseHTTPRequestHandler):
    def do_GET(self):
        replicas = self.server.replicas
        if not self.path.startswith(PREFIX):
            return self.send_error(404)
        if not replicas:
            return self.send_error(503)
        path = self.path.removeprefix(PREFIX) or "/"
        replica = replicas[next(self.server.turns) % len(replicas)]
        with contextlib.closing(http.client.HTTPConnection(replica.address("http"), timeout=30)) as connection:
            connection.request("GET", path, headers=dict(self.headers))
            reply = connection.getresponse()
            self.send_response_only(reply.status)
            for header in reply.getheaders():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.read())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def balancing(*replicas):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Forward) as proxy:
        proxy.replicas, proxy.turns = replicas, itertools.count()
        proxy.url = f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
