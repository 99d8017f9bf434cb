"""The manual stays true to the product, and to itself."""

import re

import pytest

from tests import reference
from tests.harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_command_reference_is_what_help_prints():
    assert reference.PATH.read_text() == reference.reference(), "run `make reference`"


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(
        re.findall(r"\((docs/\S+?)\)", prose(PAGES[0]))
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_in_examples_use_flags_that_exist(page):
    known = set(re.findall(r"--[a-z][a-z-]*", reference.reference()))
    for line in re.findall(r"(?m)(?:^|[ /`=])matchyard ([^`'\n]*)", page.read_text().replace("\\\n", "")):
        assert set(re.findall(r"(?<!\S)--[a-z][a-z-]*", line.partition(" -- ")[0])) <= known, line
