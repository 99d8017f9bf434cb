"""Runs in a network namespace. It opens a call, takes the network away, and ends once the service is cancelled."""

import asyncio
import subprocess
import sys

from matchyard.scheduler.transport import interface

interface.VANISHED_AFTER_SECONDS = 4


async def main(transport):
    from tests.storage.wiring import eventually
    from tests.transport.test_calls import calling, serving

    subprocess.check_call(["ip", "link", "set", "lo", "up"])  # noqa: ASYNC221
    async with serving(transport) as probe, calling(probe.address) as caller:
        waiting = caller.query("wait")
        # A caller that is only quiet stays.
        await asyncio.sleep(interface.VANISHED_AFTER_SECONDS + 1)
        assert len(probe.calls) == 1 and not probe.cancelled and not waiting.done()
        subprocess.check_call(["ip", "link", "set", "lo", "down"])  # noqa: ASYNC221
        await eventually(lambda: probe.cancelled, seconds=30)


asyncio.run(main(sys.argv[1]))
