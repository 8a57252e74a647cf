"""A stand-in for the hub on loopback, answering as huggingface_hub's error handling expects."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "0" * 40  # of every repo's main


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # (id, revision) -> folder
        self.token = None  # if set, every repo is gated
        self.reply = None  # (status, headers) to give to every request
        self.first_replies = []  # given once each, before any other
        self.redirect_to = None
        self.honours_range = True
        self.stall = None  # an event to wait for before answering
        self.bytes_sent = 0
        self.requests = []


def _tag(path):
    return hashlib.sha1(str(path).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.path, dict(self.headers)))
        if hub.stall:
            hub.stall.wait(30)
        if hub.first_replies:
            return self.answer(*hub.first_replies.pop(0))
        if hub.reply:
            return self.answer(*hub.reply)
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if listing := re.match(r"/api/models/([^/]+/[^/?]+)(/tree/)?", self.path):
            return self.send_listing(*listing.groups())
        repo, revision, name = self.wanted()
        if all(known != repo for known, _ in hub.repos):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if (repo, unquote(revision)) not in hub.repos:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        path = hub.repos[repo, unquote(revision)] / unquote(name)
        if not path.exists():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        if hub.redirect_to:
            return self.answer(302, {"Location": hub.redirect_to + self.path})
        return self.send_file(path)

    def do_HEAD(self):
        """What a download asks first."""
        repo, revision, name = self.wanted()
        path = self.server.repos[repo, revision] / unquote(name)
        size = path.stat().st_size
        self.answer(200, {"Content-Length": size, "ETag": _tag(path), "X-Repo-Commit": COMMIT})

    def wanted(self):
        path = self.path.replace(COMMIT, "main")
        return re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", path).groups()

    def send_listing(self, repo, as_tree):
        if not (folder := self.server.repos.get((repo, "main"))):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        paths = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
        body = {"id": repo, "sha": COMMIT, "siblings": [{"rfilename": n} for n in sorted(paths)]}
        if as_tree:
            body = [
                {"type": "file", "path": name, "size": path.stat().st_size, "oid": _tag(path)}
                for name, path in paths.items()
            ]
        return self.answer(200, {}, json.dumps(body).encode())

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, str(value))
        with suppress(ConnectionError):  # a client that has given up
            self.end_headers()
            self.wfile.write(body)

    def send_file(self, path):
        size = left = path.stat().st_size
        wanted = re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))
        if wanted and self.server.honours_range:
            left = min(int(wanted[1]) + 1, size)
            span = f"bytes 0-{left - 1}/{size}"
            self.answer(206 if size else 416, {"Content-Length": left, "Content-Range": span})
        else:
            self.answer(200, {"Content-Length": size})
        with path.open("rb") as stream, suppress(ConnectionError):
            while left and (chunk := stream.read(min(left, 2**16))):
                self.wfile.write(chunk)
                self.server.bytes_sent += len(chunk)
                left -= len(chunk)


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
