"""A Bazel build gives the same bytes while bots and the server are killed and the store overflows."""

import random

import pytest

from matchyard.client.blobs import Blobs
from matchyard.client.connection import Connection, Remote
from matchyard.common.limits import MIB
from matchyard.storage.digests import Digest
from tests.clients.disturbed_build import DisturbedBuild
from tests.harness import Farm, program

pytestmark = [pytest.mark.clients, pytest.mark.timeout(900)]

CHAINS, STEPS = 3, 14
STORE_BYTES = 24 * MIB
VICTIMS = ["server", "server", "one", "two", "one"]


def project():
    """Chains of steps. Each makes a megabyte, in two halves, from the last step of its own chain and the next."""
    rules = []
    for step in range(STEPS):
        for chain in range(CHAINS):
            inputs = [f"{c % CHAINS}-{step - 1}.out" for c in (chain, chain + 1)] if step else ["BUILD"]
            half = "seq -f $$seed%g 7500"
            command = f"seed=$$(cat $(SRCS) | sha256sum | cut -c1-64){chain}; {half} > $@; sleep 0.2; {half} >> $@"
            rules.append(f'genrule(name="{chain}-{step}", srcs={inputs}, outs=["{chain}-{step}.out"], cmd="{command}")')
    return {"BUILD": "\n".join(rules)}


def outputs(bazel):
    return {path.name: Digest.of(path.read_bytes()) for path in bazel.bin.glob("*.out")}


def test_faults_change_no_output(bazel, farm, tmp_path):
    program("bwrap")
    (tmp_path / "calm").mkdir()
    with Farm(tmp_path / "calm") as calm:
        calm.start_server()
        calm.start_bot("calm", "--slots", CHAINS)
        bazel.load(project())
        bazel.run("build", "//...", "--jobs=8", remote=calm.address)
    expected = outputs(bazel)
    assert len(set(expected.values())) == CHAINS * STEPS
    assert sum(digest.size for digest in expected.values()) > 1.5 * STORE_BYTES

    processes = {"server": farm.start_server("--max-storage", STORE_BYTES)}
    for name in ("one", "two"):
        processes[name] = farm.start_bot(name, "--sandbox", "bwrap", "--max-storage", "8MiB")
    bazel.clean()
    flags = ["--jobs=8", "--remote_download_all", "--remote_retries=60", "--remote_retry_max_delay=1s"]
    build = DisturbedBuild(bazel, "//...", *flags, remote=farm.address)

    # A moment is a count of finished steps, so that a seed means the same on a slow machine.
    rng = random.Random(bazel.major_version)
    moments = sorted(rng.sample(range(1, CHAINS * (STEPS - 3), CHAINS), len(VICTIMS)))
    for moment, victim in zip(moments, rng.sample(VICTIMS, len(VICTIMS)), strict=True):
        build.run_until(lambda n=moment: len(list(bazel.bin.glob("*.out"))) >= n)
        processes[victim].restart()

    assert set(build.finish().runners) <= {"remote", "remote cache hit"}
    assert outputs(bazel) == expected
    with Connection(Remote(farm.address)) as connection:
        assert Blobs(connection).find_missing(expected.values()), "the store never had to evict"
