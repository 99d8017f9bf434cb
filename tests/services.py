"""A real PostgreSQL and a real S3 server, on loopback, for tests and benchmarks."""

import contextlib
import hashlib
import hmac
import http.client
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from tests.clients.tools import weed
from tests.harness import free_port, lacking, wait_until


class _Service:
    """Use as a context manager. Its data and port last from `stop` to the next `start`."""

    def __init__(self):
        # Not under pytest's own folder, which another user cannot enter.
        self.folder = Path(tempfile.mkdtemp(prefix="matchyard-test-"))
        self.port = free_port()
        self.popen = None
        self._numbers = itertools.count()

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def _launch(self, command, is_ready, **options):
        def ready():
            assert self.popen.poll() is None, f"{command[0]} exited:\n{self.log[-4000:]}"
            return is_ready()

        with (self.folder / "log").open("ab") as log:
            self.popen = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.folder, **options
            )
        wait_until(ready, f"{command[0]} to serve", 100)
        return self

    def _signal(self, number):
        if self.popen:
            self.popen.send_signal(number)
            self.popen.wait(60)
            self.popen = None

    def restart(self):
        self.stop()
        return self.start()

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()


def _postgres_programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = found[-1] if found else shutil.which("initdb") or lacking("PostgreSQL is not installed")
    return Path(initdb).resolve().parent


class Postgres(_Service):
    """With `fsync` it commits as a real installation does, which a benchmark needs and a test does not."""

    def __init__(self, fsync=False):
        self._programs, self._fsync = _postgres_programs(), fsync
        super().__init__()
        self._as_user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            user = pwd.getpwnam("nobody")
            self._as_user = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            os.chown(self.folder, user.pw_uid, user.pw_gid)

    def url(self, database):
        return f"postgresql://matchyard@127.0.0.1:{self.port}/{database}"

    def start(self):
        data = self.folder / "data"
        if not data.exists():
            initdb = [self._programs / "initdb", "-D", data, "-U", "matchyard", "-A", "trust", "-E", "UTF8"]
            done = subprocess.run(
                [*initdb, "--no-locale", "--no-sync"], capture_output=True, text=True, cwd=self.folder, **self._as_user
            )
            assert done.returncode == 0, done.stderr
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        settings["fsync"] = "on" if self._fsync else "off"
        command = [self._programs / "postgres", "-D", data, *(f"--{key}={value}" for key, value in settings.items())]
        return self._launch(command, self._is_ready, **self._as_user)

    def stop(self):
        """Ends open sessions, as `pg_ctl stop` does."""
        self._signal(signal.SIGINT)

    def execute(self, url, statement):
        import psycopg

        with psycopg.connect(url, autocommit=True, connect_timeout=10) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, encoding="UTF8"):
        name = f"test{next(self._numbers)}"
        self.execute(self.url("postgres"), f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'")
        return self.url(name)

    def _is_ready(self):
        import psycopg

        with contextlib.suppress(psycopg.OperationalError):
            return self.execute(self.url("postgres"), "SELECT 1")


class S3(_Service):
    """SeaweedFS. `env` has the variables that point a client at it. A start takes about 20 s."""

    KEY, SECRET, REGION, BUCKET = "test-key", "test-secret", "us-east-1", "matchyard"

    def __init__(self):
        self._program = weed()
        super().__init__()
        names = ["s3.port.grpc", *(f"{p}.port{k}" for p in ("master", "volume", "filer") for k in ("", ".grpc"))]
        self._ports = {"s3.port": self.port} | {name: free_port() for name in names}
        self.env = {
            "AWS_ACCESS_KEY_ID": self.KEY,
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
            "AWS_REGION": self.REGION,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "NO_PROXY": "127.0.0.1",
        }

    def start(self):
        flags = self._ports | {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "s3": "true",
            "s3.port.iceberg": 0,
            "s3.localSocket": self.folder / "s3.sock",
            "filer.localSocket": self.folder / "filer.sock",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 2048,
            "volume.max": 64,
            "volume.minFreeSpace": "100MiB",
        }
        command = [self._program, "server", *(f"-{key}={value}" for key, value in flags.items())]
        return self._launch(command, self._is_ready, env=self.env | {"HOME": str(self.folder)})

    def stop(self):
        self._signal(signal.SIGKILL)
        for name, port in self._ports.items():
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

    def new_bucket(self):
        """An empty place for blobs. It is a prefix, because SeaweedFS is slow to set up a bucket."""
        return f"s3://{self.BUCKET}/test{next(self._numbers)}"

    def _is_ready(self):
        with contextlib.suppress(OSError, http.client.HTTPException):
            self._request("PUT", f"/{self.BUCKET}")
            # It takes one object early, and holds up the next until it has made all its volumes.
            return all(self._request("PUT", f"/{self.BUCKET}/ready", bytes(100_000)) == 200 for _ in range(3))

    def _request(self, method, path, body=b""):
        """Signed with AWS Signature Version 4. Returns the status."""
        when = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
        body_hash = hashlib.sha256(body).hexdigest()
        headers = {"host": f"127.0.0.1:{self.port}", "x-amz-content-sha256": body_hash, "x-amz-date": when}
        signed, scope = ";".join(headers), f"{when[:8]}/{self.REGION}/s3/aws4_request"
        canonical = "\n".join([method, path, "", *(f"{k}:{v}" for k, v in headers.items()), "", signed, body_hash])
        text = "\n".join(["AWS4-HMAC-SHA256", when, scope, hashlib.sha256(canonical.encode()).hexdigest()])
        key = f"AWS4{self.SECRET}".encode()
        for part in (*scope.split("/"), text):
            key = hmac.digest(key, part.encode(), "sha256")
        credential = f"Credential={self.KEY}/{scope}, SignedHeaders={signed}, Signature={key.hex()}"
        # A request that comes while it is starting may never be answered.
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=2)) as connection:
            connection.request(method, path, body, headers | {"authorization": f"AWS4-HMAC-SHA256 {credential}"})
            return connection.getresponse().status
