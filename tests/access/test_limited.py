"""A token that is limited to one instance finds no planted name of another, in any RPC or on any page."""

import contextlib
import time
from urllib.parse import urlencode

import grpc
import pytest

from matchyard.protos import fleet_pb2
from matchyard.scheduler.database.usage.counting import GROUPINGS
from matchyard.scheduler.identity import Role
from matchyard.scheduler.web.app import entries
from matchyard.storage.digests import Digest
from tests.access.planted import JOB_ID, NEAR_MISSES, OURS, PLANTED, THEIRS, TokenWire, plant
from tests.access.secured import new_token, served_methods
from tests.harness import Farm
from tests.server.wire import Code, platform, refusal, response
from tests.web.visits import HTML, Site

pytestmark = pytest.mark.xdist_group("limited")

BOTS = ["own", "moved", "busy", "sick", "flaky", "drained", "reserved"]
ENDLESS = {"Watch", "WatchJobs"}
# What there is to find, each after "planted-".
NAMES = {
    *("instance", "user", "name", "group", "account", "tag", "command", "output", "need", "preset", "preset-pool"),
    *("bot", "key", "value", "resource", "device", "model", "on-demand", "cloud"),
    *("hold", "device-hold", "fault", "illness", "cause", "reservation", "loan"),
    *("old-device", "old-hold", "old-reservation"),
    *("build", "branch", "console", "file", "target", "test", "stderr"),
}


@pytest.fixture(scope="module", params=["alone", pytest.param("forwarded", marks=pytest.mark.slow)])
def made(request, tmp_path_factory):
    flags, env, store = [], {}, ""
    if request.param == "forwarded":
        store, s3 = request.getfixturevalue("postgres").new_database(), request.getfixturevalue("s3")
        flags, env = ["--store", store, "--blobs", s3.new_bucket()], s3.env
    with Farm(tmp_path_factory.mktemp("farm")) as farm, contextlib.ExitStack() as stack:
        made = plant(farm, stack, flags, env, store)
        made.server = farm.start_server(*made.flags, env=env, name="follower", http=True) if store else farm.server
        assert not store or "forwarding to" in made.server.log

        def wire(name, role, instances, instance=OURS):
            token = new_token(farm, name, role, instances, store)
            return stack.enter_context(TokenWire(made.server.address, instance, token))

        made.wire = wire
        place = ["--store", store] if store else ["--data-dir", farm.server.data_dir]
        made.revoke = lambda name: farm.cli("token", "revoke", name, *place)
        made.limited = {role: wire(f"our-{role}", role, [OURS]) for role in Role}
        made.unlimited = wire("everywhere", "viewer", None)
        made.methods = served_methods(made.unlimited.channel, made.unlimited.headers)
        made.unmatched = made.limited["client"].action(NEAR_MISSES[1])
        yield made


def requests(made):
    """The fields of some requests for each RPC: about ours, about what is shared, and about theirs."""
    blob, until, both = Digest.of(b"x"), time.time() + 3600, (OURS, THEIRS)
    ids = [*made.our_ids, *made.their_ids]
    bots = [*BOTS, "planted-bot"]
    needs = [platform(one) for one in [{}, {"role": "reserved"}, {"resources:gpu": "9"}, *NEAR_MISSES]]
    operations = [{"name": name} for name in (made.failure, made.older_failure, made.their_operation)]
    in_each = [{"instance_name": instance} for instance in both]
    actions = [one | {"action_digest": made.unmatched} for one in in_each]
    uploads = [{"resource_name": f"{instance}/uploads/1/blobs/{blob}"} for instance in both]
    filters = [{}, {"ids": ids}, {"instance_names": [THEIRS]}, {"bots": BOTS}, {"groups": ["planted-group"]}]
    waits = [{}, {"after": [made.their_running]}, {"after_any": [made.their_ended]}]
    waits.append({"input_from": [{"jobs": [made.their_ended]}]})
    builds = [
        {"id": name, **one} for name in ("planted-build", "planted-group", "their-group") for one in ({}, *in_each)
    ]
    chosen = [{}, {"instance_names": [THEIRS]}]
    entries = [one | {"action_digest": Digest.parse(made.their_file).to_proto()} for one in in_each]
    event = {"stream_id": {"invocation_id": "planted-build"}, "sequence_number": 99}
    return {
        "PublishLifecycleEvent": [{"project_id": one} for one in both],
        "PublishBuildToolEventStream": [{"project_id": THEIRS, "ordered_build_event": event}],
        **dict.fromkeys(["FetchBlob", "FetchDirectory"], tuple(one | {"uris": ["urn:name"]} for one in in_each)),
        "PushBlob": [one | {"uris": ["urn:name"], "blob_digest": blob.to_proto()} for one in in_each],
        "PushDirectory": in_each,
        "ListBuilds": [{"filter": one} for one in chosen],
        "GetBuild": builds,
        **dict.fromkeys(["ListTargets", "ListTests", "GetConsole"], tuple({"build": one} for one in builds)),
        "ListOutputs": [{"build": one, "label": "planted-target"} for one in builds],
        "ListFlakyTests": chosen,
        "DiffJob": [{"id": one, "other_id": other} for one in ids for other in (0, made.their_ended)],
        "ExplainBuild": [{"id": name, **one} for name in ("planted-group", "their-group") for one in chosen],
        **dict.fromkeys(["GetEntry", "RemoveEntry"], entries),
        "PurgeEntries": [one | {"all": True, "dry_run": True} for one in (*chosen, {"include_unknown": True})],
        **dict.fromkeys(["Check", "Watch", "List", "PostBotEventTemp", "GetPresets", "GetFeatures"], ({},)),
        "ServerReflectionInfo": [{"list_services": ""}],
        **dict.fromkeys(["GetCapabilities", "FindMissingBlobs", "BatchReadBlobs", "BatchUpdateBlobs"], in_each),
        **dict.fromkeys(["GetTree", "CheckBlobs", "SplitBlob", "SpliceBlob"], in_each),
        "Read": [{"resource_name": f"{instance}/blobs/{blob}"} for instance in both],
        "Write": [one | {"data": b"x", "finish_write": True} for one in uploads],
        "QueryWriteStatus": uploads,
        "GetActionResult": actions,
        "UpdateActionResult": [one | {"action_digest": blob.to_proto()} for one in in_each],
        "Execute": actions,
        **dict.fromkeys(["WaitExecution", "GetOperation", "WaitOperation", "CancelOperation"], operations),
        "DeleteOperation": operations[2:],
        "ListOperations": [{"name": instance} for instance in ("", *both)],
        "CreateBotSession": [{"parent": one, "bot_session": {"bot_id": "planted-bot"}} for one in ("", *both)],
        "UpdateBotSession": [{"name": made.their_bot.name}],
        "AppendLog": [{"session_name": made.their_bot.name}],
        "SubmitJobs": [one | {"jobs": [{"action_digest": made.unmatched, **w}]} for one in in_each for w in waits],
        **dict.fromkeys(["GetJobs", "WatchJobs"], tuple({"ids": [one]} for one in ids)),
        **dict.fromkeys(["ExplainJob", "ReadLog"], tuple({"id": one} for one in ids)),
        "ListJobs": [{"filter": one, "with_timings": True} for one in filters],
        "RetryJobs": [{"ids": [one]} for one in (made.their_ended, made.their_running, made.our_blocked)],
        "CancelJobs": [{"filter": {"ids": made.their_ids}}, {"filter": {"groups": ["planted-group"]}}],
        "UpdateJobs": [{"filter": one, "priority": 0} for one in filters[1:]],
        "GetGroups": [{"names": ["our-group", "planted-group"]}],
        "PruneJobs": [{}],
        "GetUsageReport": [{"by": by, "instance_names": names} for by in GROUPINGS for names in ([], [THEIRS])],
        "Explain": [
            *({"instance_name": OURS, "needs": one, "reservation": name} for one in needs for name in ("", "any")),
            {"instance_name": THEIRS},
            *({"all_instances": True, "needs": one} for one in needs),
        ],
        "GetOverview": [{"shapes_max": 100}],
        "ListBots": [
            *in_each,
            *({"all_instances": True, "needs": one, "free": free} for one in needs[:2] for free in (False, True)),
            *({"all_instances": True, "ids": [bot]} for bot in bots),
        ],
        "GetHistory": [
            *({"bot": bot} for bot in bots),
            {"bot": "busy", "first_job_id": made.their_running, "last_job_id": made.their_running},
        ],
        # A drain leaves the quarantine of `moved` as it is.
        "SetHold": [{"bot": bot, "hold": "DRAIN", "reason": "our-hold"} for bot in bots],
        "ReserveDevice": [
            {"name": "our-phone", "bot": bot, "device": "held", "until": end} for bot in bots for end in (until, 0)
        ],
        "Forget": [{"bot": bot, "device": device} for bot in bots for device in ("", "absent")],
        "Reserve": [
            *({"name": "same-name", "bots": [bot], "until": until} for bot in bots),
            *({"name": name} for name in ("same-name", "same-name", "planted-reservation")),
        ],
    }


def paths(made):
    """Some paths for each route."""
    ids = [*made.our_ids, *made.their_ids]
    bots = [*BOTS, "planted-bot"]
    needs = [urlencode({"needs": f"{key}={value}"}) for one in NEAR_MISSES for key, value in one.items()]

    def of_jobs(rest, chosen=(made.our_ended, made.their_ended)):
        return [f"/jobs/{job}{rest}" for job in chosen]

    return {
        **{f"GET {path}": [path] for path in ("/healthz", "/login", "/metrics", "/")},
        **{f"POST {path}": [path] for path in ("/login", "/logout")},
        "GET /autoscaling/{name:path}": ["/autoscaling/planted-on-demand", "/autoscaling/plonted-on-demand"],
        "GET /static/{name}": ["/static/live.js"],
        "GET /fleet": ["/fleet", f"/fleet?instance={THEIRS}", *(f"/fleet?instance={OURS}&{one}" for one in needs)],
        "GET /fleet/bot": [f"/fleet/bot?id={bot}" for bot in bots],
        "POST /fleet/hold": [f"/fleet/hold?bot={bot}" for bot in bots],
        "GET /jobs": ["/jobs", f"/jobs?instance={THEIRS}", "/jobs?bot=busy", "/jobs?group=planted-group"],
        "GET /jobs/{id}": of_jobs("", ids),
        "POST /jobs/{id}/cancel": of_jobs("/cancel", [made.our_ended, made.their_running]),
        "POST /jobs/{id}/retry": of_jobs("/retry", [made.our_blocked, made.their_ended]),
        "GET /jobs/{id}/log/{stream}": of_jobs("/log/stdout"),
        "GET /jobs/{id}/inputs": of_jobs("/inputs"),
        "GET /jobs/{id}/outputs": of_jobs("/outputs"),
        "GET /builds": ["/builds", f"/builds?instance={THEIRS}"],
        "GET /builds/{id:path}": [
            *(f"/builds/{name}" for name in ("planted-build", "planted-group", "their-group")),
            *(f"/builds/planted-build?{query}" for query in ("download=console", "view=outputs&label=planted-target")),
            f"/builds/their-group?file={made.their_file}&in={THEIRS}",
            "/builds/their-group?view=timeline",
        ],
        "GET /tests": ["/tests", f"/tests?instance={THEIRS}"],
        "GET /timeline": ["/timeline", "/timeline?group=our-group", "/timeline?group=planted-group"],
        "GET /usage": [f"/usage?by={by}&instance={name}" for by in GROUPINGS for name in ("", THEIRS)],
        "GET /{rest:path}": ["/nowhere"],
    }


def answer(wire, method, request):
    """All that comes back, as text."""
    call = wire.channel.stream_stream(method.path)(iter([request.SerializeToString()]), 60, wire.headers)
    replies = []
    try:
        for data in call:
            replies.append(str(method.response.FromString(data)))
            if method.name in ENDLESS:
                call.cancel()
    except grpc.RpcError:
        assert call.code() not in (Code.INTERNAL, Code.UNKNOWN, Code.UNAUTHENTICATED, Code.DEADLINE_EXCEEDED)
    return " ".join([*replies, call.details() or "", str(call.trailing_metadata())])


def learned(made, question, reply):
    """A reply may repeat what its question said, as a refusal does."""

    def planted(text):
        return {*PLANTED.findall(text), *(set(map(int, JOB_ID.findall(text))) & made.their_ids)}

    return planted(reply) - planted(question)


def findings(made, wire):
    """What each RPC and route gives away, if anything."""
    found, by_rpc = {}, requests(made)
    for method in made.methods:
        for request in (method.request(**fields) for fields in by_rpc[method.name]):
            found.setdefault(method.name, set()).update(learned(made, str(request), answer(wire, method, request)))
    site = Site(made.server.http, HTML).holding(wire.token)
    for route, some in paths(made).items():
        for path in some:
            reply = site.get(path) if route.startswith("GET") else site.post(path, hold="drain", reason="our-hold")
            assert reply.status < 500, path
            found.setdefault(route, set()).update(learned(made, path, f"{reply.headers}{reply.body.decode()}"))
    return {where: names for where, names in found.items() if names}


def test_every_rpc_and_route_is_tried(made):
    assert {method.name for method in made.methods} - requests(made).keys() == set()
    assert {f"{entry.method} {entry.path}" for entry in entries()} == paths(made).keys()


def test_an_unlimited_token_finds_everything(made):
    found = findings(made, made.unlimited)
    assert set().union(*found.values()) == {f"planted-{name}" for name in NAMES} | made.their_ids
    assert found.keys() >= {
        *("GetUsageReport", "GET /usage", "GET /builds", "GET /builds/{id:path}", "GET /tests", "GetEntry", "DiffJob"),
        *("ListBuilds", "GetBuild", "ListTargets", "ListOutputs", "ListTests", "GetConsole", "ListFlakyTests"),
        *("WaitExecution", "GetOperation", "WaitOperation", "ListOperations", "GetJobs", "ListJobs", "WatchJobs"),
        *("ExplainJob", "ReadLog", "Explain", "GetPresets", "GetOverview", "ListBots", "GetHistory"),
        *("GET /", "GET /metrics", "GET /fleet", "GET /fleet/bot", "GET /jobs", "GET /jobs/{id}", "GET /timeline"),
    }


@pytest.mark.parametrize("role", list(Role))
def test_a_limited_token_finds_nothing(made, role):
    assert findings(made, made.limited[role]) == {}


@pytest.mark.parametrize(
    "name", ["GetJobs", "WatchJobs", "ExplainJob", "ReadLog", "RetryJobs", "GetHistory", "SetHold", "Forget"]
)
def test_what_is_hidden_is_refused_like_what_does_not_exist(made, name):
    def refused(job, bot):
        fields = {"ids": [job]} if name.endswith("Jobs") else {"id": job}
        fields = {"bot": bot} if name in ("GetHistory", "SetHold", "Forget") else fields
        text = refusal(Code.NOT_FOUND, getattr(made.limited["operator"], name), **fields)
        return text.replace(str(job), "").replace(bot, "")

    assert (
        refused(made.their_running, "planted-bot")
        == refused(made.their_ended, "planted-on-demand")
        == refused(5, "absent")
    )


def test_a_limited_token_still_sees_its_own_and_what_is_shared(made):
    wire = made.limited["viewer"]
    bots = {bot.id: bot for bot in wire.ListBots(all_instances=True).bots}
    assert bots.keys() == set(BOTS)
    assert (bots["own"].reason, bots["drained"].reason, bots["reserved"].reservation) == (
        "our-hold",
        "(hidden)",
        "(hidden)",
    )
    assert (bots["busy"].state, list(bots["busy"].job_ids)) == (fleet_pb2.BUSY, [])
    assert "by root: our-hold" in [event.detail for event in wire.GetHistory(bot="own").events]
    assert [event.kind for event in wire.GetHistory(bot="drained").events] == ["registered", "drained"]
    assert [event.kind for event in wire.GetHistory(bot="moved").events] == ["registered"]
    assert list(wire.GetPresets().presets) == ["for-all"]

    assert wire.Explain(needs=platform({"gpu": "our-valeu"})).hints == [
        "No bot has gpu=our-valeu: did you mean gpu=our-value?"
    ]
    assert wire.Explain(reservation="planted-reservation").summary.startswith("1 of 7 bots can start it")
    assert wire.Explain(reservation="(hidden)").summary.startswith("0 of 7 bots can start it")
    assert response(wire.GetOperation(name=made.failure)).status.message.startswith(
        "0 of 7 bots can start it: 7 lack gpu"
    )
    assert response(wire.GetOperation(name=made.older_failure)).status.message == "no bot could run it"
    assert wire.GetJobs(ids=[made.our_blocked]).jobs[0].spec.after == [made.our_queued]
    waits = f"it waits for another job to succeed, job {made.our_queued} to succeed, another job to end"
    assert wire.ExplainJob(id=made.our_blocked).summary == waits
    assert sum(wire.GetOverview().bots.values()) == len(BOTS)


def test_a_limited_operator_releases_only_its_own_part_of_a_reservation(made):
    wire = made.limited["operator"]
    assert [bot.id for bot in wire.Reserve(name="same-name", bots=["own"], until=time.time() + 60).bots] == ["own"]
    assert not wire.Reserve(name="same-name").bots
    assert [bot.id for bot in made.unlimited.ListBots(all_instances=True).bots if bot.reservation == "same-name"] == [
        "planted-bot"
    ]


def test_a_request_id_does_not_fetch_the_ids_of_another_instance(made):
    fields = {"jobs": [{"action_digest": made.unmatched}], "request_id": "once"}
    with_both = made.wire("twice", "client", [OURS, "third"], "third")
    with_both.SubmitJobs(**fields)
    made.revoke("twice")
    narrowed = made.wire("twice", "client", [OURS])
    assert "has been used for other jobs" in refusal(Code.INVALID_ARGUMENT, narrowed.SubmitJobs, **fields)


def test_a_restart_changes_nothing_that_is_seen(made):
    made.server.restart()
    assert findings(made, made.limited["viewer"]) == {}
    assert made.limited["viewer"].ListBots(ids=["own"]).bots[0].reason == "our-hold"
