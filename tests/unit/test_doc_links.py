"""Every relative link in the Markdown files leads to a file that exists, and to a heading that it has."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
# src/stoker/config/reference.md is checked as docs/settings.md, which is generated from it.
PATTERNS = ("*.md", "benchmarks/*.md", "deploy/**/*.md", "docs/**/*.md", "examples/**/*.md", "tests/**/*.md")
PAGES = sorted(str(page.relative_to(ROOT)) for pattern in PATTERNS for page in ROOT.glob(pattern))


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    seen = Counter()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def broken_links(page):
    parts = (part for token in tokens(page) for part in token.children or ())
    for link in filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts)):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = (page.parent / unquote(url.path)).resolve() if url.path else page
        heading = unquote(url.fragment) if target.suffix == ".md" else ""
        if not target.exists() or (heading and heading not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES)
def test_every_link_resolves(page):
    assert list(broken_links(ROOT / page)) == []


def test_missing_files_and_headings_are_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# `stoker why`: what's wrong?\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n[a](#top) [b](other.md#stoker-why-whats-wrong) [c](other.md#twice-1) [d](https://example.com/x.md)\n"
        "`[e](code.md)` [f](gone.md) ![g](gone.png) [h](#bottom)\n\n| [i](other.md#comment) |\n|---|\n"
    )
    assert list(broken_links(page)) == ["gone.md", "gone.png", "#bottom", "other.md#comment"]
