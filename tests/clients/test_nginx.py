"""Clients, bots and the dashboard behind real nginx: with the manual's recipes, and with defaults and faults."""

import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
from google.longrunning import operations_pb2
from grpc_health.v1 import health_pb2

from matchyard.client import Client, Command, JobState
from matchyard.client.blobs import Blobs
from matchyard.client.logs import JOBS
from matchyard.common.errors import ProxyError, ProxyTooLarge
from matchyard.common.limits import MIB, TOKEN_CHARS_MAX
from matchyard.protos import jobs_pb2
from matchyard.storage.digests import SHA256, Digest
from tests.access.certificates import LOOPBACK, Authority, client_context
from tests.access.issuers import HEAD, signed, write_config
from tests.access.secured import new_token
from tests.clients.bazel import EXAMPLE
from tests.clients.nginx import ERROR_STATUSES, Nginx
from tests.harness import program, wait_until
from tests.web.visits import Site

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]

HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
OPERATIONS = operations_pb2.Operation.DESCRIPTOR.file.services_by_name["Operations"]
# A bot that nginx cuts off keeps its session for as long as a slow test takes.
PATIENT = ["--bot-timeout", "10m"]


@pytest.fixture
def nginx(tmp_path):
    with contextlib.closing(Nginx(tmp_path / "nginx")) as nginx:
        yield nginx


@pytest.fixture
def pool():
    """Ask for it before `client`, whose closing ends the threads."""
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def client(nginx):
    with Client(nginx.address) as client:
        yield client


class Steps:
    """A command that runs each line of shell once the test lets it. The first runs at once."""

    def __init__(self, folder, *lines, **options):
        self._folder, self._taken = folder, 0
        waits = [f"until [ -e {folder}/step-{n} ]; do sleep 0.05; done; {line}" for n, line in enumerate(lines)]
        self.command = Command(["sh", "-c", "; ".join(waits)], **options)
        self.take()

    def take(self):
        (self._folder / f"step-{self._taken}").touch()
        self._taken += 1


def collect(pool, items):
    """A list that a thread fills, and that thread's future."""
    collected = []
    return collected, pool.submit(lambda: [collected.append(item) for item in items])


def text_of(chunks, stream="stdout"):
    return b"".join(chunk.data for chunk in chunks if chunk.stream == stream)


def follow_tls_recipe(farm, nginx):
    """Returns the authority's certificate. The farm has a bot, and takes only callers with a token."""
    authority = Authority(farm.folder / "authority")
    config = write_config(farm.folder, HEAD + 'key = "issuer.key"')
    public_url = f"https://localhost:{nginx.port}/farm"
    server = farm.start_server("--auth", "--config", config, "--public-url", public_url, http=True)
    nginx.follow_recipe(server, authority.issue("nginx", LOOPBACK))
    through = ["--remote", f"grpcs://{nginx.address}", "--server-cert", authority.cert]
    farm.start_bot("one", *through, "--auth-token", new_token(farm, "lab", "bot"))
    return authority.cert


def copy_a_large_file(farm, *flags):
    (farm.folder / "in").mkdir()
    (farm.folder / "in" / "large").write_bytes(data := os.urandom(5 * MIB))
    script = "(cat large; echo) > copy; echo copied"
    done = farm.cli(*flags, "execute", "command", "--output", "copy", "in", "--", "sh", "-c", script)
    assert "copied" in done.stdout
    assert (farm.folder / "copy").read_bytes() == data + b"\n"


def test_the_recipe_with_tls_serves_the_command_line_a_bot_and_the_dashboard(farm, nginx):
    cert = follow_tls_recipe(farm, nginx)
    (token := farm.folder / "jwt").write_text(signed(padding="x" * 11_700))
    assert TOKEN_CHARS_MAX - 200 < len(token.read_text()) <= TOKEN_CHARS_MAX
    copy_a_large_file(farm, "--remote", f"grpcs://{nginx.address}", "--server-cert", cert, "--auth-token", token)

    site = Site(f"https://localhost:{nginx.port}", tls=client_context(cert))
    login = site.post("/farm/login", token=token.read_text())
    assert (login.status, login.headers["location"]) == (303, "/farm/")
    assert "Secure" in login.headers["set-cookie"]
    cookie = {"cookie": "; ".join(line.partition(";")[0] for line in login.headers.get_all("set-cookie"))}
    assert "copied" in site.get("/farm/jobs/1", cookie).text
    assert site.get("/farm/jobs/1", cookie | {"host": "elsewhere.example"}).status == 403


def test_the_recipe_without_tls_serves_the_command_line_a_bot_and_the_dashboard(farm, nginx, client):
    site = Site(f"http://localhost:{nginx.web_port}")
    nginx.follow_recipe(farm.start_server("--public-url", f"{site.url}/farm", http=True))
    farm.start_bot("one", "--remote", nginx.address)
    copy_a_large_file(farm, "--remote", nginx.address)
    assert "copied" in site.get("/farm/jobs/1", {"x-padding": "x" * 16_000}).text

    waiting = client.jobs.submit(Command(["true"], needs={"os": "none"}))
    assert site.post(f"/farm/jobs/{waiting}/cancel").status == 303
    assert client.jobs.get(waiting).state is JobState.CANCELLED

    large_header = (("x-padding", "x" * 20_000),)
    replies = client.connection.stream(JOBS, "WatchJobs", jobs_pb2.JobIds(ids=[waiting]), headers=large_header)
    assert [job.id for reply in replies for job in reply.jobs] == [waiting]


def test_bazel_builds_through_the_recipe_and_its_metadata_arrives(bazel, farm, nginx):
    program("gcc")
    bazel.load(EXAMPLE)
    cert = follow_tls_recipe(farm, nginx)
    token = new_token(farm, "ann", "client")
    flags = [f"--tls_certificate={cert}", f"--remote_header=authorization=Bearer {token.read_text()}"]
    build = bazel.run("build", "//:factor", "--remote_retries=0", *flags, remote=f"grpcs://{nginx.address}")
    assert build.runners == {"remote": 4}
    assert subprocess.check_output([bazel.bin / "factor", "91"], text=True) == "91: 7 13\n"
    jobs = farm.json("--auth-token", token, "job", "list")
    mnemonics = sorted(tag for job in jobs for tag in job["tags"] if tag.startswith("mnemonic="))
    assert mnemonics == ["mnemonic=CCompile"] * 3 + ["mnemonic=CLink"]


def test_heartbeats_keep_quiet_streams_open_for_longer_than_nginxs_default(
    farm, postgres, s3, released, nginx, pool, client
):
    """Takes nginx's 60 seconds. The streams pass through a second replica as well."""
    farm.env |= s3.env
    flags = ["--store", postgres.new_database(), "--blobs", s3.new_bucket()]
    farm.start_server(*flags)
    nginx.pass_to(farm.start_server(*flags, name="follower"))
    farm.start_bot("one", "--remote", nginx.address)
    steps = Steps(farm.folder, "echo first", "echo last")
    job = client.jobs.submit(steps.command)
    waiting = client.jobs.submit(Command(["true"]), after=job)
    old_wait, old_logs = (
        pool.submit(farm.cli, "--remote", nginx.address, "job", *command, job, env=released, timeout=300)
        for command in (["wait"], ["logs", "-f"])
    )
    executed = pool.submit(client.execute, steps.command)
    running = wait_until(lambda: [found for found in client.jobs.list(state="RUNNING") if not found.submitted])[0]
    with grpc.insecure_channel(nginx.address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = operations_pb2.ListOperationsRequest(filter="done=false")
        listed = client.connection.call(OPERATIONS, "ListOperations", request).operations
        [name] = [one.name for one in listed if one.name.startswith(f"operations/{running.id}-")]

        # These three make one call each, and would raise if it were reset.
        raw = client.connection.stream
        lists, watching = collect(pool, raw(JOBS, "WatchJobs", jobs_pb2.JobIds(ids=[job])))
        pieces, reading = collect(pool, raw(JOBS, "ReadLog", jobs_pb2.ReadLogRequest(id=waiting, follow=True)))
        statuses, checking = collect(pool, health := raw(HEALTH, "Watch", health_pb2.HealthCheckRequest()))
        chunks, following = collect(pool, client.jobs.logs(job, follow=True))
        wait_until(lambda: lists and statuses and chunks, "the streams to open")

        # The one call that can have no heartbeat shows when nginx has run out of patience.
        wait = channel.unary_unary("/google.longrunning.Operations/WaitOperation")
        with pytest.raises(grpc.RpcError):
            wait(operations_pb2.WaitOperationRequest(name=name).SerializeToString())
    steps.take()
    assert not checking.done()
    health.cancel()
    for future in (watching, reading, checking, following):
        future.result(60)
    assert executed.result(60).stdout == text_of(chunks) == b"first\nlast\n"
    assert "COMPLETED" in old_wait.result(60).stderr
    assert (old_logs.result(60).stdout, old_logs.result().stderr) == ("first\nlast\n", "")
    assert nginx.timeouts() == ["WaitOperation"]
    assert all(chunk.data for chunk in chunks)
    assert jobs_pb2.JobList() in lists
    assert len(pieces) >= 2 and all(piece == jobs_pb2.LogChunk(attempt=1) for piece in pieces)
    assert len(statuses) >= 3 and {reply.status for reply in statuses} == {health_pb2.HealthCheckResponse.SERVING}


@pytest.mark.parametrize("version", ["current", "released"])
def test_streams_resume_after_any_reset_with_nothing_lost_or_repeated(request, farm, nginx, pool, client, version):
    """nginx gives up long before a heartbeat is due. The released server sends none for jobs and logs."""
    env = request.getfixturevalue("released") if version == "released" else None
    nginx.pass_to(farm.start_server(*PATIENT, env=env), "grpc_read_timeout 1s;")
    farm.start_bot("one")
    streams = {"WatchJobs", "ReadLog", "WaitExecution"}

    def time_out():
        before = len(nginx.timeouts())
        wait_until(lambda: streams <= set(nginx.timeouts()[before:]), "each stream to time out")

    def restart():
        nginx.close()
        nginx.start()

    def refuse(status):
        before = {method: nginx.answers(status, method) for method in streams}
        nginx.answer_with(status)
        wait_until(lambda: all(nginx.answers(status, method) > before[method] for method in streams), f"{status}s")
        nginx.answer_with(None)

    faults = [time_out, nginx.reload, restart, *(lambda status=status: refuse(status) for status in ERROR_STATUSES)]
    steps = Steps(farm.folder, *(f"echo out {n}; echo err {n} >&2" for n in range(len(faults) + 2)))
    job = client.jobs.submit(steps.command)
    states, watching = collect(pool, client.jobs.watch(job))
    chunks, following = collect(pool, client.jobs.logs(job, follow=True))
    shown = bytearray()
    executed = pool.submit(
        client.execute, steps.command, on_output=lambda stream, data: shown.extend(data * (stream == "stdout"))
    )

    def wait_for_line(number):
        line = f"out {number}".encode()
        wait_until(lambda: following.done() or executed.done() or (line in text_of(chunks) and line in shown), line)

    for number, fault in enumerate(faults):
        wait_for_line(number)
        fault()
        steps.take()
    wait_for_line(len(faults))
    steps.take()
    watching.result(60), following.result(60)
    assert executed.result(60).exit_code == 0
    expected = b"".join(b"out %d\n" % n for n in range(len(faults) + 2))
    assert text_of(chunks) == shown == expected
    assert text_of(chunks, "stderr") == expected.replace(b"out", b"err")
    assert [one.state for one in states if one.state is not JobState.PENDING] == [JobState.RUNNING, JobState.COMPLETED]
    assert [len(one.attempts) for one in client.jobs.list()] == [1, 1]


def test_a_download_that_the_proxy_resets_resumes(farm, nginx, client, monkeypatch):
    nginx.follow_recipe(farm.start_server(http=True))
    reads, stream = [], client.connection.stream
    monkeypatch.setattr(client.connection, "stream", lambda *call: reads.append(call[2].read_offset) or stream(*call))
    blobs, digest = Blobs(client.connection), Digest.of(data := os.urandom(60 * MIB), SHA256)
    blobs.upload({digest: data})
    pieces = blobs.stream(digest)
    start = next(pieces)
    nginx.reload()
    assert start + b"".join(pieces) == data
    assert len(reads) == 2 and reads[1] > 0


@pytest.mark.parametrize("status", [404, 502])
def test_a_bot_keeps_its_job_while_the_proxy_refuses_its_session_logs_and_transfers(farm, nginx, pool, status):
    nginx.pass_to(farm.start_server(*PATIENT))
    bot = farm.start_bot("one", "--remote", nginx.address)
    lines = ["echo before", "echo during", "head -c 500000 /dev/zero > out"]
    steps = Steps(farm.folder, *lines, outputs=["out"])
    with Client(farm.address) as direct:
        job = direct.jobs.submit(steps.command)
        chunks, following = collect(pool, direct.jobs.logs(job, follow=True))
        wait_until(lambda: chunks, "the job to start")

        def refuse(*methods):
            nginx.answer_with(status)
            nginx.reload()  # Ends the update that the server holds open.
            steps.take()
            wait_until(lambda: all(nginx.answers(status, method) >= 2 for method in methods), f"{methods} to fail")
            nginx.answer_with(None)

        refuse("UpdateBotSession", "AppendLog")
        wait_until(lambda: text_of(chunks) == b"before\nduring\n", "the live log to go on")
        refuse("FindMissingBlobs")
        ended = direct.jobs.wait(job, 60)
        following.result(60)
    assert (ended.state, len(ended.attempts), len(ended.outputs)) == (JobState.COMPLETED, 1, 1)
    assert bot.popen.poll() is None and bot.log.count("registered") == 1


def test_an_output_over_the_proxys_limit_fails_once_and_says_how_to_lift_it(farm, nginx):
    nginx.pass_to(farm.start_server())
    bot = farm.start_bot("one", "--remote", nginx.address)
    (farm.folder / "in").mkdir()
    script = f"echo run >> {farm.folder}/runs; head -c {3 * MIB} /dev/urandom > out"
    failed = farm.cli("execute", "command", "--output", "out", "in", "--", "sh", "-c", script, check=False)
    assert failed.returncode != 0
    assert "a proxy at" in failed.stderr and "client_max_body_size 0" in failed.stderr
    assert (farm.folder / "runs").read_text() == "run\n"
    assert bot.popen.poll() is None


def test_results_that_together_are_over_the_proxys_limit_all_arrive(farm, nginx):
    """Small outputs travel in the bot's updates, and pile up there during an outage."""
    nginx.pass_to(farm.start_server(*PATIENT))
    farm.start_bot("one", "--remote", nginx.address, "--slots", "20")
    steps = Steps(farm.folder, "echo started", "head -c 60000 /dev/urandom > out; mktemp -p $ENDED", outputs=["out"])
    (ended := farm.folder / "ended").mkdir()
    with Client(farm.address) as direct:
        ids = direct.jobs.submit_group([replace(steps.command, env={"ENDED": str(ended)})] * 20)
        wait_until(lambda: all(direct.jobs.output(job)[0] for job in ids), "the jobs to start")
        nginx.answer_with(502)
        nginx.reload()
        steps.take()
        wait_until(lambda: len(list(ended.iterdir())) == 20, "the commands to end")
        refused = nginx.answers(502, "UpdateBotSession")
        wait_until(lambda: nginx.answers(502, "UpdateBotSession") > refused + 1, "the results to pile up")
        nginx.answer_with(None)
        jobs = direct.jobs.wait_many(ids, 60)
    assert {(job.state, len(job.attempts)) for job in jobs} == {(JobState.COMPLETED, 1)}


def test_an_input_over_the_proxys_limit_says_how_to_lift_it_and_small_ones_pass(farm, nginx, client, tmp_path):
    nginx.pass_to(farm.start_server())
    (folder := tmp_path / "in").mkdir()
    for number in range(10):
        (folder / str(number)).write_bytes(os.urandom(MIB // 4))
    client.download(client.upload(folder), tmp_path / "back")
    assert nginx.answers(413, "BatchUpdateBlobs")
    assert all((tmp_path / "back" / path.name).read_bytes() == path.read_bytes() for path in folder.iterdir())

    (folder / "large").write_bytes(os.urandom(3 * MIB))
    with pytest.raises(ProxyTooLarge, match=r"a proxy at .* `client_max_body_size 0`"):
        client.upload(folder)


def test_a_live_log_with_a_burst_over_the_proxys_limit_goes_on(farm, nginx, pool, client):
    nginx.pass_to(farm.start_server())
    farm.start_bot("one", "--remote", nginx.address)
    job = client.jobs.submit(Steps(farm.folder, f"head -c {3 * MIB} /dev/zero", "true").command)
    chunks, _ = collect(pool, client.jobs.logs(job, follow=True))
    wait_until(lambda: len(text_of(chunks)) == 3 * MIB, "all of the burst")
    assert nginx.answers(413, "AppendLog")


def test_a_client_of_something_that_is_no_server_fails_at_once_and_says_what_answered(farm, nginx, client):
    server = farm.start_server(http=True)
    nginx.pass_to(server)
    nginx.answer_with(404)
    for command in (["job", "list"], ["job", "wait", "1"], ["job", "logs", "-f", "1"]):
        before = nginx.answers(404)
        failed = farm.cli("--remote", nginx.address, *command, check=False)
        assert failed.returncode != 0 and f"a proxy or web server at {nginx.address} answered" in failed.stderr
        assert nginx.answers(404) == before + 1
    with pytest.raises(ProxyError):
        client.fleet.list()

    failed = farm.cli("--remote", server.http, "job", "list", check=False)
    assert "speaks HTTP/1, not gRPC" in failed.stderr
