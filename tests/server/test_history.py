"""Job filters against a plain scan, on each database."""

import random

import pytest

from matchyard.protos import jobs_pb2

pytestmark = pytest.mark.xdist_group("server-history")
WORDS = ["a", "b", "'; --", "部署", "100%"]


def passes(job, chosen):
    spec, pools = job.spec, [need.value for need in job.needs.properties]
    has = {
        "ids": [job.id],
        "names": [spec.name],
        "groups": [spec.group],
        "accounts": [spec.account],
        "reservations": [spec.reservation],
        "bots": spec.bots,
        "pools": pools,
        "states": [job.state],
    }
    return (
        all(set(chosen[key]) & set(values) for key, values in has.items() if key in chosen)
        and set(chosen.get("tags", ())) <= set(spec.tags)
        and chosen.get("since", 0) <= job.submitted_at <= chosen.get("until", float("inf"))
    )


def test_filters_and_pages_agree_with_a_scan(wire):
    rng = random.Random(1)
    actions = [wire.action({"pool": word}, do_not_cache=True) for word in WORDS]
    ids = []
    for _ in range(4):
        specs = [
            {key: rng.choice(WORDS) for key in ("name", "group", "account", "reservation")}
            | {"action_digest": rng.choice(actions), "tags": rng.sample(WORDS, 3), "bots": rng.sample(WORDS, 1)}
            for _ in range(40)
        ]
        ids += wire.SubmitJobs(jobs=specs).ids
    wire.CancelJobs(filter={"ids": rng.sample(ids, 20)})
    jobs = wire.GetJobs(ids=ids[::-1]).jobs
    found_some = 0
    for _ in range(60):
        choices = {
            key: rng.sample(WORDS, 2)
            for key in ("names", "groups", "accounts", "reservations", "bots", "pools", "tags")
        }
        choices |= {"ids": rng.sample(ids, 80), "states": [rng.choice([jobs_pb2.PENDING, jobs_pb2.CANCELLED])]}
        choices |= {"since": rng.choice(jobs).submitted_at, "until": rng.choice(jobs).submitted_at}
        chosen = dict(rng.sample(list(choices.items()), rng.randint(1, 3)))
        listed, token = [], ""
        while True:
            page = wire.ListJobs(filter=chosen | {"instance_names": [wire.instance]}, page_size=25, page_token=token)
            listed += [job.id for job in page.jobs]
            if not (token := page.next_page_token):
                break
        assert listed == [job.id for job in jobs if passes(job, chosen)], chosen
        found_some += bool(listed)
    assert found_some > 40

    assert wire.PruneJobs(older_than_seconds=3600).pruned == 0
    assert wire.PruneJobs().pruned == 20
    assert len(wire.ListJobs(filter={"instance_names": [wire.instance]}, page_size=1000).jobs) == 140
