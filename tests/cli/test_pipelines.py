"""Jobs that take other jobs' outputs, pipelines in one submission, and fetching, retrying and summing up a group."""

import json

import pytest

from matchyard.client import InputFrom
from matchyard.common.errors import BadRequest
from tests.cli.rig import sh, submit, unique, until_running

pytestmark = [pytest.mark.xdist_group(__name__), pytest.mark.slow]

LIST_FILES = "find . ! -type d | LC_ALL=C sort | xargs grep -H ."


def folder_of(path, **files):
    for name, text in files.items():
        (file := path / name.replace("_", "/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    return path


def said(api, job_id):
    job = api.jobs.wait(job_id)
    assert job.state == "COMPLETED", job
    return api.jobs.output(job_id)[0].decode().split()


def test_a_job_waits_for_its_sources_and_gets_their_outputs_beside_its_own_inputs(lab, api, gate, tmp_path):
    line = f"{gate}; mkdir -p bin lib; echo 'echo ran' > bin/app; chmod +x bin/app; echo so > lib/a; ln -s lib/a link"
    build = api.jobs.submit(sh(line, outputs=["bin/app", "lib", "link"]))
    own = folder_of(tmp_path / "own", lib_b="mine")
    [test] = submit(lab, "--input", own, "--input-from", build, line=f"bin/app; readlink link; {LIST_FILES}")
    before = api.jobs.get(test)
    assert (before.reason, before.input_from) == ("Dependency", (InputFrom((build,)),))
    assert api.jobs.why(test).summary == f"it waits for job {build} to succeed"
    gate.open()
    assert said(api, test) == ["ran", "lib/a", "./bin/app:echo", "ran", "./lib/a:so", "./lib/b:mine", "./link:so"]
    assert api.jobs.get(test).action_digest != before.action_digest
    api.jobs.reproduce(test, tmp_path / "again")
    assert (tmp_path / "again/inputs/lib/a").read_text() == "so\n"


def test_several_sources_go_into_a_folder_each(lab, api):
    a, b = api.jobs.submit_group([sh("echo $X > out", outputs=["out"])], each_env={"X": ["a", "b"]})
    flags = ["--input-from", f"{a}\n{b}:both/deep", "--input-from", f"{a}:one", "--input-from", f"{b},"]
    [report] = submit(lab, *flags, line=LIST_FILES)
    assert set(said(api, report)) == {f"./{b}/out:b", f"./both/deep/{a}/out:a", f"./both/deep/{b}/out:b", "./one/out:a"}
    assert f"{a}, {b} into both/deep/ID" in lab.cli("job", "show", report).stdout


def test_the_cache_covers_the_merged_inputs(api):
    def taker(word):
        source = api.jobs.submit(sh(f"echo {word} > word", outputs=["word"]))
        job_id = api.jobs.submit(sh(f"cat word # {salt}", cache=True), input_from=source)
        return said(api, job_id), api.jobs.get(job_id).cached

    salt = unique()
    assert list(map(taker, ["old", "new", "old"])) == [(["old"], False), (["new"], False), (["old"], True)]


def test_a_source_that_fails_or_clashes_fails_the_job_with_the_cause(api, tmp_path):
    failed = api.jobs.submit(sh("exit 1"))
    assert api.jobs.wait(api.jobs.submit(sh("true"), input_from=failed)).reason == "DependencyNeverSatisfied"
    source = api.jobs.submit(sh("echo theirs > word", outputs=["word"]))
    job = api.jobs.wait(api.jobs.submit(sh("true", inputs=folder_of(tmp_path, word="ours")), input_from=source))
    assert (job.state, job.attempts) == ("FAILED", ())
    assert f"its own inputs and the outputs of job {source} clash: they differ at 'word'" in job.message


def test_both_jobs_of_a_pair_get_the_outputs(api):
    source = api.jobs.submit(sh("echo made > word", outputs=["word"]))
    pair = api.jobs.submit_group([sh("cat word"), sh("cat word word")], back_to_back=True, input_from=source)
    assert [said(api, job_id) for job_id in pair] == [["made"], ["made", "made"]]


def test_inputs_merge_and_a_clash_is_refused(lab, api, tmp_path):
    one, two = folder_of(tmp_path / "one", d_a="1", same="s"), folder_of(tmp_path / "two", d_b="2", same="s")
    stored = api.upload(folder_of(tmp_path / "three", d_c="3"))
    [job_id] = submit(lab, "--input", one, "--input", two, "--input-digest", stored, line=LIST_FILES)
    assert said(api, job_id) == ["./d/a:1", "./d/b:2", "./d/c:3", "./same:s"]
    for other, path in ((folder_of(tmp_path / "text", d_a="other"), "d/a"), (folder_of(tmp_path / "kind", d="x"), "d")):
        with pytest.raises(BadRequest, match=f"clash: they differ at '{path}'"):
            api.jobs.submit(sh("true", inputs=[one, other]))


def test_a_pipeline_is_queued_whole_or_not_at_all(api):
    pipeline = api.jobs.pipeline(tags="nightly")
    build = pipeline.add(sh("echo app > app", outputs=["app"]))
    tests = pipeline.add(sh("cp app out", outputs=["out"]), input_from=build, each_env={"ONLY": "one"})
    report = pipeline.add(sh(LIST_FILES), input_from=InputFrom(tests, "results"), name="report")
    with pytest.raises(BadRequest, match="another pipeline"):
        api.jobs.submit(sh("true"), after=build)
    assert not list(api.jobs.list(group=pipeline.group))
    assert pipeline.submit() == pipeline.submit() == [*build.ids, *tests.ids, *report.ids]
    assert said(api, report.ids[0]) == [f"./results/{tests.ids[0]}/out:app"]
    assert [job.tags for job in api.jobs.list(group=pipeline.group)] == [("nightly",)] * 3
    assert said(api, api.jobs.submit(sh("cat app"), input_from=build)) == ["app"]

    refused = api.jobs.pipeline()
    refused.add(sh("true", needs={"xcode": ">="}), after=refused.add(sh("true")))
    with pytest.raises(BadRequest, match="malformed need"):
        refused.submit()
    assert not list(api.jobs.list(group=refused.group))


PIPELINE = """
[make]
input = ["src"]
env = { WORD = "a, b" }
output = ["out"]
priority = -2
command = ["sh", "-c", "echo $WORD | cat - given > out"]

[use]
input-from = "make"
needs = { pool = "ci", "resources:cpu" = 1 }
each-env = { N = "1..2", FLAGS = ["-a,b"] }
preemptible = true
timeout = "1:00:00"
command = ["sh", "-c", "echo $N $FLAGS; cat out"]
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_a_pipelines_file_takes_the_flags_of_submit(lab, api, tmp_path, encoding, newline):
    folder_of(tmp_path / "src", given="c")
    (file := tmp_path / "steps.toml").write_text(PIPELINE, encoding, newline=newline)
    steps = lab.json("job", "pipeline", file)
    assert [said(api, job_id) for job_id in steps["use"]] == [[n, "-a,b", "a,", "b", "c"] for n in "12"]
    make, use = api.jobs.get_many([*steps["make"], steps["use"][0]])
    assert (make.name, make.priority, use.name, use.preemptible, use.timeout) == ("make", -2, "use", True, 3600)
    assert (use.group, use.bot) == (make.group, "build")


def test_a_mistake_in_a_pipelines_file_is_named_with_its_line_and_queues_nothing(lab, api, tmp_path):
    mistakes = {
        'input_from = "a"': "line 5: b.input_from: unknown key; did you mean input-from?",
        'after = "c"': "line 5: b.after: there is no earlier step 'c': the earlier steps are a",
        'input = "nowhere"': "line 5: b.input: Directory",
        'retries = "many"': "line 5: b.retries: 'many' is not a valid",
        "needs = { xcode = 15.10 }": "line 5: b.needs.xcode: put a fraction in quotes",
        'input-from = "a:../up"': "line 3: b: '../up' has to be a relative path",
        'each = "colour"': "line 3: b: no working bot that fits the job has a value for 'colour'",
        "[c]": "line 5: c: the step needs a command",
    }
    for line, complaint in mistakes.items():
        (file := tmp_path / "steps.toml").write_text(f'[a]\ncommand = ["true"]\n[b]\ncommand = ["true"]\n{line}\n')
        done = lab.cli("job", "pipeline", file, "--group", group := unique(), check=False)
        assert done.returncode == 1 and complaint in done.stderr
        assert not list(api.jobs.list(group=group))


def test_jobs_retried_together_keep_their_dependencies(lab, api, tmp_path):
    build = api.jobs.submit(sh(f"cp {tmp_path}/source app", outputs=["app"]))
    deploy = api.jobs.submit(sh("cat app"), input_from=build)
    announce = api.jobs.submit(sh("true"), after=deploy)
    api.jobs.wait(announce)
    done = lab.cli("job", "retry", "--wait", announce, build, check=False)
    assert [job.reason for job in api.jobs.get_many(map(int, done.stdout.split()))] == [
        "DependencyNeverSatisfied",
        "NonZeroExitCode",
    ]
    folder_of(tmp_path, source="mended")
    new_deploy, new_build = api.jobs.retry([deploy, build])
    assert said(api, new_deploy) == ["mended"]
    assert (api.jobs.get(new_deploy).after, api.jobs.get(new_deploy).retry_of) == ((new_build,), deploy)


def test_a_groups_failures_are_named_retried_and_fetched(lab, api, tmp_path):
    pipeline = api.jobs.pipeline()
    line = f"echo $N > out; [ $N != 2 ] || [ -e {tmp_path}/mended ] || exit 3"
    tests = pipeline.add(sh(line, outputs=["out"]), each_env={"N": [1, 2]}, name="test")
    pipeline.add(sh("cat */out > all", outputs=["all", "chart.png"]), input_from=tests, name="report")
    (good, bad, report), group = pipeline.submit(), ("--group", pipeline.group)
    waited = lab.cli("job", "wait", *group, check=False)
    assert waited.returncode == 3
    tally, first, second = waited.stderr.splitlines()[-3:]
    assert (tally, first) == (
        "3 jobs: 1 completed, 2 failed",
        f"  job {bad} (test N=2): FAILED (NonZeroExitCode), exit code 3",
    )
    assert second.startswith(f"  job {report} (report): FAILED (DependencyNeverSatisfied)")

    (tmp_path / "mended").touch()
    retried = lab.cli("job", "retry", *group, "--failed", "--wait")
    new_test, new_report = map(int, retried.stdout.split())
    assert retried.stderr.endswith(f"Warning: job {new_report} (report) did not make chart.png\n2 jobs: 2 completed\n")
    assert api.jobs.get(new_report).missing_outputs == ("chart.png",)
    assert api.jobs.retry(group=pipeline.group, failed=True) == []
    assert [job.id for job in api.jobs.latest(group=pipeline.group)] == [good, new_test, new_report]
    assert lab.cli("job", "wait", *group, "--latest").stderr.endswith("3 jobs: 3 completed\n")
    waited = lab.cli("job", "wait", *group, check=False)
    assert waited.returncode == 3 and f"retried as job {new_test}" in waited.stderr and "--latest" in waited.stderr

    lab.cli("job", "outputs", *group, fetched := tmp_path / "fetched")
    assert {path.name: sorted(file.read_text() for file in path.iterdir()) for path in fetched.iterdir()} == {
        str(good): ["1\n"],
        str(bad): ["2\n"],
        str(report): [],
        str(new_test): ["2\n"],
        str(new_report): ["1\n2\n"],
    }
    assert len(api.jobs.retry(group=pipeline.group)) == 3


def test_a_retry_by_group_takes_the_outputs_of_a_copy_that_was_made_earlier(api, tmp_path):
    pipeline = api.jobs.pipeline()
    build = pipeline.add(sh(f"cp {tmp_path}/source app", outputs=["app"]))
    pipeline.add(sh("cat app"), input_from=build)
    api.jobs.wait_many(pipeline.submit())
    second_build, _ = api.jobs.wait_many(api.jobs.retry(group=pipeline.group, failed=True))
    folder_of(tmp_path, source="mended")
    third_build = api.jobs.retry(second_build.id)
    [deploy] = api.jobs.retry(group=pipeline.group, failed=True, request_id=(request := unique()))
    assert (said(api, deploy), api.jobs.get(deploy).after) == (["mended"], tuple(third_build))
    assert api.jobs.retry(group=pipeline.group, failed=True, request_id=request) == [deploy]


def test_fetching_a_group_skips_a_job_that_has_not_ended_and_says_so(lab, api, gate, tmp_path):
    done, running = api.jobs.submit_group(
        [sh("mkdir -p a/b", outputs=["a", "a/b", "."]), sh(gate)], group=(g := unique())
    )
    assert api.jobs.wait(done).missing_outputs == ()
    until_running(api, running)
    fetched = lab.cli("job", "outputs", "--group", g, tmp_path / "out", "--json", check=False)
    assert (fetched.returncode, list(json.loads(fetched.stdout))) == (1, [str(done)])
    assert f"Warning: skipping job {running}" in fetched.stderr
