"""As much of the Hub's HTTP interface as uploading and downloading take, on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "0" * 40


class StandInHub(ThreadingHTTPServer):
    """It keeps what it is sent.

    Attributes:
        repositories: The files of each, by "models/me/name" or "datasets/me/name".
        uploaded: The name and the content of every file of every commit.
        failing: A part of a path, and the status with which to answer requests that have it.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.private, self.large_files, self.uploaded, self.failing = {}, {}, {}, [], {}


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        if status := next((status for part, status in hub.failing.items() if part in path), None):
            return self.answer({"error": "not today"}, status)
        if path == "/api/validate-yaml":
            return self.answer({})
        if path == "/api/repos/create":
            request = json.loads(body)
            name, kind = f"{request['organization'] or 'me'}/{request['name']}", request.get("type", "model")
            hub.repositories.setdefault(f"{kind}s/{name}", {})
            hub.private.setdefault(
                f"{kind}s/{name}", request.get("visibility") == "private" or bool(request.get("private"))
            )
            return self.answer({"url": f"{hub.url}/{'datasets/' * (kind == 'dataset')}{name}"})
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            return self.answer({"objects": [o | {"actions": {"upload": {"href": f"{hub.url}/lfs"}}} for o in objects]})
        if (repository := path.removeprefix("/api/").partition("/revision/")[0]) in hub.private:
            return self.answer({"id": repository.partition("/")[2], "private": hub.private[repository], "sha": COMMIT})
        if path == "/lfs":
            hub.large_files[hashlib.sha256(body).hexdigest()] = body
            return self.answer({})
        if match := re.fullmatch(r"/api/(\w+/[^/]+/[^/]+)/(preupload|commit|tree|paths-info)/[^/]+(/.*)?", path):
            return getattr(self, match[2].replace("-", "_"))(match[1], body, match[3])
        match = re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        content = hub.repositories.get((match[1] or "models/") + match[2], {}).get(match[3]) if match else None
        self.answer(content or {}, 200 if content else 404)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def preupload(self, repository, body, _):
        names = [file["path"] for file in json.loads(body)["files"]]
        modes = ["lfs" if name.endswith((".safetensors", ".parquet", ".bin", ".pt")) else "regular" for name in names]
        files = [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in zip(names, modes, strict=True)]
        self.answer({"files": files})

    def commit(self, repository, body, _):
        hub = self.server
        for line in map(json.loads, body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "deletedFile":
                del hub.repositories[repository][value["path"]]
            elif key != "header":
                content = hub.large_files[value["oid"]] if key == "lfsFile" else base64.b64decode(value["content"])
                hub.repositories[repository][value["path"]] = content
                hub.uploaded.append((f"{repository}/{value['path']}", content))
        self.answer(
            {"commitUrl": f"{hub.url}/{repository.removeprefix('models/')}/commit/{COMMIT}", "commitOid": COMMIT}
        )

    def tree(self, repository, body, folder):
        inside = f"{folder.strip('/')}/" if folder else ""
        self.answer([entry for entry in self.entries(repository) if entry["path"].startswith(inside)])

    def paths_info(self, repository, body, _):
        wanted = parse_qs(body.decode())["paths"]
        self.answer([entry for entry in self.entries(repository) if entry["path"] in wanted])

    def entries(self, repository):
        files = self.server.repositories[repository]
        folders = {name.rpartition("/")[0] for name in files} - {""}
        return [
            *({"type": "directory", "path": name, "oid": COMMIT} for name in folders),
            *({"type": "file", "path": name, "size": len(content), "oid": COMMIT} for name, content in files.items()),
        ]

    def answer(self, content, status=200):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass
