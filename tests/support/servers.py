"""A web server and an SFTP server on the loopback address, which misbehave on request."""

import contextlib
import fnmatch
import http.server
import os
import socketserver
import threading
from collections import defaultdict


@contextlib.contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Web(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        self.server.received.append((self.path, self.headers))
        self.server.on_request(self.path)
        mishaps, body = self.server.mishaps[self.path], self.server.files.get(self.path)
        mishap = mishaps.pop(0) if mishaps else 404 if body is None else None
        if mishap == "drop":
            return
        is_moved = isinstance(body, str)
        self.send_response(
            mishap if isinstance(mishap, int) else 302 if is_moved else 200, self.server.phrase
        )
        if is_moved:
            self.send_header("Location", body)
        body = b"" if is_moved or isinstance(mishap, int) else body
        self.send_header("Content-Length", str(len(body)))
        for header in self.server.headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "HEAD":
            return
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if mishap else body)
            if mishap == "stall":
                self.rfile.read(1)  # until the client hangs up

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def web_server():
    """It serves `files` by their exact targets, where a str is a redirection.

    Each request takes one of its target's `mishaps`: a status, "drop", "cut" or "stall".
    `received` has each request's target and headers, and `on_request` may hold its answer back.
    """
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Web, bind_and_activate=False)
    server.request_queue_size = 64
    server.server_bind()
    server.server_activate()
    server.files, server.mishaps, server.requests = {}, defaultdict(list), []
    server.headers, server.received, server.phrase = {}, [], None
    server.on_request = lambda target: None
    server.url = f"http://127.0.0.1:{server.server_port}"
    return running(server)


def sftp_server(paramiko, root):
    """It serves the folder `root`, and hangs up at the first opening of a path for each of `drops`.

    These are patterns. Unless it `replaces`, it renames only as the plain protocol does.
    """
    key, attributes = paramiko.ECDSAKey.generate(), paramiko.SFTPAttributes.from_stat

    def answering(function):
        def answer(self, path, *arguments):
            try:
                return function(self, f"{root}{path}", *arguments) or paramiko.SFTP_OK
            except OSError as error:
                return paramiko.SFTPServer.convert_errno(error.errno)

        return answer

    class Login(paramiko.ServerInterface):
        def check_auth_password(self, username, password):
            return paramiko.AUTH_SUCCESSFUL

        def check_channel_request(self, kind, number):
            return paramiko.OPEN_SUCCEEDED

    class Files(paramiko.SFTPServerInterface):
        def __init__(self, login, transport):
            self.transport = transport

        stat = lstat = answering(lambda self, path: attributes(os.stat(path)))
        mkdir = answering(lambda self, path, mode: os.mkdir(path))
        remove = answering(lambda self, path: os.remove(path))

        @answering
        def posix_rename(self, path, new):
            return (
                os.replace(path, f"{root}{new}")
                if server.replaces
                else paramiko.SFTP_OP_UNSUPPORTED
            )

        @answering
        def rename(self, path, new):
            is_taken = os.path.exists(f"{root}{new}")
            return paramiko.SFTP_FAILURE if is_taken else os.rename(path, f"{root}{new}")

        def list_folder(self, path):
            if not os.path.isdir(f"{root}{path}"):
                return paramiko.SFTP_NO_SUCH_FILE
            return [attributes(entry.stat(), entry.name) for entry in os.scandir(f"{root}{path}")]

        @answering
        def open(self, path, flags, mode):
            handle, descriptor = paramiko.SFTPHandle(flags), os.open(path, flags, 0o644)
            if drop := next(
                (pattern for pattern in server.drops if fnmatch.fnmatch(path, pattern)), None
            ):
                server.drops.remove(drop)
                self.transport.close()
            handle.readfile = handle.writefile = os.fdopen(descriptor, "wb" if flags else "rb")
            handle.stat = lambda: attributes(os.fstat(descriptor))
            return handle

    class Connection(socketserver.BaseRequestHandler):
        def handle(self):
            transport = paramiko.Transport(self.request)
            transport.add_server_key(key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, Files, transport)
            transport.start_server(server=Login())
            transport.join()

    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Connection)
    server.daemon_threads, server.drops = True, []
    server.replaces = True
    server.url = f"sftp://user:word@127.0.0.1:{server.server_address[1]}"
    return running(server)
