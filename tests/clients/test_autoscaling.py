"""A Bazel build takes a farm from no bots to its maximum and back, while the server is killed."""

import pytest

from matchyard.client import Client, Remote
from tests.harness import wait_until
from tests.local_cloud import LocalCloud, has_ended
from tests.web.visits import Site

pytestmark = [pytest.mark.clients, pytest.mark.xdist_group("bazel9"), pytest.mark.timeout(600)]

ACTIONS = 16
BOTS = ["burst-1", "burst-2", "burst-3"]


def test_a_build_grows_the_fleet_to_its_maximum_and_it_shrinks_to_nothing(warm_bazel, farm, tmp_path):
    bazel, gate, runs = warm_bazel(9), tmp_path / "gate", tmp_path / "runs"
    command = f"echo $@ >> {runs}; until [ -e {gate} ]; do sleep 0.1; done; echo $@ > $@"
    bazel.renew()
    bazel.load({"BUILD": "\n".join(f'genrule(name="r{n}", outs=["{n}.out"], cmd="{command}")' for n in range(ACTIONS))})
    runs.touch()
    with LocalCloud(tmp_path / "cloud") as cloud:

        def configure(idle):
            cloud.config.write_text(cloud.entry("burst", f'slots = 2\nmax = 3\nidle = "{idle}"', "--slots", 2))

        configure("10m")  # After a restart, the bots have nothing to do until Bazel has connected again.
        server = farm.start_server("--config", cloud.config, http=True)
        site = Site(server.http)

        def gauges():
            """Wanted, starting, running, draining and stopping."""
            metrics, phases = site.metrics(), ("starting", "running", "draining", "stopping")
            bots = [metrics["matchyard_on_demand_bots", "burst", phase] for phase in phases]
            return [metrics["matchyard_wanted_bots", "burst"], *bots]

        assert gauges() == [0, 0, 0, 0, 0]
        flags = [f"--jobs={ACTIONS}", "--remote_download_all", "--remote_retries=60", "--remote_retry_max_delay=1s"]
        build = bazel.start("build", "//...", *flags, remote=farm.address)
        wait_until(lambda: len(cloud.processes()) == 3 or not build.running, "three starts", 300)
        processes = cloud.processes()

        server.restart()
        assert gauges()[1:] == [3, 0, 0, 0]
        cloud.let_bots_boot(server.address)
        wait_until(lambda: len(runs.read_text().split()) == 6, "every slot to be busy")

        server.restart()
        assert gauges() == [3, 0, 3, 0, 0]
        gate.touch()
        assert set(build.wait().runners) <= {"remote", "remote cache hit"}
        assert len(runs.read_text().split()) == ACTIONS, "no action was cut short or run twice"

        configure("2s")
        server.restart()
        wait_until(lambda: gauges() == [0, 0, 0, 0, 0], "the fleet to shrink")
        wait_until(lambda: all(map(has_ended, processes)), "the bots to exit")
        assert sorted(cloud.calls) == [f"{call} {bot}" for call in ("start", "stop") for bot in BOTS]
        with Client(Remote(server.address)) as client:
            assert client.fleet.list() == []
