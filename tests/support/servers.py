"""A web server on the loopback address, whose answers a test sets."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        """With the headers of Hugging Face's hub."""
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        path = self.path.partition("?")[0]
        body = self.server.files.get(path)
        self.send_response(404 if body is None else 200)
        headers = {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": hashlib.sha256(body).hexdigest()}
        headers.update({"Content-Length": self.server.lengths.get(path, len(body or b"")), "X-Repo-Commit": "a" * 40})
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextmanager
def serving(files, lengths=None):
    """`files` maps paths to bytes, and `lengths` to the false sizes that the server claims for them."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.lengths, server.requests = files, lengths or {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
