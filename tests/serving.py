"""A loopback web server that fails on request."""

import contextlib
import hashlib
import http.server
import socket
import ssl
import threading


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rsplit("/", 1)[1]
        if name not in self.server.files:
            return self.send_error(404)
        content = self.server.files[name]
        fault = None
        if self.command == "GET":
            self.server.requests.append(self.headers)
            fault = next(self.server.faults, None)
        if fault == "stall":
            self.rfile.read()  # until the client gives up
        if fault in ("stall", "hang up"):
            return
        if isinstance(fault, int):
            return self.send_error(fault)
        moved = fault not in (None, "cut")
        self.send_response(302 if moved else 200)
        if moved:
            self.send_header("Location", fault)
        self.send_header("Content-Length", len(content))
        # What the Hugging Face hub adds.
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(files, certificate=None):
    """Each GET takes the next of `faults`: a status, "cut", "hang up", "stall" or a redirect."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.files, server.faults, server.requests = files, iter(()), []
        server.url = f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def without_dns(*_, **__):
    raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
