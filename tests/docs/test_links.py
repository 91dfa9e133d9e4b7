"""Every link in the manual, and every page that a message or a comment names, exists."""

import re

from paths import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "results/README.md"]
CITING = ("src", "config", "workflow", "profiles", "benchmarks")


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken(links):
    """Return the links that lead nowhere, of those given as their file, their target and its anchor."""
    return [
        f"{file.relative_to(ROOT)}: {target.name}#{anchor}"
        for file, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def test_the_manuals_links_resolve():
    links = [
        (page, page.parent / path if path else page, anchor)
        for page in PAGES
        for path, anchor in re.findall(
            r"\[[^]]+\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text().replace("[subset]", "")
        )
    ]
    assert links and broken(links) == []


def test_the_pages_that_messages_and_comments_name_exist():
    files = (file for folder in CITING for file in (ROOT / folder).rglob("*.*") if file.suffix != ".pyc")
    links = [
        (file, ROOT / path, anchor)
        for file in files
        if file.is_file()
        for path, anchor in re.findall(r"(docs/[\w-]+\.md)(?:#([\w-]+))?", file.read_text())
    ]
    assert links and broken(links) == []
