"""Rules for the source as a whole."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ["mcp_evalenv", "audit/evalenv_audit", "judge/evalenv_judge", "common/evalenv_common"]


@pytest.fixture(scope="module")
def modules():
    """Each module's syntax tree by its dotted name. Folders of data, such as bundled examples, are left out."""
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_bytes()
        )
        for package in map(ROOT.joinpath, PACKAGES)
        for path in package.rglob("*.py")
        if (path.parent / "__init__.py").exists()
    }


def public_classes(modules):
    for module, tree in modules.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield module, node


def imports(tree, modules):
    """Also those inside functions, and those that only the type checker follows."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in modules else node.module


def test_each_module_and_public_class_has_a_docstring(modules):
    lacking = [module for module, tree in modules.items() if not ast.get_docstring(tree)]
    lacking += [f"{module}.{node.name}" for module, node in public_classes(modules) if not ast.get_docstring(node)]
    assert lacking == []


def test_a_public_class_name_has_one_meaning(modules):
    homes = defaultdict(list)
    for module, node in public_classes(modules):
        homes[node.name].append(module)
    assert {name: places for name, places in homes.items() if len(places) > 1} == {}


def test_imports_form_no_circle(modules):
    graph = {module: set(imports(tree, modules)) & modules.keys() for module, tree in modules.items()}
    assert "mcp_evalenv.runtime.log_writer" in graph["mcp_evalenv.runtime.attempt"]
    # A circle raises CycleError, which names its modules.
    assert len(list(TopologicalSorter(graph).static_order())) == len(modules)
