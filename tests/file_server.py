"""A loopback HTTP server that misbehaves on request."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {}
        self.faults = []
        """One for each coming request: truncate, stall, ignore range, or a delay in seconds."""
        self.status_of_absent = 404
        self.gives_etags = True
        self.requests = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{name}"

    def handle_error(self, *_):
        """A client that only wants the headers hangs up."""

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name, wanted = self.server, self.path[1:], self.headers.get("Range")
        server.requests.append((name, wanted))
        fault = server.faults.pop(0) if server.faults else None
        if name not in server.files:
            self.send_error(server.status_of_absent)
            return
        if isinstance(fault, int):
            server.closing.wait(fault)
        start = int(wanted[6:-1]) if wanted and fault != "ignore range" else 0
        body = server.files[name][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        if server.gives_etags:
            digest = hashlib.sha1(server.files[name]).hexdigest()
            self.send_header("ETag", f'"{digest}"')
            self.send_header("X-Repo-Commit", digest)  # As the Hugging Face hub does.
        self.end_headers()
        if self.command == "HEAD":
            return
        self.wfile.write(body[: len(body) // 2] if fault in ("truncate", "stall") else body)
        if fault == "stall":
            self.wfile.flush()
            server.closing.wait(10)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
