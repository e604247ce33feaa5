import json
import re
import subprocess
import sys
from typing import ClassVar

import pytest
import yaml
from jsonschema import Draft7Validator

from mcp_evalenv.authoring.json_schema import KEY_HELP, spec_schema
from mcp_evalenv.errors import SpecError
from mcp_evalenv.spec.folder import bundled_environments
from mcp_evalenv.spec.values import plain
from mcp_evalenv.spec.yaml_reader import read_yaml
from support.paths import REPO, outside_data

SCHEMA = spec_schema()
CORE_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
SHORT_FORMS = """
version: 1
name: 2026
policy: {file: policy.md}
include: more.yaml
entities:
  orders:
    key: id
    ignore: note
    fields: {id: text, note: text?, due: {type: date?}, state: {enum: [open, NO], default: open}}
    rows: {file: orders.json}
tools:
  close:
    description: 1.10
    args: {id: text}
    steps:
      - {let: "select state from orders where id = :id", else: No such order.}
      - {do: "update orders set state = 'NO' where id = :id", else: {code: 404, message: Gone.}}
cases:
  close:
    task: {file: policy.md}
    tags: easy
    tools: close
    rows: {orders: {file: orders.json}}
    rubric: [Polite?]
    outages: [{call: close, nth: 2, effect: unavailable}]
    goal:
      - {update: orders, fields: state, where: {id: {in: [007, {not: x}]}}, severity: gate}
      - {call: close, outcome: [ok, refused], count: {gte: 1}}
    reference: [{call: close, args: {id: "007"}, outcome: ok}, {say: true}]
"""
FILES = {"policy.md": "Close it.", "more.yaml": "cases: {}", "orders.json": '[{"id": "007"}]'}


class Yaml12(yaml.CSafeLoader):
    """The core schema of YAML 1.2, which editors use."""

    yaml_implicit_resolvers: ClassVar = {
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"({form})$")) for tag, form in CORE_SCALARS.items()]
    }


Yaml12.add_constructor("tag:yaml.org,2002:int", lambda loader, node: int(node.value))


def complaints(text):
    """As our reader sees the text, and as an editor does."""
    views = plain(read_yaml(text, "spec")), yaml.load(text, Yaml12)
    return [[f"{e.json_path}: {e.message[:200]}" for e in Draft7Validator(SCHEMA).iter_errors(view)] for view in views]


def keys_by_model():
    models = SCHEMA["definitions"] | {"Spec": SCHEMA, "Field": SCHEMA["definitions"]["Field"]["anyOf"][1]}
    return {name: model["properties"] for name, model in models.items() if name != "Matcher"}


def test_the_command_prints_a_valid_schema(cli):
    printed = cli("schema").json
    Draft7Validator.check_schema(printed)
    assert printed == json.loads(json.dumps(SCHEMA))


def test_every_key_has_a_description_and_none_is_left_over():
    keys = {(model, key): schema for model, keys in keys_by_model().items() for key, schema in keys.items()}
    assert [key for key, schema in keys.items() if not schema.get("description")] == []
    assert {(model, key) for model in KEY_HELP for key in KEY_HELP[model]} <= keys.keys()


@pytest.mark.parametrize(
    "spec", [*bundled_environments().values(), REPO / "tests/spec/full_spec.yaml"], ids=lambda spec: spec.parent.name
)
def test_it_accepts_the_specs_of_this_project(spec):
    assert complaints(spec.read_text("utf-8")) == [[], []]


def test_it_accepts_the_acceptance_spec():
    assert complaints((outside_data("acceptance/refund-desk") / "env_spec.yaml").read_text("utf-8")) == [[], []]


def test_it_accepts_the_airline_spec(tmp_path):
    prepare = REPO / "environments/tau_airline/prepare.py"
    subprocess.run([sys.executable, prepare, outside_data("tau-bench"), tmp_path / "out"], check=True, timeout=300)
    assert complaints((tmp_path / "out/env_spec.yaml").read_text("utf-8")) == [[], []]


def test_it_accepts_the_short_forms_that_the_loader_does(load_env):
    assert load_env(SHORT_FORMS, FILES).cases == ["close"]
    assert complaints(SHORT_FORMS) == [[], []]
    assert complaints("version: 1\nname: x\ndatabase: shop.db\n") == [[], []]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("version: 1", "version: 2"),
        ("name: 2026", ""),
        ("policy: {file:", "policy: {path:"),
        ("include:", "includes:"),
        ("ignore:", "ignored:"),
        ("note: text?", "note: string"),
        ("type: date?", "type: day?"),
        ("default: open", "defualt: open"),
        ("rows: {file: orders.json}\n", "rows: {file: orders.json, shet: 1}\n"),
        ("{orders: {file:", "{orders: {fil:"),
        ("  close:\n    description", "  Close:\n    description"),
        ("else: No", "otherwise: No"),
        ("message: Gone", "mesage: Gone"),
        ("nth: 2", "nth: 0"),
        ("effect: unavailable", "effect: down"),
        ("severity: gate", "severity: hard"),
        ("{not: x}", "{isnt: x}"),
        ("gte: 1", "min: 1"),
        ("[ok, refused]", "[ok, denied]"),
        ("outcome: ok}", "outcome: fine}"),
        ("{say: true}", "{says: true}"),
    ],
)
def test_it_rejects_the_slips_that_the_compiler_does(load_env, right, wrong):
    spec = SHORT_FORMS.replace(right, wrong)
    with pytest.raises(SpecError):
        load_env(spec, FILES)
    assert all(complaints(spec))
