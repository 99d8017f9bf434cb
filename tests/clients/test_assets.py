"""Unmodified Bazel, Please and BuildStream get their files from the server, and again once the origin is gone."""

import hashlib

import pytest

from tests.access.certificates import LOOPBACK, Authority
from tests.clients import tools
from tests.clients.checkout import Checkout
from tests.clients.offline import offline
from tests.origin import Origin, sri

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

DATA = b"a dependency\n"
SHA256 = hashlib.sha256(DATA).hexdigest()
RULE = """
def _fetched(ctx):
    ctx.download(ctx.attr.url, "file", integrity = ctx.attr.integrity, canonical_id = ctx.attr.url)
    ctx.file("BUILD", "exports_files(['file'])")

fetched = repository_rule(_fetched, attrs = {"url": attr.string(), "integrity": attr.string()})
"""


@pytest.mark.slow
def test_bazel_downloads_through_the_server(bazel, farm):
    authority = Authority(farm.folder / "tls")
    with Origin({"/dep": DATA, "/plain": b"plain"}, tls=authority.issue("origin", LOOPBACK)) as origin:
        farm.start_server("--fetch-from", f"localhost:{origin.server_port}", env={"SSL_CERT_FILE": str(authority.cert)})
        farm.start_bot("bot")
        repositories = {"dep": ("dep", sri(DATA, "sha384")), "plain": ("plain", ""), "absent": ("absent", "")}
        repositories["wrong"] = "plain", sri(b"other")
        rules = "".join(
            f"fetched(name = '{name}', url = '{origin.url}/{path}', integrity = '{integrity}')\n"
            for name, (path, integrity) in repositories.items()
        )
        roots = {
            7: ("WORKSPACE", "load('//:rule.bzl', 'fetched')"),
            9: ("MODULE.bazel", "fetched = use_repo_rule('//:rule.bzl', 'fetched')"),
        }
        root, load = roots[bazel.major_version]
        copies = "".join(
            f"genrule(name = '{n}', srcs = ['@{n}//:file'], outs = ['{n}.txt'], cmd = 'cp $< $@')\n"
            for n in repositories
        )
        bazel.load({"rule.bzl": RULE, "BUILD": copies, root: f"{load}\n{rules}"})
        flags = [f"--{flag}=grpc://{farm.address}" for flag in ("remote_executor", "experimental_remote_downloader")]
        flags += ["--repository_cache=", "--norepository_disable_download"]

        bazel.run("build", *flags, "//:dep", "//:plain")
        assert [(bazel.bin / name).read_bytes() for name in ("dep.txt", "plain.txt")] == [DATA, b"plain"]
        assert [one["user-agent"] for _, one in origin.requests] == ["matchyard"] * 2
        for name, words in [("absent", "the origin answered 404"), ("wrong", f"its checksum is {sri(b'plain')}")]:
            failed = bazel.run("build", *flags, f"//:{name}", check=False)
            assert failed.popen.returncode and words in failed.output and not (bazel.bin / f"{name}.txt").exists()

    farm.server.restart()
    bazel.clean()
    (bazel.workspace / "rule.bzl").write_text(RULE.replace("    ctx.file", "    print('fetched again')\n    ctx.file"))
    assert "fetched again" in bazel.run("build", *flags, "//:dep").output
    assert (bazel.bin / "dep.txt").read_bytes() == DATA


@pytest.fixture
def plz():
    return tools.please(), "--noupdate", "--plain_output"


@offline
def test_pleases_remote_file_is_downloaded_by_the_server(plz, farm, tmp_path):
    def build(user, name, path="/dep", check=True):
        """A rule of another name is not in the action cache."""
        config = f"[please]\nselfupdate = false\n[remote]\nurl = {farm.address}\n"
        config += "secure = false\ninstance = main\nnumexecutors = 2\n"
        hashes = [SHA256] if path == "/dep" else []
        rule = f"remote_file(name = '{name}', url = '{origin.url}{path}', out = '{name}.txt', hashes = {hashes})"
        project = Checkout(tmp_path / user, {".plzconfig": config, "BUILD": rule})
        return project.run(*plz, "build", f"//:{name}", check=check), project / f"plz-out/gen/{name}.txt"

    with Origin({"/dep": DATA}) as origin:
        farm.start_server("--fetch-from", origin.host)
        assert build("first", "one")[1].read_bytes() == DATA
        assert [one["user-agent"] for _, one in origin.requests] == ["matchyard"]
        failed, output = build("second", "absent", "/absent", check=False)
        assert failed.returncode and not output.exists()
        assert "the origin answered 404" in failed.stdout
    assert build("third", "two")[1].read_bytes() == DATA


@pytest.mark.slow
def test_buildstream_shares_artifacts_and_sources(farm, tmp_path):
    bst = tools.bst()
    farm.start_server()
    servers = f"  servers:\n  - url: http://{farm.address}\n    push: true\n"

    def user(name):
        element = f"kind: import\nsources:\n- kind: remote\n  url: origin:dep\n  ref: {SHA256}\n"
        project = f"name: example\nmin-version: 2.0\naliases:\n  origin: {origin.url}/\n"
        files = {
            "project.conf": project,
            "dep.bst": element,
            "user.conf": f"artifacts:\n{servers}source-caches:\n{servers}",
        }
        checkout = Checkout(tmp_path / name, files)

        def run(*arguments):
            printed = checkout.run(bst, "--config", "user.conf", "--no-interactive", *arguments).stdout
            assert "Failed to initialize remote" not in printed, printed

        return checkout, run

    with Origin({"/dep": DATA}) as origin:
        user("first")[1]("build", "dep.bst")
    checkout, run = user("second")
    run("artifact", "pull", "dep.bst")
    run("artifact", "checkout", "dep.bst", "--directory", "built")
    assert (checkout / "built/dep").read_bytes() == DATA
    checkout, run = user("third")
    run("source", "checkout", "dep.bst", "--directory", "sources")
    assert [path.read_bytes() for path in (checkout / "sources").rglob("*") if path.is_file()] == [DATA]
