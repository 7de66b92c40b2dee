"""An HTTP server on loopback, for tests that need a faulty or changing remote service."""

from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from threading import Thread


@contextmanager
def serve_http(handler_type, **attributes):
    """Run a server with the request handler `handler_type`, and yield it with `url` and `attributes` set on it."""
    handler_type.log_message = lambda *_: None
    with ThreadingHTTPServer(("127.0.0.1", 0), handler_type) as server:
        vars(server).update(attributes, url=f"http://127.0.0.1:{server.server_port}")
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
