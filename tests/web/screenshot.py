"""Remakes docs/dashboard.png from a real farm with made-up work: `python -m tests.web.screenshot [FOLDER]`.

With a folder, it also puts every page there, light, dark and narrow.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from matchyard.client import Client, Command
from tests.harness import ROOT, Farm
from tests.web.browser import Browser

SECONDS = 120
BOTS = {
    "linux-01": "--slots 8 -w pool build",
    "linux-02": "--slots 8 -w pool build",
    "linux-03": "--slots 4 -w pool build",
    "gpu-01": "--slots 2 -w gpu a100 -w cuda 12.4",
    "mac-01": "--slots 2 -w os macos -w xcode 15.0",
    "lab-01": "--slots 2 --device 3A1F model=pixel-8,api=34 --device 9C07 model=pixel-7,api=33",
}
PACKAGES = ["base", "net", "net/http", "storage", "render", "codec", "sync", "app", "search", "ui/widgets"]
STEPS = [("lib", "CppCompile"), ("proto", "GenProto"), ("test", "TestRunner"), ("bin", "CppLink")]
FAILING = """\
echo '[==========] Running 3 tests from RetryTest.'
echo '[       OK ] RetryTest.BacksOff (12 ms)'; sleep 2
echo '[  FAILED  ] RetryTest.GivesUp (2003 ms)'
echo 'net/retry_test.cc:41: expected 3 attempts, got 4' >&2
mkdir -p out/logs; echo '<testsuite failures="1"/>' > out/test.xml; exit 1"""


def submit_build(client, dice, number):
    """Some of its actions are the same as the last build's, so the cache answers them."""
    for index in range(dice.randint(22, 36)):
        package, (target, mnemonic) = PACKAGES[index % len(PACKAGES)], STEPS[index // len(PACKAGES)]
        edit = number if dice.random() < 0.5 else 0
        line = f"sleep {3 + index * 7 % 11} # {index} {edit}"
        command = Command(["sh", "-c", line], needs={"pool": "build"}, cache=True)
        client.jobs.submit(
            command, name=f"//{package}:{target}", group=f"build-{4810 + number // 3}", tags=f"mnemonic={mnemonic}"
        )
        time.sleep(0.05)


def keep_busy(client):
    """Returns the ids of a failed job and of one that waits."""
    dice, began = random.Random(1), time.monotonic()
    test = Command(["sh", "-c", FAILING], inputs=ROOT / "examples", outputs=["out"], env={"TEST_SEED": "7"})
    failed = client.jobs.submit(test, name="//net:retry_test", group="build-4810", tags="mnemonic=TestRunner")
    client.fleet.quarantine("lab-01", "battery swollen", device="9C07")
    for number in range(SECONDS // 8):
        submit_build(client, dice, number)
        if number % 4 == 1:
            for shard in range(4):
                train = Command(["sleep", "22"], needs={"gpu": "a100|h100"})
                client.jobs.submit(train, name=f"train --shard {shard}", group="nightly-models")
            for _ in range(2):
                bench = Command(["sleep", "25"], needs={"device:phone:model": "pixel-8"})
                client.jobs.submit(bench, name="startup benchmark", group="phone-bench")
        if number == 6:
            ios = Command(["xcodebuild"], needs={"os": "macos", "xcode": ">=15.2"})
            waiting = [client.jobs.submit(ios, name=f"//ios:{target}") for target in ("app", "test", "widget")]
            client.fleet.drain("linux-03", reason="kernel upgrade")
        if number < SECONDS // 8 - 1:
            time.sleep(max(began + 8 * (number + 1) - time.monotonic(), 0))
    return failed, waiting[0]


def capture_all(browser, site, folder, failed, waiting):
    pages = {
        "overview": "/",
        "jobs": "/jobs",
        "failed": f"/jobs/{failed}",
        "waiting": f"/jobs/{waiting}",
        "inputs": f"/jobs/{failed}/inputs?path=bazel",
        "file": f"/jobs/{failed}/outputs?path=out/test.xml",
        "timelines": "/timeline",
        "timeline": "/timeline?group=build-4810",
        "fleet": "/fleet",
        "bot": "/fleet/bot?id=lab-01",
    }
    looks = {"light": (1280, 1000, "light"), "dark": (1280, 1000, "dark"), "narrow": (390, 1300, "light")}
    folder.mkdir(parents=True, exist_ok=True)
    for name, path in pages.items():
        browser.get(site + path)
        for look, settings in looks.items():
            browser.look_like(*settings)
            browser.save_screenshot(folder / f"{name}-{look}.png")


def main(folder=None):
    with tempfile.TemporaryDirectory() as home, Farm(home) as farm, Browser() as browser:
        farm.start_server(http=True)
        for name, flags in BOTS.items():
            farm.start_bot(name, *flags.split())
        with Client(farm.address) as client:
            jobs = keep_busy(client)
        browser.look_like(1280, 860)
        browser.get(farm.server.http)
        browser.save_screenshot(ROOT / "docs/dashboard.png")
        if folder:
            capture_all(browser, farm.server.http, Path(folder), *jobs)


if __name__ == "__main__":
    main(*sys.argv[1:])
