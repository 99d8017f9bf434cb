import contextlib
import functools

import pytest

from tests.clients.bazel import Bazel


@pytest.fixture(scope="session")
def warm_bazel(tmp_path_factory):
    """Gives the one Bazel of each major version, started on first use."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda version: stack.enter_context(Bazel(version, tmp_path_factory.mktemp("bazel"))))


@pytest.fixture(params=[pytest.param(v, id=f"bazel{v}", marks=pytest.mark.xdist_group(f"bazel{v}")) for v in (7, 9)])
def bazel(request, warm_bazel):
    """Each supported Bazel in turn. A test starts with `bazel.load`."""
    return warm_bazel(request.param)
