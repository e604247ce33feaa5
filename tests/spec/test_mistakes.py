"""Each mistake gives one problem, on the line marked §, with a cause and a mend."""

import pytest

TASK = "    task: Pay O-1.\n"
ARG = "      order_id: text\n"
DO = "      - do: update orders set status = 'paid' where id = :order_id\n"
GOAL = "    goal:\n      - {update: orders, where: {id: O-1}, values: {status: paid}}\n"
CALL = "{call: pay, args: {order_id: O-1}}"
ARGS = f"    args:\n{ARG}"


def in_case(lines):
    return TASK, f"{TASK}    {lines}\n"


def schema(text):
    return ARGS, f"    input_schema: §{text}\n"


MISTAKES = [
    # The top level
    ("version: 1\nname: shop", "§name: shop", "version is missing", "version: 1"),
    ("version: 1", "§version: 2", "version 2", "Upgrade"),
    ("version: 1", "§```yaml\nversion: 1", "not valid YAML", "fence"),
    ("name: shop", "§name:\xa0shop", "not valid YAML", "no-break space"),
    ("policy:", "§polcy:", "unknown key polcy", "Did you mean policy?"),
    ("entities:", "§entites:", "unknown key entites", "Did you mean entities?"),
    ("policy: Be kind.", "§database: shop.db", "there is no file shop.db", "In the folder"),
    ("policy: Be kind.", "§clock: tomorrow", "ISO 8601", ""),
    ("policy: Be kind.", "§policy: {file: policy.md}", "there is no file policy.md", "In the folder"),
    ("policy: Be kind.", "§policy: {file: a.md, also: b.md}", "expected text", "no other key"),
    ("policy: Be kind.", "§include: more/*.yaml", "no file matches", "relative"),
    ("  list_orders:\n", "§list_orders:\n", "unknown key list_orders", "Keys here"),
    ("  list_orders:\n", "§tools:\n  list_orders:\n", "duplicate key tools", "line 18"),
    # Text that YAML would cut short
    (TASK, "    §task: Pay order #1 now.\n", "takes #1 for a comment", "quotes"),
    ("'paid' where", "§'paid #now' where", "takes #now' for a comment", "`|` block"),
    ("'paid' where", "§'paid # now' where", "unrecognized token", "`|` block"),
    ("order_id: O-1}}", "§order_id: #W1}}", "takes #W1}} for a comment", "quotes"),
    (CALL, "§{say: Hello, world}", "`world` for a key", "comma"),
    ("total: 5}", "§total: 1,786.00}", "`786.00` for a key", "comma"),
    ('"{total}"', "§{total}", "`total` for a key", "quote jq"),
    ('"{total}"', "§{total: .total}", "expected text", "quotes"),
    (TASK, "    §task: Note: pay O-1.\n", "not valid YAML", "quotes"),
    (TASK, "§\ttask: Pay O-1.\n", "not valid YAML", "not tabs"),
    (TASK, f"{TASK}    §task: Again.\n", "duplicate key task", "line 39"),
    # Keys left empty
    (DO, f"{DO}        §when:\n", "when is left empty", "remove it"),
    (DO, f"{DO}        §else:\n", "else is left empty", "remove it"),
    (*in_case("§tools:"), "tools is left empty", "remove it"),
    (*in_case("limits: {§calls: }"), "calls is left empty", "remove it"),
    ("{id: keep, delete: orders}", "call: pay\n    §unless_after:", "unless_after is left empty", "indented"),
    ("{id: keep, delete: orders}", "call: pay\n    §args:", "args is left empty", "indented"),
    (TASK, '    §task: " "\n', "must not be blank", "text"),
    # Fields
    ("total: money", "§total: decimal", "not a valid type", "Did you mean money?"),
    ("total: money", "§total:", "expected a type", "text"),
    ("{enum: [open, paid], default: open}", "§[open, paid]", "expected a type", "enum"),
    ("default: open", "§default: opne", "not one of its values", "Did you mean open?"),
    ("body: text?", "§body: {required: false}", "unknown key required", "Did you mean optional?"),
    ("body: text?", "§body: {type: boolean, max: 1}", "max does not apply", "integer"),
    ("body: text?", "§body: {pattern: '['}", "regular expression", "quotes"),
    ("body: text?", "§body: {type: integer, min: 2, max: 1}", "no value fits", "Swap"),
    ("body: text?", "§body: id", "whole key", "references"),
    ("body: text?", "§body: any", "type any", "json"),
    ("body: text?", "§body: {type: list, items: {references: orders}}", "references has no effect", "require"),
    ("body: text?", "§ID: text", "cannot tell ID from id", "Rename"),
    ("id: id", "§id: {type: id, default: 1}", "no default", "Remove"),
    ("id: id", "§id: serial", "not a valid type", "Choices"),
    ("id: text", "§id: text?", "neither optional", "required"),
    ("{references: orders}", "§{references: orders.id}", "unknown entity", "Did you mean orders?"),
    ("{references: orders}", "§{references: orders, type: integer}", "key of orders is text", "Leave the type out"),
    ("  notes:\n", "  notes:\n    §key: nid\n", "key nid is not among", "Did you mean id?"),
    ("  notes:\n", "  notes:\n    §ignore: [bdy]\n", "unknown field bdy", "Did you mean body?"),
    # Rows
    ("O-2, total: 7.25", "§O-1, total: 7.25", "duplicate id O-1", "Keep one"),
    ("total: 7.25", "§total: 7.255", "more than 2 decimals", ""),
    ("total: 7.25", "§total: $7.25", "expected an amount", "digits"),
    ("total: 7.25", "§total: 1e-99999999999999999999", "out of a number's range", ""),
    ("O-2, total: 7.25", "§O-2", "missing field total", "optional"),
    ("{id: O-2, total: 7.25}", "id: O-2\n        §totl: 1", "unknown field totl", "Did you mean total?"),
    ("text?\n", "text?\n    rows:\n      - §{order_id: O-9}\n", "orders has no row O-9", "Add that row"),
    ("text?\n", "text?\n    §rows: notes.json\n", "expected a list of rows", "{file: notes.json}"),
    ("O-2, status: paid", "§O-3, status: paid", "missing field total", "seed has no orders O-3"),
    ("O-2, status: paid", "§O-2, status: lost", "not one of its values", "open, paid"),
    ("      orders:\n        -", "      §order:\n        -", "unknown entity order", "Did you mean orders?"),
    ("      orders:\n        -", "      notes: [§{order_id: O-9}]\n      orders:\n        -", "no row O-9", "Add"),
    # Tools
    ("  list_orders:", "  §List-Orders:", "[a-z][a-z0-9_]{0,47}", "a-z"),
    ("description: Pay", "§descripton: Pay", "unknown key descripton", "Did you mean description?"),
    (ARG, "      §order_id: {unique: true}\n", "unique has no effect on an argument", "require"),
    (ARG, "      §order_id: {index: true}\n", "index has no effect on an argument", "entity"),
    (ARG, f"{ARG}      §n: {{type: integer, default: many}}\n", "expected a whole number", "digits"),
    (ARG, f"{ARG}      §n: {{type: list, items: {{default: a}}}}\n", "no effect", "beside"),
    ("where id = :order_id\n        else", "where id = §:order\n        else", "parameter :order", "mean :order_id?"),
    ("select total", "select §totl", "no such column: totl", "Did you mean total?"),
    ("from orders\n", "from §ordrs\n", "no such table: ordrs", "Did you mean orders?"),
    ("'paid' where", '§"paid" where', "no such column", "write 'paid'"),
    ("do: update", "§let: update", "expected a select", "`do`"),
    (DO, "      - §do: delete from notes; delete from orders\n", "only one statement", "step of its own"),
    (DO, f"{DO}        §types: {{x: money}}\n", "no column x", "Columns"),
    ("from orders\nforbid", "from orders\n        §types: {total: {min: 1}}\nforbid", "min has no effect", "require"),
    ("{order_id}.", "§{order}.", "unknown name {order}", "Did you mean order_id?"),
    ('"{total}"', '§"{total"', "jq does not compile", "block"),
    ('"{total}"', '§"{totl}"', "nothing binds totl", "Did you mean total?"),
    ('"{total}"', "|\n      {total,\n       §id: .order}", "nothing binds order", "Did you mean order_id?"),
    (ARGS, f"{ARGS}    §read_only: true\n", "has a `do` step", "Remove"),
    (ARGS, f"{ARGS}    §input_schema: {{}}\n", "either args or an input_schema", "Remove"),
    (*schema("{properties: {order_id: {type: text}}}"), "not a valid JSON Schema", "string"),
    (*schema("{properties: {order_id: {}}, required: [order]}"), "is no property", "Did you mean order_id?"),
    (*schema("{properties: {order_id: {$ref: '#/$defs/x'}}}"), "points at no schema", "#/$defs"),
    (*schema("{properties: {order_id: {$ref: '#/properties/order_id'}}}"), "leads back to itself", "#/$defs"),
    # Cases
    ("  one:", '  §"one\\ntwo":', "one line of printable text", "Rename"),
    (GOAL, "    §goal: []\n", "no gate goal", "must be so"),
    (GOAL, "    §goal: [{call: pay, severity: soft}]\n", "no gate goal", "must be so"),
    (GOAL, "    §goal: {call: pay}\n", "expected a list", "`- `"),
    ("{update: orders,", "§{id: keep, update: orders,", "duplicate id keep", "env_spec.yaml:36"),
    (CALL, "§{call: py}", "unknown tool py", "Did you mean pay?"),
    (CALL, "§{call: pay, args: {order: O-1}}", "unknown argument order", "outcome: invalid"),
    (CALL, "§{call: pay}", "missing argument order_id", "outcome: invalid"),
    (CALL, "§{call: pay, say: Done.}", "exactly one of", "`- `"),
    (CALL, "§{call: pay, outcome: refused, result: 1}", "has no result", "Remove"),
    (*in_case("§tools: [py]"), "unknown tool py", "Did you mean pay?"),
    (*in_case("§user: {script: [Yes], persona: Calm}"), "either script or persona", "example"),
    (*in_case("§limits: {call: 3}"), "unknown key call", "Did you mean calls?"),
    (*in_case("§rubric: [{id: a, question: One}, {id: a, question: Two}]"), "duplicate id a", "Rename"),
    (*in_case("§outages: [{call: pay, effect: lost}]"), "not a valid effect", "lost_response"),
    (*in_case("§outages: [{call: pay}, {call: pay, nth: [1, 2]}]"), "already has an outage", "Keep one"),
    (*in_case("tools: [pay]\n    §outages: [{call: list_orders}]"), "does not offer list_orders", "`tools`"),
    (*in_case("§events: [{after: {call: pay}, do: 'delete from notes where id = :id'}]"), ":id", ":order_id"),
    (*in_case("§examples: [{name: a, script: [], verdict: pass}]"), "not a valid verdict", "Did you mean passed?"),
    (*in_case("§examples: [&a {name: a, script: [], verdict: failed}, *a]"), "duplicate name a", "Rename"),
]


@pytest.mark.parametrize(("old", "new", "cause", "mend"), MISTAKES, ids=[mistake[2] for mistake in MISTAKES])
def test_a_mistake_is_reported_once_at_its_line(edited, problems, old, new, cause, mend):
    (problem,) = problems(edited(old, new))
    assert cause in problem.cause
    assert mend in problem.mend


def test_an_error_reads_as_place_cause_and_mend(edited, problems):
    (problem,) = problems(edited("'paid' where id = :order_id", "§'paid' where id = :ordr_id"))
    assert str(problem).endswith(
        "env_spec.yaml:29: tools.pay.steps[1]: unknown parameter :ordr_id\n"
        "  Did you mean :order_id? Bound here: :order_id, :total"
    )


def test_mistakes_in_every_part_are_reported_together(edited, problems):
    spec = edited(
        *("policy:", "§polcy:", "body: text?", "§body: string", "total: 7.25", "§total: many"),
        *("select total", "select §totl", "description: List", "§descr: List", "delete: orders", "§delete: ordrs"),
        *(TASK, f"{TASK}    §task: Again.\n", "status: paid}}", "§status: payed}}", CALL, "§{call: py}"),
    )
    assert len(problems(spec)) == 9


def test_a_script_is_held_against_the_whole_input_schema(edited, problems):
    raw = "    input_schema: {properties: {order_id: {}, legs: {type: array, items: {enum: [out, back]}}}}\n"
    (problem,) = problems(edited(ARGS, raw, "order_id: O-1}}", "§legs: [out, bak]}}"))
    assert problem.path.endswith("args.legs[1]")


WARNINGS = [
    ("forbid:\n  - {id: keep, delete: orders}\n", "§forbid:\n", "forbid is left empty"),
    ("List the orders.\n", "List the orders.\n    §args:\n", "args is left empty"),
    (ARG, f"{ARG}      §n: {{min: 1, optional: true}}\n", "count its characters"),
    (ARG, f"{ARG}      §n: {{default: 1}}\n", "with no type this is text"),
    (DO, "      - let: select count(*) as n from notes\n        §else: None.\n", "else can never fire"),
    (DO, "      - do: insert into notes (order_id) values ('O-1')\n        §else: No.\n", "else can never fire"),
    (DO, "      - §rows: select * from notes\n", "nothing uses these rows"),
    ("'paid' where id = :order_id", "§'paid' where id = ':order_id'", "plain text"),
    (*schema("{properties: {order_id: {type: string, minlength: 1}}}"), "no keyword minlength"),
    (*schema("{anyOf: [{properties: {order_id: {}}}]}"), "flatten"),
    ("List the orders.", "§" + "x" * 4097, "cuts a description"),
]


@pytest.mark.parametrize(("old", "new", "cause"), WARNINGS, ids=[warning[2] for warning in WARNINGS])
def test_what_is_legal_but_has_no_effect_gets_a_warning(edited, compiled, old, new, cause):
    spec = edited(old, new)
    ((file, line, _, said, mend),) = compiled(spec.replace("§", "")).manifest.warnings
    assert (file, line) == ("env_spec.yaml", spec[: spec.index("§")].count("\n") + 1)
    assert cause in said
    assert mend


def test_a_right_spec_gets_no_warning(edited, compiled):
    assert compiled(edited("version: 1", 'version: "1"', "shop", "shop 👩\u200d🔧")).manifest.warnings == []
    assert compiled(edited()).manifest.warnings == []
