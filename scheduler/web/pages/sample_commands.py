"""Words the commands that pages suggest, so that they work as they stand for this server and this reader."""

import shlex

from ...identity import Role
from ..browser_security import host_name
from ..request_context import RequestContext


class SampleCommands:
    def __init__(self, context: RequestContext) -> None:
        self._site, self._identity = context.site, context.identity
        self._remote = _remote(context)
        self._instance = min(context.call.instances or [""])

    @property
    def tokens(self) -> list[str]:
        """The commands that make the tokens which the others read. Only an operator is told where the data is."""
        if not (self._identity and self._identity.role == Role.OPERATOR and self._identity.instances is None):
            return []
        place = f"--data-dir {shlex.quote(str(self._site.data_dir))}" if self._site.data_dir else "--store STORE_URL"
        return [f"matchyard token create {place} --role {role} my-{role} > {role}.token" for role in ("bot", "client")]

    @property
    def bot(self) -> str:
        return f"matchyard bot {self._flags('bot')}"

    @property
    def submit(self) -> str:
        return f"matchyard job submit {self._flags('client')} --wait -- uname -a"

    def reproduce(self, job_id: int) -> str:
        return f"matchyard job reproduce {self._flags('client')} {job_id} job-{job_id}"

    @property
    def bazel(self) -> str:
        words = ["bazel", "build", "//...", f"--remote_executor={self._remote}"]
        if self._instance:
            words.append(f"--remote_instance_name={self._instance}")
        header = ' --remote_header="authorization=Bearer $(cat client.token)"'
        return shlex.join(words) + (header if self._site.authenticator else "")

    def build_events(self) -> str:
        """Lines for `.bazelrc`."""
        flags = [f"--bes_backend={self._remote}", f"--bes_results_url={self._site.resources.web_url}/builds"]
        flags.append("--experimental_build_event_upload_max_retries=10")
        if self._instance:
            flags.append(f"--bes_instance_name={self._instance}")
        if self._site.authenticator:
            flags.append("--bes_header=authorization=Bearer TOKEN")
        return "\n".join(f"build {shlex.quote(flag)}" for flag in flags)

    def _flags(self, role: str) -> str:
        words = ["--remote", self._remote]
        if self._instance:
            words += ["--instance-name", self._instance]
        if self._site.authenticator:
            words += ["--auth-token", f"{role}.token"]
        return shlex.join(words)


def _remote(context: RequestContext) -> str:
    """Returns the gRPC address by which this caller would reach the server."""
    address = context.site.address
    if address.port is None:
        return str(address)
    if address.is_wildcard:
        address = address._replace(host=host_name(context.request))
    return f"{'grpcs' if context.site.tls else 'grpc'}://{address}"
