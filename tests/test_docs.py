import re
from functools import cache
from itertools import takewhile
from urllib.parse import unquote

import pytest

import mcp_evalenv
from support.paths import REPO
from support.surface import pinned, surface

PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]
REFERENCE = sorted((REPO / "docs/reference").glob("*.md"))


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


def code(text):
    """Each line of a shell block, and each code span."""
    shell = "".join(re.findall(r"(?ms)^ *```(?:sh|console)\b.*?\n(.*?)^ *```", text)).replace("\\\n", " ")
    spans = re.findall(r"`([^`]+)`", re.sub(r"(?ms)^ *```.*?^ *```", "", text))
    return [*shell.splitlines(), *(" ".join(span.split()) for span in spans)]


def flags(snippet):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", snippet))


@cache
def commands():
    """The long flags of each command, by its words. Those of the program itself are under ""."""
    found = {owner: names for owner, names in surface().items() if owner.split()[0] == "mcp-evalenv"}
    return {owner.partition(" ")[2]: flags(" ".join(names)) for owner, names in found.items()}


def calls(text):
    """Each `mcp-evalenv ...` in code: the command, or the word that is none, and the flags that it is given."""
    for snippet in code(text):
        for rest in re.findall(
            r"(?:^|[$|(&] ?|=\S+ )mcp-evalenv ([^|#;&)]*)", re.sub(r"'[^']*'|\"[^\"]*\"", "", snippet)
        ):
            words = rest.split(" -- ")[0].split()
            name = " ".join(takewhile(re.compile(r"[a-z][a-z-]*").fullmatch, words[:2]))
            first = name.partition(" ")[0]
            is_group = any(other.startswith(f"{first} ") for other in commands())
            yield name if is_group else first, flags(" ".join(words))


def mentions(text, command):
    """Whether code in the text calls the command or starts with it. The bare word in a sentence does not count."""
    return any(re.match(rf"(.*mcp-evalenv )?{command}( |$)", snippet) for snippet in code(text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_flag_in_an_example_exists(page):
    for name, given in calls(page.read_text(encoding="utf-8")):
        assert name in commands()
        assert given - commands()[name] - commands()[""] - {"--help"} == set(), name


def test_the_reference_shows_a_call_of_every_command():
    shown = {name for page in REFERENCE for name, _ in calls(page.read_text(encoding="utf-8"))}
    assert {name for name in commands() if not any(f"{each} ".startswith(f"{name} ") for each in shown)} == set()


def test_every_flag_is_on_a_reference_page_with_its_command():
    texts = [page.read_text(encoding="utf-8") for page in REFERENCE]
    missing = {}
    for name, wanted in commands().items():
        shown = flags(" ".join(" ".join(code(text)) for text in texts if not name or mentions(text, name)))
        missing[name] = wanted - shown - {"--home", "--json"}  # commands.md describes these two once, for all
    assert {name: lacking for name, lacking in missing.items() if lacking} == {}


def test_only_code_documents_a_command():
    assert not mentions("Then run it, with `--runs 2`.", "run")
    text = "`mcp-evalenv attempt nwe --cas x`\n```sh\nA=1 mcp-evalenv run desk --runs 2 | jq --raw-output\n```"
    assert dict(calls(text)) == {"run": {"--runs"}, "attempt nwe": {"--cas"}}


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(REPO)}" not in prose(PAGES[0])] == []
