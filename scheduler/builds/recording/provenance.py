"""Works out who built which commit, and in which CI run, from a build's metadata and a few of its variables."""

from collections.abc import Mapping

from ....common.limits import NAME_CHARS_MAX
from ....protos.builds_pb2 import Build

# For each field, the keys of --build_metadata or of the workspace status, and then the variables. The first one wins.
# A key may also have `STABLE_` in front of it.
_SOURCES = {
    "commit": (
        "COMMIT_SHA GIT_COMMIT BUILD_SCM_REVISION GIT_SHA BUILD_SCM_HASH COMMIT",
        "GITHUB_SHA CI_COMMIT_SHA BUILDKITE_COMMIT CIRCLE_SHA1 GIT_COMMIT COMMIT_SHA",
    ),
    "branch": (
        "BRANCH_NAME GIT_BRANCH BUILD_SCM_BRANCH BRANCH",
        "GITHUB_HEAD_REF GITHUB_REF_NAME CI_COMMIT_REF_NAME BUILDKITE_BRANCH CIRCLE_BRANCH BRANCH_NAME GIT_BRANCH",
    ),
    "repository": (
        "REPO_URL GIT_URL GIT_REMOTE BUILD_SCM_REMOTE",
        "GITHUB_REPOSITORY CI_PROJECT_URL BUILDKITE_REPO CIRCLE_REPOSITORY_URL GIT_URL",
    ),
    "ci_url": ("BUILD_URL CI_URL", "CI_JOB_URL BUILDKITE_BUILD_URL CIRCLE_BUILD_URL BUILD_URL"),
    "host": ("HOST BUILD_HOST", ""),
    "user": ("USER BUILD_USER", ""),
}
_GITHUB_RUN = ("GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID")
VARIABLES = frozenset(name for _, names in _SOURCES.values() for name in names.split()).union(_GITHUB_RUN)


def fill_in(build: Build, metadata: Mapping[str, str], variables: Mapping[str, str], *, keeps_user: bool) -> None:
    for field, (keys, names) in _SOURCES.items():
        values = [metadata.get(prefix + key) for key in keys.split() for prefix in ("", "STABLE_")]
        values += [variables.get(name) for name in names.split()]
        if field == "ci_url":
            if all(name in variables for name in _GITHUB_RUN):
                values.append("{}/{}/actions/runs/{}".format(*(variables[name] for name in _GITHUB_RUN)))
            values = [value for value in values if value and value.startswith(("http://", "https://"))]
        if (value := next(filter(None, values), "").strip()) and not (field == "user" and keeps_user):
            setattr(build, field, value if field == "ci_url" else value[:NAME_CHARS_MAX])
