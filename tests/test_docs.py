import re
from urllib.parse import unquote

import pytest

import mcp_evalenv
from support.paths import REPO
from support.surface import pinned, surface

PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        target = page.parent / unquote(file) if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_python_page_lists_exactly_what_is_exported():
    table = prose(REPO / "docs/reference/python.md").split("## The names")[1].split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(row.split("|")[1] for row in table.splitlines() if row.startswith("|")))
    assert sorted(listed) == sorted(mcp_evalenv.__all__)


def test_no_promised_name_is_gone():
    now = surface()
    assert [owner for owner in pinned() if owner not in now] == []
    assert {owner: gone for owner, names in pinned().items() if (gone := names - now[owner])} == {}


def test_the_docs_name_every_command_and_flag():
    text = " ".join(page.read_text(encoding="utf-8") for page in PAGES)
    commands = {owner: flags for owner, flags in surface().items() if owner.startswith("mcp-evalenv")}
    words = {word for command, flags in commands.items() for word in (*command.split(), *flags)}
    assert words - set(re.findall(r"[\w-]+", text)) == set()


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(REPO)}" not in prose(PAGES[0])] == []
