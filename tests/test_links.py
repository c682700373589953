"""Every relative link in the manual and the notebooks leads to a file, and to a heading in it."""

import json
import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.support import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("notebooks/*.ipynb")),
]


def prose(page):
    """A page's Markdown, without its blocks of code."""
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells)
    return re.sub(r"^ *```.*?^ *```", "", text, flags=re.M | re.S)


def anchors(page):
    """Those that GitHub and the built site both give to the headings."""
    headings = re.findall(r"^#+ +(.+?) *$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    links = re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [link for link in links if not resolves(link, page)]


def resolves(link, page):
    parts = urlsplit(link)
    if parts.scheme or parts.netloc:
        return True
    target = page.parent / unquote(parts.path) if parts.path else page
    return target.exists() and (not parts.fragment or parts.fragment in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("## Is `ok` true?\n```sh\n# comment\n```\n")
    good = ["other.md", "other.md#is-ok-true", "#own", "https://example.org/#x"]
    bad = ["gone.md", "other.md#comment", "#is-ok-true"]
    links = " ".join(f"[`a`\nlink]({link})" for link in good + bad)
    (page := tmp_path / "page.md").write_text(f"# Own\n`f[0](x)` {links}\n")
    assert broken_links(page) == bad
