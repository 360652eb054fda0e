"""An in-memory stub of the Hugging Face Hub that serves the real client on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_REPOSITORY_PATTERN = r"([\w-]+/[\w.-]+)"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.blobs = {}, {}, {}
        self.create_error_status = None  # if set, the HTTP status returned for every request to create a repository

    def compute_commit_hash(self, name):
        return hashlib.sha1(b"".join(self.files[name].values())).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path, body = unquote(urlsplit(self.path).path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        routes = {
            "/api/repos/create": self.create_repository,
            "/api/validate-yaml": lambda body: self.send_reply({}),
            rf"/api/\w+/{_REPOSITORY_PATTERN}/preupload/.*": self.select_upload_modes,
            r".*/info/lfs/objects/batch": self.handle_lfs_batch,
            r"/blobs/(\w+)": self.put_blob,
            rf"/api/\w+/{_REPOSITORY_PATTERN}/commit/.*": self.create_commit,
            rf"/api/\w+/{_REPOSITORY_PATTERN}/tree/[^/]+/?(.*)": self.list_files,
            rf"/api/\w+/{_REPOSITORY_PATTERN}(?:/revision/.*)?": self.get_repository_info,
            rf"(?:/datasets|/spaces)?/{_REPOSITORY_PATTERN}/resolve/[^/]+/(.*)": self.download_file,
        }
        for pattern, handler in routes.items():
            if match := re.fullmatch(pattern, path):
                try:
                    return handler(body, *match.groups())
                except KeyError:
                    break
        return self.send_reply({}, 404, {"X-Error-Code": "EntryNotFound"})

    do_POST = do_PUT = do_HEAD = do_GET

    def send_reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def create_repository(self, body):
        request, hub = json.loads(body), self.server
        if hub.create_error_status:
            return self.send_reply({}, hub.create_error_status)
        name = f"{request['organization']}/{request['name']}"
        exists, prefix = name in hub.files, {"dataset": "datasets/", "space": "spaces/"}.get(request.get("type"), "")
        hub.files.setdefault(name, {})
        hub.private.setdefault(name, request.get("private", request.get("visibility") == "private"))
        return self.send_reply({"url": f"{hub.address}/{prefix}{name}"}, 409 if exists else 200)

    def select_upload_modes(self, body, name):
        modes = [
            {"path": file["path"], "uploadMode": "lfs" if file["size"] > 2**18 else "regular", "shouldIgnore": False}
            for file in json.loads(body)["files"]
        ]
        self.send_reply({"files": modes})

    def handle_lfs_batch(self, body):
        objects = [
            lfs_object | {"actions": {"upload": {"href": f"{self.server.address}/blobs/{lfs_object['oid']}"}}}
            for lfs_object in json.loads(body)["objects"]
        ]
        self.send_reply({"transfer": "basic", "objects": objects})

    def put_blob(self, body, oid):
        self.server.blobs[oid] = body
        self.send_reply({})

    def create_commit(self, body, name):
        files = self.server.files[name]
        for key, value in ((line["key"], line["value"]) for line in map(json.loads, body.splitlines())):
            if key == "deletedFile":
                del files[value["path"]]
            elif key != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if key == "file" else self.server.blobs[value["oid"]]
                )
        commit = self.server.compute_commit_hash(name)
        self.send_reply({"commitUrl": f"{self.server.address}/{name}/commit/{commit}", "commitOid": commit})

    def list_files(self, body, name, directory):
        files = self.server.files[name].items()
        self.send_reply(
            [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in files
                if path.startswith(directory)
            ]
        )

    def get_repository_info(self, body, name):
        hub = self.server
        self.send_reply(
            {
                "id": name,
                "sha": hub.compute_commit_hash(name),
                "private": hub.private[name],
                "siblings": [{"rfilename": path} for path in hub.files[name]],
            }
        )

    def download_file(self, body, name, path):
        content = self.server.files[name][path]
        self.send_reply(
            content,
            headers={
                "ETag": f'"{hashlib.sha1(content).hexdigest()}"',
                "X-Repo-Commit": self.server.compute_commit_hash(name),
            },
        )
