"""Real Bazel's actions in persistent workers: javac, which speaks proto, and a script that speaks JSON."""

import subprocess

import pytest

from tests.access.secured import new_token
from tests.harness import ROOT, program
from tests.worker.rig import need_bwrap
from tests.worker.scripted import SOURCE, workers_of

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

JSON_RULE = """
def _run(ctx):
    out, code = ctx.actions.declare_file(ctx.label.name), ctx.actions.args()
    code.add("open('%s', 'w').write(IDENTITY)" % out.path)
    code.set_param_file_format("multiline")
    code.use_param_file("@%s", use_always = True)
    requirements = {"supports-workers": "1", "requires-worker-protocol": "json"}
    ctx.actions.run(
        executable = ctx.file.tool, arguments = ["--json", code], inputs = ctx.files.after, outputs = [out],
        mnemonic = "Script", execution_requirements = requirements,
    )
    return [DefaultInfo(files = depset([out]))]

run = rule(_run, attrs = {"after": attr.label_list(), "tool": attr.label(allow_single_file = True)})
"""
MORE_TARGETS = """
load(":json.bzl", "run")
load("//:javac.bzl", "jar")

JSON = {"persistentWorkerProtocol": "json"}
run(name = "first", tool = "worker.py", exec_properties = JSON)
run(name = "second", tool = "worker.py", exec_properties = JSON, after = [":first"])
jar(name = "broken", srcs = ["Broken.java"], deps = ["//:hello"])
"""


def test_workers_are_reused_in_the_sandbox_and_each_user_has_their_own(bazel, farm):
    need_bwrap()
    program("javac")
    farm.start_server("--auth")
    flags = ["--sandbox", "bwrap", "--persistent-workers", "4", "--parent", "team"]
    bot = farm.start_bot("one", *flags, "--auth-token", new_token(farm, "lab", "bot", ["team"]))
    bazel.load(ROOT / "examples" / "javac-worker")
    (more := bazel.workspace / "more").mkdir()
    files = {
        "BUILD": MORE_TARGETS,
        "json.bzl": JSON_RULE,
        "worker.py": SOURCE,
        "Broken.java": "class Broken { Gone a; }",
    }
    for name, text in files.items():
        (more / name).write_text(text)
    (more / "worker.py").chmod(0o755)

    def build(user, *targets):
        token = new_token(farm, user, "client", ["team"])
        flags = ["--remote_instance_name=team", f"--remote_header=authorization=Bearer {token.read_text()}"]
        flags += ["--experimental_remote_mark_tool_inputs", "--keep_going"]
        output = bazel.run("build", *targets, *flags, remote=farm.address, check=False).output
        asking = ["--auth-token", token, "--instance-name", "team", "job"]
        ids = [job["id"] for job in farm.json(*asking, "list") if job["user"] == user]
        assert ids, output
        return output, {job["name"]: job for job in farm.json(*asking, "show", *ids)}

    output, jobs = build("ann", "//:hello", "//:greeting", "//more:all")
    requests = {"//:greeting": 1, "//:hello": 2, "//more:broken": 3, "//more:first": 1, "//more:second": 2}
    assert {name: job["notes"] for name, job in jobs.items()} == {"//:worker": []} | {
        name: [f"it ran in a persistent worker, as request {number}"] for name, number in requests.items()
    }, output
    assert "Broken.java:1: error: cannot find symbol" in output
    assert (bazel.bin / "more/first").read_text() == (bazel.bin / "more/second").read_text()
    jars = f"{bazel.bin}/hello.jar:{bazel.bin}/greeting.jar"
    assert subprocess.check_output(["java", "-cp", jars, "Hello"], text=True) == "Hello, worker\n"
    [javac] = [worker for worker in workers_of(bot) if worker.name() == "java"]
    assert javac.cwd() == "/matchyard"

    _, jobs = build("bob", "//more:broken")
    assert jobs["//more:broken"]["notes"] == ["it ran in a persistent worker, as request 1"]
    assert len(workers_of(bot)) == 3
