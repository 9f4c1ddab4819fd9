"""A small Hugging Face hub on this machine."""

import hashlib
import json
import random
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPO = "owner/repo"
DATA = random.Random(0).randbytes(10_000)


class Hub(ThreadingHTTPServer):
    """Lists and serves `files`. Like the real hub, it redirects each download."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {"m.gguf": DATA}
        self.requests = 0
        self.served = []  # the name and the first byte of each download
        self.served_bytes = 0
        self.cuts = []  # where the next downloads break off
        self.refuse = lambda request: None  # may give a status and headers
        self.ranges = True
        self.spoil = bytes
        self.sha256_in = "listing"  # or "header", or None
        self.etag = _sha256
        self.slept = []  # the client's pauses


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub = self.server
        hub.requests += 1
        commit = hashlib.sha1(repr({name: hash(data) for name, data in hub.files.items()}).encode()).hexdigest()
        refusal = hub.refuse(self)
        if refusal:
            return self.reply(*refusal)
        if self.path.startswith("/api/models/"):
            siblings = [self.sibling(name, data) for name, data in hub.files.items()]
            return self.reply(200, {}, json.dumps({"id": REPO, "sha": commit, "siblings": siblings}).encode())
        name = unquote(self.path.partition(f"{commit}/")[2])
        data = hub.files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hub.etag(data)}"'}
        if hub.sha256_in == "header":
            headers["X-Linked-Etag"] = f'"{_sha256(data)}"'
        if self.command == "HEAD":
            return self.reply(200, headers, data)
        if not self.path.startswith("/store/"):
            return self.reply(302, {"Location": f"/store{self.path}"})
        first, last = map(int, re.findall(r"\d+", self.headers["Range"])) if hub.ranges else (0, len(data))
        body = hub.spoil(data)[first : last + 1]
        hub.served.append((name, first))
        hub.served_bytes += len(body)
        return self.reply(206 if hub.ranges else 200, headers, body, hub.cuts.pop(0) if hub.cuts else None)

    def sibling(self, name, data):
        if self.server.sha256_in != "listing":
            return {"rfilename": name}
        lfs = {"size": len(data), "sha256": _sha256(data), "pointerSize": 134}
        return {"rfilename": name, "size": len(data), "blobId": "0" * 40, "lfs": lfs}

    def reply(self, status, headers, body=b"", limit=None):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:limit])

    def log_message(self, *_):
        pass
