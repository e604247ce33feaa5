"""The cache, the stored form and random damage, on a spec that uses every key."""

import json
import random
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from mcp_evalenv import SpecError
from mcp_evalenv.compiler import build
from mcp_evalenv.compiler.cache import CompileCache
from mcp_evalenv.compiler.cases import CaseCompiler
from mcp_evalenv.errors import StoreError
from mcp_evalenv.spec.yaml_reader import read_yaml

FULL = Path(__file__).with_name("full_spec.yaml").read_text()
FILES = {
    "policy.md": "Be kind.",
    "more.yaml": "cases: {two: {task: Look., user: {persona: Calm.}, goal: [{call: look}]}}",
    "people.json": '{"P1": {"email": "a@example.com"}}',
    "tools.py": "import helpers\ndef look(ctx, **args): return {'ok': 1}",
    "helpers.py": "",
}
ODD = [None, True, 0, -1, 1.5, 10**30, "", " ", "x", "\0", "{", ":n", "../x", "名", "x" * 300, [], {}, [[]], [None]]
MUTANTS = 200


@pytest.fixture
def spec(write_env):
    return write_env(FULL, FILES) / "env_spec.yaml"


@pytest.fixture
def builds(monkeypatch):
    """The manifests that were really built."""
    made, real = [], build.build
    monkeypatch.setattr(build, "build", lambda *args: made.append(real(*args)) or made[-1])
    return made


def test_a_manifest_read_back_equals_what_was_compiled(spec, home, builds, monkeypatch):
    cases, real = [], CaseCompiler.compile
    monkeypatch.setattr(CaseCompiler, "compile", lambda *args: cases.append(real(*args)) or cases[-1])
    read = CompileCache(home).open(CompileCache(home).compile(spec).id)
    assert read.manifest.model_dump_json() == builds[0].model_dump_json()
    assert [read.case(name).model_dump() for name in ("one", "two")] == [case.model_dump() for case in cases]
    assert read.manifest.warnings == []


def test_the_same_content_is_built_once_wherever_it_lies(spec, write_env, home, builds):
    twin = write_env(FULL, FILES | {"unused.txt": "x"}) / "env_spec.yaml"
    assert CompileCache(home).compile(spec).id == CompileCache(home).compile(twin).id
    assert len(builds) == 1


@pytest.mark.parametrize("name", ["env_spec.yaml", *FILES])
def test_an_edit_to_any_source_is_built_anew(spec, home, name):
    before = CompileCache(home).compile(spec)
    (spec.parent / name).write_text((spec.parent / name).read_text() + "\n")
    assert CompileCache(home).compile(spec).manifest.spec_hash != before.manifest.spec_hash


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"\xff" * path.stat().st_size)])
@pytest.mark.parametrize("part", ["*.db", "manifest.json", "by-source/*", "tools.py"])
def test_a_damaged_entry_is_mended(spec, home, part, damage):
    first = CompileCache(home).compile(spec).id
    (path,) = home.rglob(part)
    whole = path.read_bytes()
    damage(path)
    assert CompileCache(home).compile(spec).id == first
    assert path.read_bytes() == whole


def test_processes_that_compile_at_once_agree(spec, home):
    code = (
        "import sys, pathlib, mcp_evalenv.compiler.build, mcp_evalenv.compiler.cache as s; print(flush=True); input();"
        "print(s.CompileCache(pathlib.Path(sys.argv[1])).compile(pathlib.Path(sys.argv[2])).id)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    rivals = [subprocess.Popen([sys.executable, "-c", code, home, spec], **pipes) for _ in range(2)]
    for rival in rivals:
        rival.stdout.readline()
    for rival in rivals:
        rival.stdin.write(b"\n")
    (compiled_id,) = {rival.communicate(timeout=60)[0].decode().strip() for rival in rivals}
    assert {path.name for path in (home / "compiled").iterdir()} == {compiled_id, "by-source", "by-path"}


def test_a_failed_write_of_the_template_is_a_store_error_and_leaves_nothing(spec, home):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        with pytest.raises(StoreError, match="free space"):
            CompileCache(home).compile(spec)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path for path in home.rglob("*") if path.is_file()] == []
    assert CompileCache(home).compile(spec).manifest.name == "full"


def slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


def mutate(document, rng):
    everywhere = list(slots(document))
    (holder, key), (other, other_key) = rng.choice(everywhere), rng.choice(everywhere)
    own, others, odd = json.loads(json.dumps([holder[key], other[other_key], rng.choice(ODD)]))
    match rng.choice(["drop", "retype", "swap", "wrap", "rename"]):
        case "drop":
            del holder[key]
        case "swap":
            holder[key], other[other_key] = others, own
        case "wrap":
            holder[key] = rng.choice([[own], {str(other_key): own}])
        case "rename" if isinstance(holder, dict):
            holder[str(rng.choice([other_key, other_key, odd]))] = holder.pop(key)
        case _:
            holder[key] = odd


def test_a_mutated_spec_compiles_or_gets_a_spec_error(spec, home):
    original, refused = json.dumps(read_yaml(FULL, "")), 0
    for seed in range(MUTANTS):
        rng, document = random.Random(seed), json.loads(original)
        for _ in range(rng.choice([1, 1, 2, 3])):
            mutate(document, rng)
        spec.write_text(json.dumps(document, ensure_ascii=False, indent=1), encoding="utf-8")
        try:
            compiled = CompileCache(home).compile(spec)
            for name in compiled.manifest.cases:
                compiled.initial_state(name)
        except SpecError as error:
            assert all(problem.line >= 1 and problem.cause for problem in error.problems)
            refused += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert MUTANTS / 2 < refused < MUTANTS
