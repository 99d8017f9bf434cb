import pytest

from tests.web.browser import Browser


@pytest.fixture(scope="module")
def chromium():
    with Browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    """No page may raise an error in its script, or break its own content security policy."""
    chromium.look_like()
    yield chromium
    chromium.get("about:blank")
    assert chromium.faults() == []
