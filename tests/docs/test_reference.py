"""The manual's generated pages are current, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.fixture(scope="module")
def generated():
    return runpy.run_path(str(ROOT / "scripts/write_reference.py"))["pages"]()


def test_the_generated_pages_are_current(generated):
    stale = [path.name for path, page in generated.items() if path.read_text() != page]
    assert not stale, "run `make reference`"


def test_every_option_and_key_is_explained(generated):
    rows = [line for page in generated.values() for line in page.splitlines()]
    assert [row for row in rows if row.endswith(("|  |", "| (required) |"))] == []


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
