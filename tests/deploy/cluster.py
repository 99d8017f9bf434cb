"""A real Kubernetes control plane on loopback. It has no nodes, so `Node` runs its pods' commands as processes."""

import base64
import contextlib
import json
import re
import secrets
import subprocess

from tests.access.certificates import LOOPBACK, Authority, client_context
from tests.clients import tools
from tests.harness import ROOT, Process, free_port, wait_until
from tests.web.visits import Site

CHART = ROOT / "deploy/helm/matchyard"


class Cluster:
    def __init__(self, folder):
        self._folder, self._processes = folder, []

    def start(self):
        folder, token, port = self._folder, secrets.token_hex(), free_port()
        authority = Authority(folder / "authority")
        cert, key = authority.issue("kubernetes", LOOPBACK)
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(authority.cert)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        (folder / "kubeconfig").touch(0o600)
        (folder / "kubeconfig").write_text(json.dumps(config | {"current-context": "test"}))
        self._env = {"HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
        trust = client_context(authority.cert)
        self._api = Site(server["server"], {"authorization": f"Bearer {token}"}, trust)
        self._launch(
            "etcd",
            f"--data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer} "
            f"--initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        )
        self._launch(
            "kube-apiserver",
            f"--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} "
            f"--endpoint-reconciler-type=none --tls-cert-file={cert} --tls-private-key-file={key} "
            f"--token-auth-file=tokens --authorization-mode=Node --service-account-key-file={cert} "
            f"--service-account-signing-key-file={key} --service-account-issuer=https://kube.invalid "
            "--service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins=ServiceAccount",
        )
        wait_until(self._is_ready, "the API server", 180)
        self._launch(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false --controllers=deployment,replicaset",
        )
        return self

    def _launch(self, name, flags):
        command = [tools.kubernetes(name), *flags.split()]
        with (self._folder / f"{name}.log").open("wb") as log:
            self._processes.append(subprocess.Popen(command, cwd=self._folder, env=self._env, stdout=log, stderr=log))

    def _is_ready(self):
        for process in self._processes:
            assert process.poll() is None, (self._folder / f"{process.args[0].name}.log").read_text()[-3000:]
        with contextlib.suppress(OSError):
            return self._api.get("/readyz").status == 200

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def get(self, path):
        reply = self._api.request("GET", path)
        assert reply.status == 200, reply.body
        return json.loads(reply.body)

    def create(self, path, name, labels=None, **fields):
        body = json.dumps({"metadata": {"name": name, "labels": labels}, **fields})
        reply = self._api.request("POST", f"{path}?fieldValidation=Strict", {"content-type": "application/json"}, body)
        assert reply.status == 201, reply.body

    def helm(self, verb, namespace, values):
        """Any warning fails it, such as one for an unknown field or for a pod that its namespace would refuse."""
        command = [tools.kubernetes("helm"), verb, "farm", CHART, "--namespace", namespace, "--values", "-"]
        done = subprocess.run(command, input=json.dumps(values), env=self._env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    def pods(self, namespace, component, number, unlike=()):
        """Waits for that many pods, leaving out those in `unlike`."""
        path = f"/api/v1/namespaces/{namespace}/pods?labelSelector=app.kubernetes.io/component={component}"
        old = [pod["metadata"]["name"] for pod in unlike]

        def found():
            pods = [pod for pod in self.get(path)["items"] if pod["metadata"]["name"] not in old]
            return len(pods) == number and pods

        return wait_until(found, f"{number} pods of {component}")

    def data(self, namespace, kind, name):
        data = self.get(f"/api/v1/namespaces/{namespace}/{kind}/{name}")["data"]
        return {key: base64.b64decode(text).decode() if kind == "secrets" else text for key, text in data.items()}


class Node:
    """Runs a pod's arguments, with its variables and volumes. Only paths and addresses are changed.

    A volume becomes a folder, and a port a free one on loopback. The Service leads to the first pod that has its ports.
    """

    def __init__(self, cluster, namespace, farm):
        self._cluster, self._namespace, self._farm = cluster, namespace, farm
        self._service = cluster.get(f"/api/v1/namespaces/{namespace}/services/farm-server")["spec"]
        self._service_ports = {port["targetPort"]: free_port() for port in self._service["ports"]}
        self._behind_service = None

    def resolve(self, text):
        for port in self._service["ports"]:
            local = f"localhost:{self._service_ports[port['targetPort']]}"
            text = text.replace(f"farm-server.{self._namespace}.svc:{port['port']}", local)
        return text

    def run(self, pod):
        name, [container] = pod["metadata"]["name"], pod["spec"]["containers"]
        root = self._farm.folder / name
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in container["volumeMounts"]:
            self._mount(volumes[mount["name"]], root / mount["mountPath"].lstrip("/"))
        declared = {port["containerPort"]: port["name"] for port in container.get("ports", ())}
        ports = {port: free_port() for port in declared.values()}
        is_selected = self._service["selector"].items() <= pod["metadata"]["labels"].items()
        if is_taken := is_selected and not (self._behind_service and self._behind_service.popen.poll() is None):
            ports |= self._service_ports
        env = self._variables(container, {"metadata.name": name, "status.podIP": "127.0.0.1"})

        def local(argument):
            argument = re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], argument).replace("=/", f"={root}/")
            return re.sub(r"0\.0\.0\.0:(\d+)", lambda found: f"127.0.0.1:{ports[declared[int(found[1])]]}", argument)

        process = Process(map(local, container["args"]), self._farm.folder / f"{name}.log", self._farm.env | env)
        process.ports, process.root = ports, root
        self._farm.processes.append(process.start())
        self._behind_service = process if is_taken else self._behind_service
        return process

    def _mount(self, volume, folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        if claim := volume.get("persistentVolumeClaim"):
            self._cluster.get(f"/api/v1/namespaces/{self._namespace}/persistentvolumeclaims/{claim['claimName']}")
            (kept := self._farm.folder / claim["claimName"]).mkdir(exist_ok=True)
            folder.symlink_to(kept)
            return
        folder.mkdir()
        files = {}
        if source := volume.get("configMap"):
            files = self._cluster.data(self._namespace, "configmaps", source["name"])
        elif source := volume.get("secret"):
            files = self._cluster.data(self._namespace, "secrets", source["secretName"])
            files = {item["path"]: files[item["key"]] for item in source["items"]} if "items" in source else files
        for name, text in files.items():
            (folder / name).write_text(self.resolve(text))

    def _variables(self, container, fields):
        env = {}
        for source in container.get("envFrom", ()):
            env |= self._cluster.data(self._namespace, "secrets", source["secretRef"]["name"])
        for variable in container.get("env", ()):
            if secret := variable["valueFrom"].get("secretKeyRef"):
                env[variable["name"]] = self._cluster.data(self._namespace, "secrets", secret["name"])[secret["key"]]
            else:
                env[variable["name"]] = fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        return env
