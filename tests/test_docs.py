"""The manual points only at what exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def headings(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in headings(target)


def test_every_fault_names_a_test_that_exists():
    text = (ROOT / "docs" / "reliability.md").read_text()
    named = re.findall(r"`([\w/]+/test_\w+\.py)(?:::(\w+))?`", text)
    assert named
    for path, name in named:
        assert f"def {name or 'test_'}" in (ROOT / "tests" / path).read_text()
