"""An ordinary mistake gets one line that names its cause; and the shell completes what one types."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.rig import sh
from tests.harness import program

pytestmark = pytest.mark.xdist_group(__name__)
ABSENT = "0" * 64 + "/5"

MISTAKES = {
    "job list --remote unix:no-socket": "start one with `matchyard up`",
    "job list --remote ftp://somewhere": "is not a server address",
    "job list --state done": "the states are PENDING, RUNNING",
    "job list --since yesterday": "is not a time: write 2031-05-17",
    "job list --page x": "is not a page token",
    "job show first": "is not a job id",
    "job logs 999": "there is no job 999",
    "job cancel {pending} 999": "there is no job 999",
    "job retry {pending}": "is still PENDING",
    "job outputs {pending}": "has no outputs yet",
    "job wait --group nothing": "no job has that group",
    "job reproduce {pending} .": "is not empty",
    "job submit --after 999 -- true": "there is no job 999 to wait for",
    "job submit -p os= linux -- true": "'os=' lacks its value",
    "job list --since 09:00:00": "is not a time",
    "job submit --timeout 1:30 -- true": "or H:MM:SS",
    "execute command ls -l": "'ls' is not a folder",
    "execute command . ls -l -v": "'-v' may be for ls or for Matchyard",
    "job submit -p os -- true": "'os' lacks its value",
    "job submit -p xcode '>=' -- true": "malformed need xcode",
    "job submit --preset android -- true": "the presets are android-lab",
    "job submit --each gpu -- true": "has a value for 'gpu'",
    "job submit --timeout 30d -- true": "2,592,000 seconds; it can be from 0 to 7d",
    "job submit --output ../up -- true": "has to be a relative path",
    "job submit --name {long} -- true": "the limit is 1,024",
    "job submit --name {not_utf8} -- true": "is not valid UTF-8",
    f"job submit --input-digest {ABSENT} -- true": "is missing from the store",
    "execute command no-folder -- true": "'no-folder' does not exist",
    "execute command . --": "give the command after `--`",
    "fleet drain build nobody": "there is no bot 'nobody'",
    "fleet drain build --device P8": "has no device 'P8'",
    "fleet reserve r build --until 2001-01-01": "has already passed",
    "fleet history build --between {pending} {pending}": "did not run on the bot 'build'",
    "fleet run no-script.sh": "there is no file no-script.sh",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_gets_one_line_and_changes_nothing(lab, api, command):
    pending = api.jobs.submit(sh("true", needs={"gpu": "h100"}))
    words = shlex.split(command.format(pending=pending, long="n" * 2000, not_utf8=os.fsdecode(b"\xff")))
    done = lab.cli(*words, check=False)
    assert done.returncode in (1, 2) and done.stdout == ""
    [line] = done.stderr.splitlines()
    assert line.startswith("Error: ") and MISTAKES[command] in line
    assert [(job.id, job.state) for job in api.jobs.page(1).jobs] == [(pending, "PENDING")]
    assert {(bot.state, bot.reservation) for bot in api.fleet.list()} == {("idle", "")}


def test_a_misspelt_command_gets_a_suggestion(farm):
    assert "Did you mean 'job'?" in farm.cli("jobs", check=False).stderr


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("fl", ["fleet"]), ("job re", ["reproduce", "retry"]), ("fleet run --ser", ["--serial", "--server-cert"])],
)
def test_bash_completes_commands_and_flags(farm, typed, offered):
    script = f"""
        eval "$(matchyard completion bash)"
        COMP_WORDS=(matchyard {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p matchyard | sed 's/.*-F //; s/ .*//') matchyard
        echo "${{COMPREPLY[@]}}"
    """
    env = farm.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([program("bash"), "-c", script], env=env, capture_output=True, text=True, check=True)
    assert sorted(done.stdout.split()) == offered
