"""A server of archives on loopback, which can misbehave in the ways that real ones do."""

import hashlib
import io
import os
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from earwitness.runtime.downloads import Archive


def tar_of(files):
    """Return a compressed tar archive. A value is a file's bytes, or the text of a symbolic link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.rpartition("/")[2]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((self.path, start))
        if server.statuses or name not in server.files:
            return self.send_error(server.statuses.pop(0) if server.statuses else 404)
        content, start = server.files[name], start * server.honours_range
        self.send_response(206 if start else 200)
        ranges = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"} if start else {}
        for header in ({"Content-Length": len(content) - start} | ranges | server.more_headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content[start:][: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


class ArchiveServer(HTTPServer):
    """The next answers have the `statuses`, and those after them are cut after `cuts` bytes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.statuses, self.cuts = {}, [], [], []
        self.honours_range, self.more_headers = True, {}

    def publish(self, name, content):
        self.files[name] = content
        return Archive(f"{self.url}/{name}", len(content), hashlib.sha256(content).hexdigest())


@contextmanager
def serving(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ArchiveServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
