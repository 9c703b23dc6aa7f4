"""Every relative link in the Markdown, and every page that the code names, leads somewhere."""

import re

from tests.support.programs import PROJECT

PAGES = [
    *PROJECT.glob("*.md"),
    *PROJECT.glob("docs/**/*.md"),
    *(page for group in ("plugins", "taps", "targets") for page in PROJECT.glob(f"{group}/*/*.md")),
]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    """GitHub makes a heading's anchor by dropping its punctuation, and putting `-` for each space."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def resolves(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


def test_every_relative_link_and_anchor_resolves():
    assert [(page, link) for page in PAGES for link in links(page) if not resolves(*link)] == []


def test_the_readme_links_to_every_page():
    assert set(PROJECT.glob("docs/**/*.md")) - {path for path, _ in links(PROJECT / "README.md")} == set()


def test_the_pages_that_the_code_names_exist():
    files = [PROJECT / "meltano.yml", *PROJECT.glob("*/*/src/**/*.py"), *PROJECT.glob("tests/**/*.py")]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    named = re.findall(r"(docs/[\w/-]+\.md)#?([\w-]*)", text)
    assert named
    assert [(path, anchor) for path, anchor in named if not resolves(PROJECT / path, anchor)] == []


def test_the_files_that_the_architecture_names_exist():
    _, *sections = re.split(r"^In `(.+)`:$", (PROJECT / "docs/architecture.md").read_text(), flags=re.M)
    texts = (text.partition("\n## ")[0] for text in sections[1::2])
    named = [(folder, re.findall(r"`([\w/]+\.py)`", text)) for folder, text in zip(sections[::2], texts, strict=True)]
    assert all(files for _, files in named)
    assert [file for folder, files in named for file in files if not (PROJECT / folder / file).exists()] == []
