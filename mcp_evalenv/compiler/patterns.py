"""Checks patterns, and brings them into the canonical form that the audit expects."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, get_args

from evalenv_audit.evidence import Outcome
from evalenv_audit.patterns.matchers import Matcher, matches
from evalenv_audit.rules import CHANGE_KINDS, PATTERN_KINDS, Pattern
from evalenv_common.fields import Entity, Field
from evalenv_common.text import listing, show, suggestion
from mcp_evalenv.compiler.manifest import CompiledTool
from mcp_evalenv.compiler.matchers import MatcherCompiler
from mcp_evalenv.compiler.sql_checks import SqlChecker, check_jq
from mcp_evalenv.spec.nodes import SpecNode

Role = Literal["goal", "allow", "forbid", "condition"]

_KINDS: dict[Role, tuple[str, ...]] = {
    "goal": (*CHANGE_KINDS, "call", "reply", "sql", "jq", "python", "any", "like_reference"),
    "allow": (*CHANGE_KINDS, "call", "reply", "sql", "jq"),
    "forbid": (*CHANGE_KINDS, "call", "reply", "sql", "jq", "python"),
    "condition": ("call", "user"),
}
_KEYS_OF_KIND = {
    "insert": ("values",),
    "update": ("where", "values", "fields"),
    "delete": ("where",),
    "call": ("args", "result", "outcome", "when", "after", "unless_after"),
    "reply": ("final", "after", "unless_after"),
    "like_reference": ("ignore", "ignore_case"),
}
_LABELS = ("id", "description", "weight", "severity", "count")
_MAY_BE_NULL = ("description", "result")
_COUNT = Field(type="integer")
_OUTCOME = Field(enum=list(get_args(Outcome)))
_COUNTS_TRIED = range(1001)


class PatternCompiler:
    """Checks a case's patterns, and gives them in the audit's canonical form."""

    def __init__(self, sql: SqlChecker, tools: Mapping[str, CompiledTool], declared_tools: Collection[str]) -> None:
        """`declared_tools` has the malformed ones too, so that one mistake is not reported again at each use."""
        self.sql, self.tools, self._declared_tools = sql, tools, declared_tools
        self._entities = sql.catalog.entities
        self.matchers = MatcherCompiler(self._entities)
        self.functions: dict[str, SpecNode] = {}
        """Those that `python` patterns name, each where it first stands."""

    def compile_list(self, patterns: Sequence[Pattern], role: Role, node: SpecNode, prefix: str = "") -> list[Pattern]:
        compiled = [self.compile(pattern, role, at) for pattern, at in node.along(patterns)]
        return [
            pattern.model_copy(update={"id": pattern.id or f"{prefix}{role}-{number}"})
            for number, pattern in enumerate(compiled, 1)
        ]

    def compile(self, pattern: Pattern, role: Role, node: SpecNode, within: Pattern | None = None) -> Pattern:
        kind = _kind_of(pattern, role, node)
        if kind is None:
            return Pattern(id=pattern.id, jq="false")
        tool = self.tools.get(pattern.call or "")
        if role == "allow" and kind not in CHANGE_KINDS and (kind != "call" or (tool and tool.read_only)):
            mend = "Only changes need an allow. To bound anything else, give a forbidden pattern a `count`."
            (node / kind).warn("this matches no change, so it allows nothing", mend)
        settled: dict[str, Any] = {"count": self._count(pattern, kind, role, node / "count")}
        if kind in CHANGE_KINDS:
            settled |= self._change(pattern, kind, role, node)
        elif kind == "call":
            settled |= self._call(pattern, role, node, within)
        elif kind in ("reply", "user"):
            settled[kind] = self.matchers.message(node / kind)
        elif kind == "sql":
            self.sql.select(pattern.sql or "", node / "sql", (), seed=True)
        elif kind == "jq":
            check_jq(pattern.jq or "", node / "jq")
        elif kind == "python":
            self.functions.setdefault(pattern.python or "", node / "python")
        elif kind == "any":
            settled["any"] = [self._option(parts, at) for parts, at in (node / "any").along(pattern.any)]
        else:
            self._check_ignored(pattern.ignore, node / "ignore")
            if isinstance(pattern.ignore_case, list):
                self._check_ignored(pattern.ignore_case, node / "ignore_case")
        for key in ("after", "unless_after"):
            if (condition := getattr(pattern, key)) is not None:
                settled[key] = self.compile(condition, "condition", node / key, pattern)
        return pattern.model_copy(update=settled)

    def tool(self, name: str, node: SpecNode) -> CompiledTool | None:
        if name not in self._declared_tools:
            node.unknown("tool", name, self._declared_tools, "Tools")
        return self.tools.get(name)

    def _option(self, parts: Sequence[Pattern], node: SpecNode) -> list[Pattern]:
        if not parts:
            node.error("an empty alternative would always hold", "Give it a pattern, or remove it.")
        for part, at in node.along(parts):
            for key in sorted(part.model_fields_set & {"weight", "severity"}):
                (at / key).warn(f"{key} has no effect inside any", "Put it beside `any`.")
        return [self.compile(part, "goal", at) for part, at in node.along(parts)]

    def _count(self, pattern: Pattern, kind: str, role: Role, node: SpecNode) -> Matcher | None:
        if pattern.count is None:
            if role in ("allow", "condition"):
                return None
            return {"is": 1} if role == "goal" and kind in CHANGE_KINDS else {"gte": 1}
        new_errors = node.problems.watch()
        matcher = self.matchers.matcher(node, _COUNT)
        if new_errors():
            return {"is": 1}
        if not isinstance(pattern.count, dict):
            matcher = {{"goal": "is", "allow": "lte"}.get(role, "gte"): matcher["is"]}
        near = (number + step for number in _numbers(matcher) for step in (-1, 0, 1))
        tried = [0, 1] if kind in ("jq", "python") else [*_COUNTS_TRIED, *near]
        holds = [matches(matcher, count) for count in tried if count >= 0]
        if kind in ("any", "like_reference") and matcher not in ({"is": 1}, {"gte": 1}):
            node.error(f"{kind} either holds or does not, so it has no count but 1")
        elif not any(holds):
            node.error("no number of matches satisfies this count")
        elif role == "forbid" and all(holds):
            cause = "in forbid, count is the number at which the pattern fails, so this always fails"
            node.error(cause, "Leave it out.")
        return matcher

    def _change(self, pattern: Pattern, kind: str, role: Role, node: SpecNode) -> dict[str, Any]:
        name = getattr(pattern, kind)
        if (entity := self._entities.get(name)) is None:
            (node / kind).unknown("entity", name, self._entities, "Entities")
            return {}
        for field in pattern.fields:
            if field not in entity.fields:
                (node / "fields").unknown("field", field, entity.fields, "Fields")
        if kind == "insert" and (generated := entity.generated_key) in pattern.values:
            mend = "Which number a new row got never decides a verdict. Match its other fields."
            (node / "values" / str(generated)).error(f"{generated} is a generated id", mend)
        if kind == "update" and role != "allow":
            _check_can_change([*pattern.values, *pattern.fields], entity, node)
        return {key: self.matchers.by_name(node / key, entity.fields) for key in ("where", "values")}

    def _call(self, pattern: Pattern, role: Role, node: SpecNode, within: Pattern | None) -> dict[str, Any]:
        tool = self.tool(pattern.call or "", node / "call")
        fields = tool.args if tool else None
        settled: dict[str, Any] = {"args": self.matchers.by_name(node / "args", fields, "argument")}
        if pattern.outcome is None:
            settled["outcome"] = {"not": {"is": "invalid"}} if role == "forbid" else {"is": "ok"}
        else:
            at = node / "outcome"
            listed = at._replace(value={"in": at.value}) if isinstance(at.value, list) else at
            settled["outcome"] = self.matchers.matcher(listed, _OUTCOME)
        if "result" in pattern.model_fields_set:
            settled["result"] = self.matchers.result(node / "result")
        if pattern.when is not None:
            self.sql.expression(pattern.when, node / "when", fields, seed=True)
        if pattern.same and (within is None or within.call is None):
            (node / "same").error("same ties the arguments of two calls together, and there is only one call here")
        later = self.tools.get(within.call or "") if within else None
        for name, way in pattern.same.items():
            if tool and name not in tool.args:
                (node / "same").error(f"{pattern.call} has no argument {show(name)}", suggestion(name, tool.args))
            elif later and within:
                self._check_way(way, within.call or "", later.args, node / "same")
        return settled

    def _check_way(self, way: str, owner: str, fields: Mapping[str, Field], node: SpecNode) -> None:
        noun, names = "argument", [way] if way in fields else way.split(".")
        for position, name in enumerate(names, 1):
            if name not in fields:
                node.error(f"{owner} has no {noun} {show(name)}", suggestion(name, fields))
                return
            if position < len(names):
                if (entity := fields[name].references) is None:
                    node.error(f"{owner}.{name} refers to no entity", f"Declare it as {name}: {{references: ENTITY}}.")
                    return
                noun, owner, fields = "field", entity, self._entities[entity].fields

    def _check_ignored(self, ignored: Sequence[str], node: SpecNode) -> None:
        known = [f"{name}.{field}" for name, entity in self._entities.items() for field in entity.fields]
        for name in ignored:
            if name not in known:
                node.unknown("field", name, known, "Write ENTITY.FIELD")


def _kind_of(pattern: Pattern, role: Role, node: SpecNode) -> str | None:
    kinds = [kind for kind in PATTERN_KINDS if getattr(pattern, kind) is not None]
    choices = listing(_KINDS[role], most=len(PATTERN_KINDS))
    if len(kinds) != 1:
        found = f"has {' and '.join(kinds)}" if kinds else "has none"
        mend = "Start each pattern with `- `." if kinds else "Add one."
        node.error(f"a pattern has one of {choices}, and this {found}", mend)
        return None
    (kind,) = kinds
    if kind not in _KINDS[role]:
        where = "after and unless_after" if role == "condition" else role
        (node / kind).error(f"{kind} cannot stand in {where}", f"Patterns here: {choices}")
        return None
    keys = [kind, *_KEYS_OF_KIND.get(kind, ()), *(["description"] if role == "condition" else _LABELS)]
    keys += {"allow": ["undone"], "condition": ["same"] if kind == "call" else []}.get(role, [])
    stray = [key for key in node.value if key not in keys]
    for key in stray:
        (node / key).error(f"{key} does not go with {kind} here", f"Keys here: {', '.join(keys)}")
    # Left empty by a slip of indentation, a key would silently make the pattern match more.
    empty = [key for key in keys if key in node.value and node.value[key] is None and key not in _MAY_BE_NULL]
    for key in empty:
        (node / key).error(f"{key} is empty", "Give it a value, or leave it out.")
    return None if stray or empty else kind


def _check_can_change(named: Sequence[str], entity: Entity, node: SpecNode) -> None:
    if named and all(name in entity.ignore for name in named):
        node.error(f"the entity ignores changes to {listing(named)}, so this never matches")
    elif named and all(name in entity.key for name in named):
        node.error("a changed key counts as a delete and an insert, so this never matches", "Select rows with `where`.")


def _numbers(value: Any) -> list[int]:
    if isinstance(value, dict | list):
        return [number for part in (value.values() if isinstance(value, dict) else value) for number in _numbers(part)]
    return [int(value)] if isinstance(value, int | float) else []
