"""A Hub on loopback, with as much of the API as pushing a model uses. Weights go by Git LFS."""

import base64
import contextlib
import dataclasses
import hashlib
import http.server
import json
import re
import threading
from collections.abc import Callable

import huggingface_hub

TOKEN, OWNER = "hf_stand_in_token", "owner"


@dataclasses.dataclass
class Hub:
    url: str = ""
    fault: Callable = lambda action: None  # from a request's action to None or a status. It may also block
    actions: list = dataclasses.field(default_factory=list)
    visibility: dict = dataclasses.field(default_factory=dict)  # of each repository
    commits: list = dataclasses.field(default_factory=list)  # the message, and all files after it
    blobs: dict = dataclasses.field(default_factory=dict)

    @property
    def files(self):
        return self.commits[-1][1] if self.commits else {}

    @property
    def messages(self):
        return [message for message, _ in self.commits]

    @property
    def variables(self):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}

    def validate(self, body):
        licence = huggingface_hub.ModelCard(json.loads(body)["content"]).data.license
        known = licence in (None, "apache-2.0", "mit", "cc-by-4.0")
        return (200, {}) if known else (400, {"errors": [{"message": '"license" must be one of ...'}]})

    def create(self, body):
        asked = json.loads(body)
        if asked["organization"] != OWNER:
            return 403, {"error": "You may not create a model under this namespace"}
        name = f"{OWNER}/{asked['name']}"
        status = 409 if name in self.visibility else 200
        self.visibility.setdefault(name, asked["visibility"])
        return status, {"url": f"{self.url}/{name}"}

    def auth(self, body):
        return 200, {}

    def info(self, body):
        return 200, {"id": f"{OWNER}/model", "sha": f"{len(self.commits):040d}"}

    def preupload(self, body):
        def described(path):
            lfs, data = path.endswith(".safetensors"), self.files.get(path)
            oid = data and (hashlib.sha256(data) if lfs else hashlib.sha1(b"blob %d\0%b" % (len(data), data)))
            mode = "lfs" if lfs else "regular"
            return {"path": path, "uploadMode": mode, "shouldIgnore": False, "oid": oid and oid.hexdigest()}

        return 200, {"files": [described(file["path"]) for file in json.loads(body)["files"]]}

    def batch(self, body):
        upload = {"actions": {"upload": {"href": f"{self.url}/upload"}}}
        return 200, {"objects": [o if o["oid"] in self.blobs else o | upload for o in json.loads(body)["objects"]]}

    def upload(self, body):
        self.blobs[hashlib.sha256(body).hexdigest()] = body
        return 200, {}

    def commit(self, body):
        header, *lines = (json.loads(line)["value"] for line in body.splitlines())
        files = {f["path"]: self.blobs[f["oid"]] if "oid" in f else base64.b64decode(f["content"]) for f in lines}
        self.commits.append((header["summary"], self.files | files))
        return 200, {"commitUrl": f"{self.url}/{OWNER}/model/commit/{'0' * 40}", "commitOid": "0" * 40}

    def squash(self, body):
        self.commits[:] = [(json.loads(body)["message"], self.files)]
        return 200, {}


_ACTIONS = {
    "validate": "/api/validate-yaml",
    "create": "/api/repos/create",
    "auth": f"/api/models/{OWNER}/.+/auth-check/write",
    "preupload": f"/api/models/{OWNER}/.+/preupload/main",
    "batch": f"/{OWNER}/.+/info/lfs/objects/batch",
    "upload": "/upload",
    "commit": f"/api/models/{OWNER}/.+/commit/main",
    "squash": f"/api/models/{OWNER}/.+/super-squash/main",
    "info": f"/api/models/{OWNER}/.+",
}


@contextlib.contextmanager
def serve(monkeypatch):
    """Also points this process's client at it, which reads its variables only when it is imported."""
    hub = Hub()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            action = next((name for name, path in _ACTIONS.items() if re.fullmatch(path, self.path)), None)
            hub.actions.append(action)
            allowed = action in ("validate", "upload") or self.headers.get("Authorization") == f"Bearer {TOKEN}"
            refusal = 404 if action is None else hub.fault(action) if allowed else 401
            status, answer = (refusal, {"error": "no"}) if refusal else getattr(hub, action)(body)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

        do_GET = do_PUT = do_POST

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        for name, value in hub.variables.items():
            monkeypatch.setenv(name, value)
        patched = {"ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        for name, value in (patched | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield hub
        finally:
            server.shutdown()
            thread.join()
