"""A stand-in for the Hugging Face Hub on loopback: repositories, commits, large files and downloads."""

import base64
import hashlib
import http.server
import json
import re
import threading

TOKEN = "a-token-for-the-stand-in"


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.blobs, self.downloads = {}, {}, {}, []
        self.refusals = {}  # How many more requests for a file meet the rate limit.
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def commit(self, repository):
        return hashlib.sha1(repr(self.files[repository]).encode()).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_GET(self):
        hub = self.server
        if match := re.fullmatch(r"/api/models/([^/]+/[^/?]+)", self.path):
            return self.reply({"id": match[1], "private": hub.private[match[1]]})
        match = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", self.path)
        if not match or match[2] not in hub.files.get(match[1], {}):
            code = "EntryNotFound" if match and match[1] in hub.files else "RepoNotFound"
            return self.reply({"error": "Not found"}, 404, X_Error_Code=code)
        if hub.refusals.get(match[2]):
            hub.refusals[match[2]] -= 1
            return self.reply({"error": "Too many requests"}, 429)
        content = hub.files[match[1]][match[2]]
        hub.downloads += [match[2]] * (self.command == "GET")
        return self.reply(
            content, ETag=f'"{hashlib.sha256(content).hexdigest()}"', X_Repo_Commit=hub.commit(match[1])
        )

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply({})

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if match := re.match(r"/api/models/([^/]+/[^/]+)/commit/", self.path):
            for line in map(json.loads, body.splitlines()):
                if (file := line["value"]).get("path"):
                    content = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                    hub.files[match[1]][file["path"]] = content
            commit = hub.commit(match[1])
            return self.reply({"commitUrl": f"{hub.url}/{match[1]}/commit/{commit}", "commitOid": commit})
        asked = json.loads(body)
        if self.path == "/api/repos/create":
            name = f"{asked['organization']}/{asked['name']}"
            hub.files.setdefault(name, {})
            hub.private.setdefault(name, bool(asked.get("private")) or asked.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{name}"})
        if "/preupload/" in self.path:
            modes = {
                file["path"]: "lfs" if file["path"].endswith(".safetensors") else "regular"
                for file in asked["files"]
            }
            return self.reply(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        if self.path.endswith("/objects/batch"):
            objects = [
                blob | {"actions": {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}}
                for blob in asked["objects"]
            ]
            return self.reply({"objects": objects})
        return self.reply({"errors": [], "warnings": []})  # The check of the README's header.
