"""The demo and the examples, run as their readers would run them."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.harness import ROOT, clean_environment

EXAMPLES = ROOT / "examples"


def run_alone(*command):
    """Its output, once it has succeeded and left neither a file nor a process behind."""
    with tempfile.TemporaryDirectory() as folder:  # Short, since a socket's path has to be.
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = clean_environment(PATH=path, TMPDIR=folder)
        done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=110)
        assert done.returncode == 0, done.stdout + done.stderr
        assert os.listdir(folder) == []
        environments = [process.info["environ"] or {} for process in psutil.process_iter(["environ"])]
        assert not [found for found in environments if found.get("TMPDIR") == folder]
    return done.stdout


def test_the_demo_lands_commands_on_the_right_bots_and_explains_the_one_that_fits_none():
    said = run_alone(sys.executable, EXAMPLES / "demo.py")
    assert re.findall(r"job [234] ran on (\w+)", said) == ["lab", "builder", "lab"]
    assert "bot\nmatch\nyard\n" in said and "\nR5CT10\n" in said
    assert re.search(r"Error: 0 of 2 bots can start it: .*1 has xcode=15.4, need >=16", said)
    assert "did you mean 'gpu'?" in said


@pytest.mark.slow
def test_the_device_lab_runs_without_hardware():
    said = run_alone(EXAMPLES / "device-lab/tour.sh")
    runs = re.findall(r"ran the (\w+) build on (\w+)", said)
    assert [build for build, _ in runs] == ["nightly"] * 3 + ["old", "new", "urgent"]
    galaxy, pixel_6, pixel_8, old, new, urgent = (phone for _, phone in runs)
    assert (galaxy, pixel_6, urgent) == ("RFCW20", "R5CT11", "RFCW21")
    assert old == new and {old, pixel_8} <= {"R5CT10", "RFCW21"}
    assert re.findall(r"(?m)^(\S+): app 1.0 passed on", said) == ["galaxy-s23", "pixel-6", "pixel-8"]
    assert re.search(r"R5CT10 +quarantined .*it does not answer", said)
    assert re.findall(r"(rack-\d) runs", said) == ["rack-1", "rack-2"]


def test_the_api_script_counts_words(farm, tmp_path):
    farm.start_server()
    farm.start_bot("only")
    (folder := tmp_path / "texts").mkdir()
    (folder / "a b.txt").write_text("one two three\n")
    (folder / "-c").write_text("four\n")
    env = farm.env | {"MATCHYARD_REMOTE": farm.address}
    said = subprocess.check_output([sys.executable, EXAMPLES / "count_words.py", folder], env=env, text=True)
    assert said == "-c: 1 words, counted on only\na b.txt: 3 words, counted on only\n"
