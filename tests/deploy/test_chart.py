"""The Helm chart on a real API server, with its pods' commands run as processes."""

import contextlib
import json
import re
import subprocess
import tomllib
from urllib.parse import urlsplit

import pytest

from matchyard.common.units import parse_duration
from matchyard.scheduler.access.tokens import new_token
from tests.access.certificates import LOOPBACK, Authority, client_context
from tests.access.secured import wait_for_log
from tests.clients import tools
from tests.deploy.cluster import CHART, Cluster, Node
from tests.harness import ROOT, wait_until
from tests.web.visits import Site
from tests.worker.rig import need_bwrap

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("chart"), pytest.mark.timeout(400)]

REQUIRED = {"image": "localhost/matchyard:1", "tls": {"secret": "tls"}, "tokens": {"secret": "tokens"}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster.start()


class Namespace:
    """Holds the Secrets that the chart needs, and calls the installation as its administrator."""

    def __init__(self, cluster, farm, name, policy, **secrets):
        self._farm, self._name, self._authority = farm, name, Authority(farm.folder / "authority")
        labels = {f"pod-security.kubernetes.io/{mode}": policy for mode in ("enforce", "warn")}
        cluster.create("/api/v1/namespaces", name, labels)
        files = zip(("tls.crt", "tls.key"), self._authority.issue("farm", LOOPBACK), strict=True)
        secrets["tls"] = {key: path.read_text() for key, path in [*files, ("ca.crt", self._authority.cert)]}
        secrets["tokens"] = {key: new_token() for key in ("bots", "metrics", "admin")}
        (farm.folder / "admin").write_text(secrets["tokens"]["admin"])
        for secret, data in secrets.items():
            cluster.create(f"/api/v1/namespaces/{name}/secrets", secret, stringData=data)

    def cli(self, server, *arguments):
        flags = ["--remote", f"localhost:{server.ports['grpc']}", "--server-cert", self._authority.cert]
        return self._farm.cli(*flags, "--auth-token", "admin", *arguments).stdout.strip()

    def start_server(self, node, pod):
        server = node.run(pod)
        wait_for_log(server, "serving on")
        trust = client_context(self._authority.cert)
        for kind in ("startup", "liveness", "readiness"):
            probe = pod["spec"]["containers"][0][f"{kind}Probe"]["httpGet"]
            site = Site(f"{probe['scheme'].lower()}://127.0.0.1:{server.ports[probe['port']]}", tls=trust)
            wait_until(lambda site=site, probe=probe: site.get(probe["path"]).status == 200, f"the {kind} probe")
        return server


def test_one_server_is_installed_and_upgraded_and_keeps_its_jobs(cluster, farm):
    space = Namespace(cluster, farm, "single", "restricted")
    pool = {"sandbox": "none", "properties": {"note": 'a "b" $(C) <d>', "xcode": ["15.10", "16"]}}
    values = REQUIRED | {"pools": {"ci": pool, "off": {"sandbox": "none", "replicas": 0}}}
    assert "The pool ci has NO SANDBOX" in cluster.helm("install", "single", values)
    assert cluster.get("/apis/apps/v1/namespaces/single/deployments/farm-bots-off")["spec"]["replicas"] == 0
    node = Node(cluster, "single", farm)
    [server_pod], [bot_pod] = cluster.pods("single", "server", 1), cluster.pods("single", "bots-ci", 1)
    server, bot = space.start_server(node, server_pod), node.run(bot_pod)
    assert sorted(path.name for path in bot.root.glob("etc/matchyard/*/*")) == ["bot.toml", "bots", "ca.crt"]
    settings = tomllib.loads((bot.root / "etc/matchyard/config/bot.toml").read_text())
    seconds = parse_duration(settings["stop-timeout"]) + parse_duration(settings["grace"])
    assert bot_pod["spec"]["terminationGracePeriodSeconds"] > seconds
    runs, gate = farm.folder / "runs", farm.folder / "gate"
    script = f"echo run >> {runs}; until [ -e {gate} ]; do sleep 0.05; done"
    needs = ["-p", "pool=ci", "-p", "xcode=15.10", "-p", "note", pool["properties"]["note"]]
    job = space.cli(server, "job", "submit", *needs, "--", "sh", "-c", script)
    wait_until(runs.exists, "the job to run")

    pool["slots"], values["server"] = 3, {"config": '[presets.usual]\npool = "ci"'}
    cluster.helm("upgrade", "single", values)
    assert server.stop() == 0
    bot.popen.terminate()
    server = space.start_server(node, *cluster.pods("single", "server", 1, unlike=[server_pod]))
    gate.touch()
    space.cli(server, "job", "wait", job)
    assert bot.popen.wait(60) == 0 and runs.read_text() == "run\n"
    wait_for_log(node.run(*cluster.pods("single", "bots-ci", 1, unlike=[bot_pod])), "starting with 3 slots")
    assert space.cli(server, "execute", "command", "--preset", "usual", "--", "echo", "upgraded") == "upgraded"


def test_replicas_serve_a_sandboxed_pool_and_tell_its_scaler_what_it_wants(cluster, farm, postgres, s3):
    need_bwrap()
    # KEDA is not installed. These definitions take any fields, and the test asks as its trigger says.
    for kind in ("ScaledObject", "TriggerAuthentication"):
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        version = {"name": "v1alpha1", "served": True, "storage": True, "schema": schema}
        names = {"kind": kind, "plural": f"{kind.lower()}s"}
        spec = {"group": "keda.sh", "scope": "Namespaced", "names": names, "versions": [version]}
        cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", f"{kind.lower()}s.keda.sh", spec=spec)
    space = Namespace(cluster, farm, "many", "privileged", database={"url": postgres.new_database()}, s3=s3.env)
    values = {"replicas": 2, "postgres": {"secret": "database"}, "s3": {"url": s3.new_bucket(), "secret": "s3"}}
    pool = {"sandbox": "bwrap", "autoscaling": {"enabled": True, "max": 4}}
    values = REQUIRED | {"server": values | {"publicUrl": "https://farm.example.com"}, "pools": {"ci": pool}}
    cluster.helm("install", "many", values)
    node = Node(cluster, "many", farm)
    first, second = (space.start_server(node, pod) for pod in cluster.pods("many", "server", 2))

    keda = "/apis/keda.sh/v1alpha1/namespaces/many"
    [scaled] = (one["spec"] for one in cluster.get(f"{keda}/scaledobjects")["items"])
    cluster.get(f"/apis/apps/v1/namespaces/many/deployments/{scaled['scaleTargetRef']['name']}")
    [trigger] = scaled["triggers"]
    login = cluster.get(f"{keda}/triggerauthentications/{trigger['authenticationRef']['name']}")["spec"]
    given = {
        ref["parameter"]: cluster.data("many", "secrets", ref["name"])[ref["key"]] for ref in login["secretTargetRef"]
    }
    url = trigger["metadata"]["url"]
    site = Site(node.resolve(url), {"host": urlsplit(url).netloc}, client_context(cadata=given["ca"]))

    def wanted():
        reply = site.get(urlsplit(url).path, {"authorization": f"Bearer {given['token']}"})
        return json.loads(reply.body)[trigger["metadata"]["valueLocation"]]

    assert site.get(urlsplit(url).path).status == 403
    assert site.get(urlsplit(url).path, {"authorization": f"Bearer {new_token()}"}).status == 401
    assert wanted() == 0
    jobs = [space.cli(second, "job", "submit", "-p", "pool=ci", "--", "sleep", f"60{n}") for n in range(3)]
    wait_until(lambda: wanted() == 2, "two bots to be wanted")
    bot = node.run(*cluster.pods("many", "bots-ci", 1))
    wait_for_log(bot, "sandbox bwrap")
    wait_for_log(bot, "registered")
    space.cli(second, "job", "cancel", jobs[2])
    wait_until(lambda: wanted() == 1, "the busy bot to be wanted")
    space.cli(second, "job", "cancel", *jobs[:2])
    assert space.cli(second, "execute", "command", "--", "id", "-u") == "1000"
    wait_until(lambda: wanted() == 0, "no bot to be wanted")

    pool["autoscaling"]["max"], old = 8, cluster.pods("many", "server", 2)
    cluster.helm("upgrade", "many", values)
    assert first.stop() == 0
    third = space.start_server(node, *cluster.pods("many", "server", 1, unlike=old))
    assert second.stop() == 0
    assert space.cli(third, "execute", "command", "--", "echo", "upgraded") == "upgraded"


def helm(*arguments, values):
    command = [tools.kubernetes("helm"), *arguments, CHART, "--values", "-"]
    return subprocess.run(command, input=values, env={"KUBECONFIG": "/dev/null"}, capture_output=True, text=True)


def test_the_manuals_values_pass_lint():
    single, replicas = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/containers.md").read_text())
    for values in (single, replicas):
        done = helm("lint", "--strict", values=values)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"pools": {"ci": {"slots": 1}}}, "pools.ci.sandbox: choose bwrap, rootfs or none"),
        ({"pools": {"ci": {"sandbox": "auto"}}}, "/pools/ci/sandbox"),
        ({"pools": {"ci": {"sandbox": "none", "slot": 1}}}, "'slot' not allowed"),
        ({"pools": {"ci": {"sandbox": "none", "properties": {"xcode": 15.10}}}}, "/properties/xcode"),
        ({"server": {"replicas": 2}}, "more than one needs"),
        ({"server": {"postgres": {"secret": "database"}}}, "go together"),
        ({"tls": {"secret": ""}}, "tls.secret: name a Secret"),
    ],
)
def test_bad_values_are_refused(values, complaint):
    done = helm("template", values=json.dumps(REQUIRED | values))
    assert done.returncode == 1 and complaint in done.stderr, done.stderr
