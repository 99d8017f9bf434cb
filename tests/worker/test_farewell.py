"""A stopping bot's last update may overtake the one before it. A `sitecustomize` module makes it do so."""

from tests.harness import wait_until

REORDERING = """
import os, pathlib, sys, threading, time
from matchyard.client.connection import Connection
from matchyard.protos import bots_pb2

method, has_said_farewell = Connection.method, threading.Event()

def reordering(self, service, name):
    send = method(self, service, name)

    def update(request, **options):
        if request.bot_session.status == bots_pb2.OK:
            print("an update is on its way", file=sys.stderr, flush=True)
            has_said_farewell.wait()
            return send(request, **options)
        reply = send(request, **options)
        has_said_farewell.set()
        while "bot healthy" not in pathlib.Path(os.environ["SERVER_LOG"]).read_text():
            time.sleep(0.01)
        return reply

    return update if name == "UpdateBotSession" else send

Connection.method = reordering
"""


def test_a_bot_stays_stopped_although_an_earlier_update_arrives_after_its_farewell(farm, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REORDERING)
    server = farm.start_server()
    bot = farm.start_bot("b", env={"PYTHONPATH": str(tmp_path), "SERVER_LOG": str(farm.folder / "server.log")})
    wait_until(lambda: "on its way" in bot.log, "the bot's update")
    assert bot.stop() == 0
    events = [event for line in server.log.splitlines() for event in ("bot stopped", "bot healthy") if event in line]
    assert events == ["bot stopped", "bot healthy", "bot stopped"]
