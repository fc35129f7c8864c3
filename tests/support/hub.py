"""A stand-in for the Hugging Face hub on loopback, which serves folders to the real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


def _sha(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def mock_hub(repositories, gated=(), token="hf_accepted"):
    """Yields its URL. `repositories` maps a name to its revisions, and each to a folder."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
            name, kind, revision, file = route.groups() if route else [None] * 4
            if name not in repositories:
                return self.answer(404, {"X-Error-Code": "RepoNotFound"})
            commits = {_sha(tag.encode()): folder for tag, folder in repositories[name].items()}
            commit = revision if revision in commits else _sha((revision or "main").encode())
            if commit not in commits:
                return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
            folder = commits[commit]
            if kind == "resolve":
                # As on the hub, anyone may list a gated repository's files.
                if name in gated and self.headers["Authorization"] != f"Bearer {token}":
                    return self.answer(401, {"X-Error-Code": "GatedRepo"})
                data = (folder / file).read_bytes()
                return self.answer(200, {"X-Repo-Commit": commit, "ETag": _sha(data)}, data)
            files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
            body = {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            if kind == "tree":
                body = [
                    {"type": "file", "path": f, "size": p.stat().st_size, "oid": _sha(bytes(p))}
                    for f, p in files.items()
                ]
            return self.answer(200, {}, json.dumps(body).encode())

        do_HEAD = do_GET

        def answer(self, status, headers, data=b""):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(data)}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
