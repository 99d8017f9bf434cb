"""Keeps Bazel's persistent workers alive between actions.

A worker is only a shortcut. Every action's command also works by itself, which is called a *plain run*. So whatever
goes wrong in here raises `NeedsPlainRun`, and the runner starts over without a worker.
"""
