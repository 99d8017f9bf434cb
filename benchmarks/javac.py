"""Thirty remote javac actions from Bazel, on a sandboxed bot with persistent workers and on one without."""

import time
import uuid
from functools import partial

from benchmarks import servers
from benchmarks.rows import Ratio, interleaved
from tests.clients.bazel import Bazel
from tests.harness import ROOT

ACTIONS = 30
SOURCE = """
import java.util.*;
import java.util.stream.*;

public class {name} {{
  record Count(String word, long times) {{}}

  public static List<Count> commonest(Collection<String> lines, int limit) {{
    return lines.stream()
        .flatMap(line -> Arrays.stream(line.split(" ")))
        .filter(word -> !word.equals("{salt}"))
        .collect(Collectors.groupingBy(String::toLowerCase, TreeMap::new, Collectors.counting()))
        .entrySet().stream()
        .map(entry -> new Count(entry.getKey(), entry.getValue()))
        .sorted(Comparator.comparingLong(Count::times).reversed())
        .limit(limit)
        .toList();
  }}
}}
"""
BUILD = """
load("//:javac.bzl", "jar")
[jar(name = source[:-5], srcs = [source]) for source in glob(["*.java"])]
"""


def build(bazel, address):
    """Every source is new, so nothing comes from a cache."""
    for name in (f"Words{number}" for number in range(ACTIONS)):
        (bazel.workspace / "many" / f"{name}.java").write_text(SOURCE.format(name=name, salt=uuid.uuid4().hex))
    flags = ["--jobs=8", f"--remote_executor=grpc://{address}", "--experimental_remote_mark_tool_inputs"]
    bazel.run("build", "//:worker", *flags)
    bazel.run("build", "//many:all", "--nobuild", *flags)
    started = time.perf_counter()
    done = bazel.run("build", "//many:all", *flags)
    seconds = time.perf_counter() - started
    assert f" {ACTIONS} remote." in done.output, done.output
    return seconds


def builds(bazel, workers):
    """Each round has a new bot, so its first build starts the workers, and its second finds them warm."""
    with servers.farm() as farm:
        farm.start_server()
        farm.start_bot("bot", "--sandbox", "bwrap", "--persistent-workers", workers)
        return {name: build(bazel, farm.address) for name in (("first", "second") if workers else ("first",))}


def rows(options):
    with servers.scratch() as folder, Bazel(9, folder) as bazel:
        bazel.load(ROOT / "examples" / "javac-worker")
        (bazel.workspace / "many").mkdir()
        (bazel.workspace / "many" / "BUILD").write_text(BUILD)
        # The workers go first, so it is they who meet a Bazel that has not warmed up.
        values = interleaved(options.rounds, {"kept": partial(builds, bazel, 2), "plain": partial(builds, bazel, 0)})
    work, plain = f"Bazel 9, {ACTIONS} javac actions", values["plain", "first"]
    return [
        Ratio(f"{work}, warm workers, s", values["kept", "second"], "no workers", plain, 3, lower_is_better=True),
        Ratio(
            f"{work}, workers not yet started, s", values["kept", "first"], "no workers", plain, lower_is_better=True
        ),
    ]
