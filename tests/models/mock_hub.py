"""A Hub on a loopback port that serves one repository from a directory."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY, COMMIT = "example/model", "c" * 40


class MockHub(HTTPServer):
    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.directory, self.url = directory, f"http://127.0.0.1:{self.server_port}"
        self.downloads = []
        """The names of the files that were requested without a range."""
        self.ignores_ranges = False
        self.interrupted_suffix = None
        """The connection closes before the content of each file whose name has this suffix."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _send(self, content, status=200, *, is_interrupted=False):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.end_headers()
        if self.command == "GET" and not is_interrupted:
            self.wfile.write(content)

    def _send_file(self, name):
        hub, content = self.server, (self.server.directory / name).read_bytes()
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.command == "GET" and not byte_range:
            hub.downloads.append(name)
        if byte_range and not hub.ignores_ranges:
            self._send(content[int(byte_range[1]) : int(byte_range[2]) + 1], 206)
        else:
            self._send(content, is_interrupted=bool(hub.interrupted_suffix and name.endswith(hub.interrupted_suffix)))

    def do_GET(self):
        path, directory = unquote(urlsplit(self.path).path), self.server.directory
        if path.startswith(f"/api/models/{REPOSITORY}/revision/"):
            self._send(json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode())
        elif path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            entries = [
                {"type": "file", "path": str(file.relative_to(directory)), "size": file.stat().st_size, "oid": COMMIT}
                for file in directory.rglob("*.*")
            ]
            self._send(json.dumps(entries).encode())
        elif path.startswith(prefix := f"/{REPOSITORY}/resolve/{COMMIT}/"):
            self._send_file(path.removeprefix(prefix))
        else:
            self._send(b"", 404)

    def do_HEAD(self):
        self.do_GET()
