import re
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv.check.command import check
from mcp_evalenv.runtime.environment import loaded_env_of
from mcp_evalenv.spec.folder import bundled_environments

BUNDLED = sorted(bundled_environments())
PAGE = Path(__file__).parents[1] / "docs/reference/environments.md"


def test_the_easy_medium_and_hard_environments_are_bundled():
    assert {"refunds", "contracts", "payables"} <= set(BUNDLED)


@pytest.mark.parametrize("name", BUNDLED)
def test_every_case_is_proven_without_a_warning(name):
    proof = check(loaded_env_of(mcp_evalenv.load(name)), strict=True)

    assert [(case.case, problem.kind, problem.detail) for case in proof.cases for problem in case.problems] == []
    assert proof.ok
    # A copy with an injection has its mutants tried on the clean case.
    assert all(case.mutants.caught for case in proof.cases if "--" not in case.case)


@pytest.mark.parametrize("name", BUNDLED)
def test_there_are_eight_cases_with_a_refusal_and_the_docs_describe_each(name, cli):
    cases = cli("list", name, "--json").json["cases"]
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {name}\n")[1].split("\n## ")[0]

    assert len(cases) >= 8
    assert any("refusal" in case["tags"] for case in cases)
    assert sorted(re.findall(r"^\| `(.+?)` \|", section, re.MULTILINE)) == sorted(case["id"] for case in cases)
