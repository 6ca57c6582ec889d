"""Whatever the manual or the source points a reader to is there."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "reformer_jax"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *PACKAGE.rglob("*.md")])
SOURCE_FOLDERS = ("reformer_jax", "benchmarks", "configs", "data_prep", "examples", "notebooks", "tests")


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def exists(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_leads_somewhere(page):
    links = re.findall(r'(?:\]\(|src=")([^)"]+)', prose(page))
    assert [link for link in links if "://" not in link and not exists(link, page)] == []


def test_every_page_that_the_source_names_exists():
    sources = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    named = {
        (str(path.relative_to(ROOT)), link)
        for path in sources
        if path.suffix in {".py", ".sh", ".ipynb", ".html", ".js"}
        for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", path.read_text())
    }
    assert named and [pair for pair in sorted(named) if not exists(pair[1], ROOT / "README.md")] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_architecture_names_code_that_exists():
    page = (ROOT / "docs" / "architecture.md").read_text()
    places = re.findall(r"`([\w/]+(?:\.py|/))`(?:: `([\w.]+)`)?", page)
    assert places
    for name, definition in places:
        path = PACKAGE / name if (PACKAGE / name).exists() else ROOT / name
        assert path.exists(), name
        for part in filter(None, definition.split(".")):
            assert re.search(rf"(class|def) {part}\b", path.read_text()), definition
