"""A real registry on loopback that demands a token, and the images that tests put into it."""

import base64
import contextlib
import datetime
import gzip
import hashlib
import io
import json
import os
import platform
import subprocess
import tarfile
import threading
import time
import urllib.error
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import jwt
import zstandard
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.clients import tools
from tests.harness import free_port, wait_until
from tests.worker.rig import Link, Program, busybox_root

USER, PASSWORD = "puller", "correct-horse-battery"
LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
_OCI, _DOCKER = "application/vnd.oci.image.", "application/vnd.docker."
_MEDIA_TYPES = {
    "oci": (f"{_OCI}manifest.v1+json", f"{_OCI}config.v1+json", f"{_OCI}layer.v1.tar+"),
    "docker": (
        f"{_DOCKER}distribution.manifest.v2+json",
        f"{_DOCKER}container.image.v1+json",
        f"{_DOCKER}image.rootfs.diff.tar.",
    ),
}
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def layer(entries):
    """A tar file from {path: text, bytes, Link, Program or TarInfo}."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for path, entry in entries.items():
            member, data = entry if isinstance(entry, tarfile.TarInfo) else tarfile.TarInfo(), b""
            if isinstance(entry, Link):
                member.type, member.linkname = tarfile.SYMTYPE, entry.target
            elif isinstance(entry, Program):
                member.mode, data = 0o755, entry.data
            elif member is not entry:
                data = entry
            data = data.encode() if isinstance(data, str) else data
            member.name, member.size = path, len(data)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def busybox_layer():
    applets = busybox_root("sh", "cat", "ls", "id", "sleep", "env", "cp", "grep", "touch")["bin"]
    return layer({f"bin/{name}": entry for name, entry in applets.items()})


def path_with_pullers(*first):
    return {"PATH": ":".join(map(str, [*first, tools.pullers(), os.environ["PATH"]]))}


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Registry:
    """Anyone may pull from `public/…`. Everything else takes the login in `auth_file`.

    Token requests wait while `gate` is clear, which holds a pull up. `pulls` lists the repository of each.
    """

    def __init__(self, folder):
        self.folder = Path(folder)
        self.address, self.pulls, self.gate = f"127.0.0.1:{free_port()}", [], threading.Event()
        self.gate.set()
        self._program = tools.docker_registry()
        self._key = rsa.generate_private_key(65537, 2048)
        name, now = x509.Name.from_rfc4514_string("CN=tokens"), datetime.datetime.now(datetime.UTC)
        day = datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(name, name, self._key.public_key(), 1, now - day, now + day)
        self._certificate = builder.sign(self._key, hashes.SHA256())
        (self.folder / "tokens.pem").write_bytes(self._certificate.public_bytes(serialization.Encoding.PEM))
        self.auth_file = self.folder / "config.json"
        self.auth_file.write_text(json.dumps({"auths": {self.address: {"auth": LOGIN}}}))
        self._tokens = ThreadingHTTPServer(("127.0.0.1", 0), self._token_handler())
        threading.Thread(target=self._tokens.serve_forever, daemon=True).start()
        realm = f"http://127.0.0.1:{self._tokens.server_port}/token"
        token = {"realm": realm, "service": "tests", "issuer": "tests", "rootcertbundle": f"{self.folder}/tokens.pem"}
        storage = {"filesystem": {"rootdirectory": str(self.folder / "data")}}
        config = {"version": "0.1", "storage": storage, "http": {"addr": self.address}, "auth": {"token": token}}
        (self.folder / "registry.yml").write_text(json.dumps(config))
        self.start()

    def start(self):
        with (self.folder / "registry.log").open("ab") as log:
            command = [self._program, "serve", self.folder / "registry.yml"]
            self._popen = subprocess.Popen(command, stdout=log, stderr=log)

        def answers():
            assert self._popen.poll() is None, self.log
            with contextlib.suppress(urllib.error.URLError):
                return self._send("GET", "", "/v2/")

        wait_until(answers, "the registry")

    def stop(self):
        self._popen.kill()
        self._popen.wait()

    def close(self):
        self.gate.set()
        self.stop()
        self._tokens.shutdown()
        self._tokens.server_close()

    @property
    def log(self):
        return (self.folder / "registry.log").read_text()

    def downloads(self, path):
        """How many blobs of the repository have been fetched."""
        return self.log.count(f'"GET /v2/{path}/blobs/')

    def blob_file(self, digest):
        code = digest.removeprefix("sha256:")
        return self.folder / "data/docker/registry/v2/blobs/sha256" / code[:2] / code / "data"

    def push(self, path, *layers, tag=None, **details):
        """Returns the image's name, by digest."""
        return self.name(path, self.push_manifest(path, layers, tag, **details))

    def name(self, path, descriptor):
        return f"docker://{self.address}/{path}@{descriptor['digest']}"

    def push_manifest(self, path, layers, tag=None, env=(), compression="gzip", architecture=ARCHITECTURE, kind="oci"):
        manifest_type, config_type, layer_type = _MEDIA_TYPES[kind]
        runs_on = {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": [_digest(one) for one in layers]}
        config = json.dumps(runs_on | {"config": {"Env": list(env)}, "rootfs": rootfs}).encode()
        compress = zstandard.compress if compression == "zstd" else lambda data: gzip.compress(data, 1, mtime=0)
        manifest = {
            "config": self._push_blob(path, config, config_type),
            "layers": [self._push_blob(path, compress(one), layer_type + compression) for one in layers],
        }
        return self._push_document(path, manifest, manifest_type, tag) | {"platform": runs_on, "of": manifest}

    def push_index(self, path, manifests, tag=None):
        entries = [{key: value for key, value in one.items() if key != "of"} for one in manifests]
        return self.name(path, self._push_document(path, {"manifests": entries}, f"{_OCI}index.v1+json", tag))

    def _push_document(self, path, fields, media_type, tag):
        data = json.dumps({"schemaVersion": 2, "mediaType": media_type} | fields).encode()
        self._send("PUT", path, f"/v2/{path}/manifests/{tag or _digest(data)}", data, media_type)
        return {"mediaType": media_type, "digest": _digest(data), "size": len(data)}

    def _push_blob(self, path, data, media_type):
        place = urlsplit(self._send("POST", path, f"/v2/{path}/blobs/uploads/")["Location"])
        self._send("PUT", path, f"{place.path}?{place.query}&digest={_digest(data)}", data)
        return {"mediaType": media_type, "digest": _digest(data), "size": len(data)}

    def _send(self, method, path, target, data=None, media_type="application/octet-stream"):
        headers = {"Authorization": f"Bearer {self._token(path, ['pull', 'push'])}", "Content-Type": media_type}
        with _open(urllib.request.Request(f"http://{self.address}{target}", data, headers, method=method)) as reply:
            return reply.headers

    def _token(self, path, actions):
        now = int(time.time())
        claims = {"iss": "tests", "aud": "tests", "sub": USER, "jti": uuid.uuid4().hex}
        claims |= {"iat": now, "nbf": now - 60, "exp": now + 300}
        claims["access"] = [{"type": "repository", "name": path, "actions": actions}]
        chain = [base64.b64encode(self._certificate.public_bytes(serialization.Encoding.DER)).decode()]
        return jwt.encode(claims, self._key, "RS256", {"x5c": chain})

    def _token_handler(registry):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                path = parse_qs(urlsplit(self.path).query).get("scope", ["::"])[0].split(":")[1]
                registry.pulls.append(path)
                registry.gate.wait(100)
                login = self.headers.get("Authorization", "").removeprefix("Basic ")
                if login and login != LOGIN:
                    # A careless server repeats what it was sent.
                    said = f"bad login {login} {base64.b64decode(login).decode()}"
                    status, body = 403, {"errors": [{"code": "DENIED", "message": said}]}
                else:
                    actions = ["pull"] if login or path.startswith("public/") else []
                    status, body = 200, {"token": registry._token(path, actions)}
                with contextlib.suppress(OSError):
                    self.send_response(status)
                    self.send_header("Content-Type", "application/json")
                    self.end_headers()
                    self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        return Handler
