"""A web server on loopback that serves a folder, with ranges, and fails on request."""

import contextlib
import dataclasses
import http.server
import re
import threading
import urllib.parse
from collections.abc import Callable


@dataclasses.dataclass
class Server:
    url: str = ""
    # From the number of a request, counted from 1, to None, a status, "drop" (no answer) or "cut" (half the body).
    fault: Callable = lambda number: None
    ranges: bool = True
    requests: int = 0
    faults: int = 0
    bytes_sent: int = 0


def every(period, faults=("cut", 503, "drop")):
    """Each so many requests fail, in each of these ways in turn."""
    return lambda number: None if number % period else faults[number // period % len(faults)]


@contextlib.contextmanager
def serve(folder, **options):
    state, lock = Server(**options), threading.Lock()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with lock:
                state.requests += 1
                fault = state.fault(state.requests)
                state.faults += fault is not None
            if fault == "drop":
                return
            path = folder / urllib.parse.unquote(urllib.parse.urlsplit(self.path).path).lstrip("/")
            if isinstance(fault, int) or not path.is_file():
                self.send_error(fault if isinstance(fault, int) else 404)
                return
            body = whole = path.read_bytes()
            asked = state.ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            if asked and int(asked[1]) >= len(whole):
                self.send_error(416)
                return
            self.send_response(206 if asked else 200)
            if asked:
                start = int(asked[1])
                body = whole[start : int(asked[2] or len(whole)) + 1]
                self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(whole)}")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                body = body[: len(body) // 2] if fault == "cut" else body
                with lock:
                    state.bytes_sent += len(body)
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield state
        finally:
            server.shutdown()
            thread.join()
