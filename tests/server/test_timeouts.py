"""The timers, through a real server."""

import asyncio
import time
from dataclasses import fields

import grpc

from matchyard.cli.commands.server import server as server_command
from matchyard.common.errors import Unavailable
from matchyard.protos import dialect, jobs_pb2
from matchyard.scheduler.startup.server import open_server
from matchyard.scheduler.startup.settings import Settings
from matchyard.storage.server import Storage
from tests.harness import wait_until
from tests.server.wire import Code, Wire, completed, refusal, response


def test_an_action_that_no_bot_fits_fails_with_the_key(farm):
    with Wire(farm.start_server("--unmatched-timeout", "300ms").address) as wire:
        wire.bot({"xcode": "15.0"})
        status = response(wire.Execute(action_digest=wire.action({"xcode": ">=15.2"}))).status
    assert status.code == Code.FAILED_PRECONDITION.value[0]
    assert status.message == "0 of 1 bot can start it: 1 has xcode=15.0, need >=15.2"


def test_an_action_that_nobody_watches_is_cancelled(farm):
    with Wire(farm.start_server("--unwatched-timeout", "1s").address) as wire:
        _watching, watched = wire.start()
        stream, detached = wire.start(metadata=[(dialect.DETACHED_HEADER, "true")])
        stream.cancel()
        stream, dropped = wire.start()
        stream.cancel()
        wait_until(lambda: wire.job(dropped).state == jobs_pb2.CANCELLED, "the cancellation")
        assert wire.job(watched).state == wire.job(detached).state == jobs_pb2.PENDING


def test_a_silent_bots_job_goes_to_another(farm):
    with Wire(farm.start_server("--bot-timeout", "2s").address) as wire:
        stream, name = wire.start()
        silent = wire.bot()
        lease = silent.take()
        wire.bot().run(exit_code=7)
        refusal(Code.INVALID_ARGUMENT, silent.update, [completed(lease)])
        assert response(stream).result.exit_code == 7
        assert wire.job(name).attempts[0].cause == "the bot was silent for 2s"


def test_a_client_may_ping_often_during_a_silent_action(farm):
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with Wire(farm.start_server().address, options=options) as wire:
        stream, _ = wire.start(deadline=3)
        refusal(grpc.StatusCode.DEADLINE_EXCEEDED, lambda: stream)


async def test_a_bot_whose_result_cannot_be_checked_is_not_taken_for_dead(tmp_path, monkeypatch):
    async def away(*_):
        raise Unavailable("S3 is away")

    def report_through_an_outage(address):
        with Wire(address) as wire:
            stream, name = wire.start()
            bot = wire.bot()
            report = completed(bot.take(), exit_code=3)
            with monkeypatch.context() as patch:
                patch.setattr(Storage, "missing_outputs", away)
                until = time.monotonic() + 2.5
                while time.monotonic() < until:
                    bot.update([report])
                    assert not wire.job(name).ended_at
                    time.sleep(0.1)
            bot.update([report])
            assert response(stream).result.exit_code == 3 and len(wire.job(name).attempts) == 1

    flags = ["--listen", "127.0.0.1:0", "--http", "off", "--data-dir", str(tmp_path), "--bot-timeout", "2s"]
    given = server_command.make_context("server", flags).params
    async with open_server(Settings(**{field.name: given[field.name] for field in fields(Settings)})) as running:
        await asyncio.to_thread(report_through_an_outage, str(running.address))
