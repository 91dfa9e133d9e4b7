"""Serve folders as repositories from a Hugging Face Hub on loopback."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


@contextmanager
def serve(repositories, gated=(), header_faults=()):
    """Yield the endpoint, and the bytes that have been sent of each file, those of safetensors headers aside.

    The first requests for a header get the HTTP statuses in `header_faults`.
    """
    downloads, faults = Counter(), iter(header_faults)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            match = re.fullmatch(r"(/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(/.*)?", unquote(url.path))
            folder = repositories.get(match[2]) if match else None
            if folder is None:
                return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            action, _, rest = (match[3] or "/").removeprefix("/").partition("/")
            path = folder / rest.partition("/")[2]
            if action in ("revision", "resolve", "tree") and rest.partition("/")[0] not in ("main", "v1", COMMIT):
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            if action == "resolve" and match[2] in gated:
                return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
            if action == "paths-info":
                self.rfile.read(int(self.headers["Content-Length"]))
            if action in ("tree", "resolve") and not path.exists():
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            if action == "resolve":
                return self.send_file(path)
            if action in ("tree", "paths-info"):
                deep = "recursive=true" in url.query.lower() or action == "paths-info"
                return self.reply(200, json.dumps([entry(folder, p) for p in path.glob("**/*" if deep else "*")]))
            files = (p for p in folder.rglob("*") if p.is_file())
            siblings = [{"rfilename": str(p.relative_to(folder)), "size": p.stat().st_size} for p in files]
            return self.reply(200, json.dumps({"id": match[2], "sha": COMMIT, "siblings": siblings}))

        do_HEAD = do_POST = do_GET

        def send_file(self, path):
            content = path.read_bytes()
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                if status := next(faults, None):
                    return self.reply(status, b"")
                part = content[int(span[1]) : int(span[2]) + 1]
                downloads.update({} if path.suffix == ".safetensors" else {path.name: len(part)})
                return self.reply(206, part, headers)
            if self.command == "GET":
                downloads[path.name] += len(content)
            return self.reply(200, content, headers)

        def reply(self, status, body, headers=None):
            body = body.encode() if isinstance(body, str) else body
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()  # `shutdown` waits that long
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloads
        finally:
            server.shutdown()


def online(endpoint):
    """Return the variables that send a command to the stand-in."""
    # An lm-eval job that an earlier test ran in this process has set both of the offline switches.
    switches = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_UPDATE_DOWNLOAD_COUNTS")
    return {"HF_ENDPOINT": endpoint} | dict.fromkeys(switches, "0")


def entry(folder, path):
    name = str(path.relative_to(folder))
    kind = "file" if path.is_file() else "directory"
    return {"type": kind, "path": name, "size": path.stat().st_size, "oid": hashlib.sha1(name.encode()).hexdigest()}
