"""Edits an author's YAML as text, so that its comments and layout stay."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from evalenv_common.files import replacing
from evalenv_common.text import show, suggestion
from mcp_evalenv.errors import EvalEnvError, NotFound, SpecError
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.scripts import step_of
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.spec.folder import bundled_environments, find_spec
from mcp_evalenv.spec.loader import load_spec
from mcp_evalenv.spec.models import ScriptStep
from mcp_evalenv.spec.text_files import marked_encoding
from mcp_evalenv.spec.values import plain
from mcp_evalenv.spec.yaml_reader import as_yaml, is_json, read_yaml

Environment = str | os.PathLike[str]

_FRAMES = (yaml.StreamStartEvent, yaml.DocumentStartEvent)

REMOVED = object()
"""As the value for `edit_file`, it takes the key out."""


class Block(dict[str, Any]):
    """A mapping that is written with a line for each key, and for each item of its lists. Any other takes one line."""


def add_example(
    manager: AttemptManager, environment: Environment, case: str, name: str, verdict: str, script: Sequence[ScriptStep]
) -> Path:
    """Gives the file that was edited."""
    example = Block(name=name, verdict=verdict, script=as_data(script))
    return edit_case(manager, environment, case, "examples", example, append=True)


def set_reference(manager: AttemptManager, environment: Environment, case: str, script: Sequence[ScriptStep]) -> Path:
    """In place of the one that the case has. Gives the file that was edited."""
    return edit_case(manager, environment, case, "reference", as_data(script))


def edit_case(
    manager: AttemptManager, environment: Environment, case: str, key: str, value: Any, *, append: bool = False
) -> Path:
    """Set a key of a case, or append to its list. If the spec would not compile then, it stays as it was."""
    spec = own_spec(environment)
    loaded = load_spec(spec)
    if case not in (cases := loaded.declared("cases")):
        mend = suggestion(case, cases, "Cases") + " A case that a template makes cannot be edited on its own."
        raise NotFound(f"{spec} does not write out a case {show(case)}\n  {mend}")
    path = Path((loaded.node / "cases" / case).place.file)
    if path.suffix == ".py":
        raise EvalEnvError(f"the case {case} is made by {path}\n  Add it there by hand: {key}: {as_yaml(value)}")
    with undone_on_error() as undo:
        edit_file(path, ["cases", case, key], value, undo, append=append)
        manager.load_to_read(spec)
    return path


def script_of(attempt: AttemptView) -> list[ScriptStep]:
    """All that the agent and the user did. A call states its outcome unless that was `ok`."""
    steps = []
    with attempt.current():
        for kind, n in attempt.order:
            if kind == "call":
                call = attempt.calls[n - 1]
                steps.append(ScriptStep(call=call.tool, args=call.sent, outcome=call.outcome))
            elif kind == "message":
                steps.append(ScriptStep.saying(attempt.messages[n - 1].role, attempt.messages[n - 1].text))
            elif (event := attempt.events[n - 1]).call:
                steps.append(step_of(event).model_copy(update={"outcome": event.call.outcome}))
            elif event.wait is not None:
                steps.append(step_of(event))
    return [step.model_copy(update={"outcome": None}) if step.outcome == "ok" else step for step in steps]


def as_data(script: Sequence[ScriptStep]) -> list[dict[str, Any]]:
    keys = set(ScriptStep.model_fields)
    return [step.model_dump(by_alias=True, exclude_defaults=True, include=keys) for step in script]


def own_spec(environment: Environment) -> Path:
    spec = find_spec(environment)
    if not os.path.lexists(environment) and spec in bundled_environments().values():
        raise EvalEnvError(f"{environment} is bundled with mcp-evalenv\n  Copy {spec.parent}, and edit the copy.")
    return spec


@contextmanager
def undone_on_error() -> Iterator[ExitStack]:
    with ExitStack() as undo:
        try:
            yield undo
        except OSError as error:
            raise EvalEnvError(f"cannot write {error.filename}: {error.strerror}\n  Nothing was changed.") from None
        except SpecError as error:
            raise EvalEnvError(f"nothing was changed, as the spec would not compile:\n{error}") from None
        undo.pop_all()


def edit_file(path: Path, keys: Sequence[str], value: Any, undo: ExitStack, *, append: bool = False) -> None:
    """Set the value under these keys, or append it to the list there. The encoding and the line ends stay."""
    data = path.read_bytes()
    text = data.decode(encoding := marked_encoding(data) or "utf-8")
    line_end = "\r\n" if "\r\n" in text else "\n"
    holder = expected = plain(read_yaml(text, str(path)))
    for key in keys[:-1]:
        holder = holder[key]
    held = holder.get(keys[-1])
    items = held if isinstance(held, list) else [] if held is None else [held]
    holder[keys[-1]] = whole = [*items, value] if append else value
    if value is REMOVED:
        del holder[keys[-1]]
    with suppress(SpecError, KeyError):
        if is_json(text):
            edited = json.dumps(expected, ensure_ascii=False, indent=2).replace("\n", line_end) + line_end
        else:
            edited = _spliced(text, keys, whole, line_end, append=append)
        # An alias or a merge could carry the edit to another case, or hide part of this one.
        if plain(read_yaml(edited, str(path))) == expected:
            replace_file(path, edited.encode(encoding))
            undo.callback(replace_file, path, data)
            return
    cause = f"{path}: {'.'.join(keys)} is shared by an alias, or laid out in a way that cannot be edited safely"
    mend = "Remove it by hand." if value is REMOVED else f"Add this by hand: {as_yaml(value)}"
    raise EvalEnvError(f"{cause}\n  {mend}")


def block_lines(block: Block) -> Iterator[str]:
    for key, value in block.items():
        if isinstance(value, Block):
            yield from (f"{as_yaml(key)}:", *(f"  {line}" for line in block_lines(value)))
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield from (f"{as_yaml(key)}:", *(f"  {line}" for item in value for line in _item_lines(item)))
        else:
            yield f"{as_yaml(key)}: {as_yaml(value)}"


def _item_lines(item: Any) -> list[str]:
    first, *rest = block_lines(item) if isinstance(item, Block) else [as_yaml(item)]
    return [f"- {first}", *(f"  {line}" for line in rest)]


def replace_file(path: Path, data: bytes) -> None:
    """At once, through a link, and with the mode that it has."""
    real = path.resolve()
    with replacing(real) as file:
        if real.exists():
            # A rename would get past a file that its owner made read-only.
            real.open("ab").close()
            shutil.copymode(real, file.name)
        file.write(data)


@dataclass
class _Span:
    """Where a value is written. A mapping's `parts` are its keys and values in turn."""

    event: Any
    end: int
    parts: list["_Span"] = field(default_factory=list)

    @classmethod
    def read(cls, event: Any, events: Iterator[Any]) -> "_Span":
        span = cls(event, event.end_mark.index)
        if isinstance(event, yaml.CollectionStartEvent):
            for inner in events:
                if isinstance(inner, yaml.CollectionEndEvent):
                    break
                span.parts.append(cls.read(inner, events))
            # A block's own end lies past the comments that follow it.
            span.end = inner.end_mark.index if event.flow_style else span.parts[-1].end
        return span

    @property
    def start(self) -> int:
        return int(self.event.start_mark.index)

    def entries(self) -> dict[str, tuple["_Span", "_Span"]]:
        return {key.event.value: (key, value) for key, value in zip(self.parts[::2], self.parts[1::2], strict=True)}


def _spliced(text: str, keys: Sequence[str], value: Any, line_end: str, *, append: bool) -> str:
    def with_part(collection: _Span, flow: str, lines: Sequence[str]) -> str:
        if collection.event.flow_style:
            at = collection.parts[-1].end if collection.parts else collection.end - 1
            return f"{text[:at]}{', ' * bool(collection.parts)}{flow}{text[at:]}"
        line = text[text.rfind("\n", 0, collection.parts[0].start) + 1 :]
        indent = " " * (len(line) - len(line.lstrip(" ")))
        at = text.find("\n", collection.end - 1) + 1 or len(text)
        added = "".join(indent + line + line_end for line in lines)
        return text[:at] + line_end * (text[at - 1] != "\n") + added + text[at:]

    events = (event for event in yaml.parse(text, Loader=yaml.CSafeLoader) if not isinstance(event, _FRAMES))
    holder = _Span.read(next(events), events)
    for key in keys[:-1]:
        holder = holder.entries()[key][1]
    if value is REMOVED:
        return _without(text, holder, keys[-1])
    flow, lines = f"{as_yaml(keys[-1])}: {as_yaml(value)}", list(block_lines(Block({keys[-1]: value})))
    if keys[-1] not in holder.entries():
        if not isinstance(holder.event, yaml.MappingStartEvent):
            raise KeyError(keys[-1])
        return with_part(holder, flow, lines)
    name, old = holder.entries()[keys[-1]]
    if append and isinstance(old.event, yaml.SequenceStartEvent):
        return with_part(old, as_yaml(value[-1]), _item_lines(value[-1]))
    written = flow if holder.event.flow_style else (line_end + " " * name.event.start_mark.column).join(lines)
    return text[: name.start] + written + line_end * (text[old.end - 1] == "\n") + text[old.end :]


def _without(text: str, mapping: _Span, key: str) -> str:
    """The comments on its own lines go with it."""
    name, value = mapping.entries()[key]
    at, parts = list(mapping.entries()).index(key) * 2, mapping.parts
    if len(parts) == 2:
        return text[: mapping.start] + "{}" + "\n" * (text[mapping.end - 1] == "\n") + text[mapping.end :]
    if mapping.event.flow_style:
        start, end = (parts[at - 1].end, value.end) if at else (name.start, parts[2].start)
    else:
        start, end = text.rfind("\n", 0, name.start) + 1, text.find("\n", value.end - 1) + 1 or len(text)
    return text[:start] + text[end:]
