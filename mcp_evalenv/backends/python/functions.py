"""An author's functions as tools: their schemas from signatures and docstrings, and their arguments as typed there."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from mcp_evalenv.errors import Refusal

_GOOGLE_SECTION = re.compile(r"^(?:Args|Arguments|Parameters):\n((?:[ \t]+.*\n|\n)+)", re.MULTILINE)
_GOOGLE_ENTRY = re.compile(r"^( +)(\w+)(?: *\(.*?\))?:(.*\n(?:\1 +.*\n)*)", re.MULTILINE)
_NUMPY_SECTION = re.compile(r"^Parameters\n-{3,}\n((?:(?!.+\n-{3,}\n).*\n)+)", re.MULTILINE)
_NUMPY_ENTRY = re.compile(r"^()(\w+)(?: *:.*)?\n((?: +.*\n)+)", re.MULTILINE)
_SPHINX_ENTRY = re.compile(r"^():param (?:[^:\n]* )?(\w+):(.*\n(?: +.*\n)*)", re.MULTILINE)


@dataclass(frozen=True)
class Tool:
    """A function of a Python backend, with what its signature and docstring would otherwise say.

    With an `input_schema`, the function gets its arguments as the JSON data that was sent.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    read_only: bool = False


class FunctionTool:
    """A `Tool` made ready to describe and to call."""

    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        # A partial has neither the docstring nor the annotations of its function.
        self._inner = getattr(tool.function, "func", tool.function)

    def definition(self) -> dict[str, Any]:
        tool = self._tool
        text, documented = _split_docstring(inspect.getdoc(self._inner) or "")
        schema = self._schema(documented) if tool.input_schema is None else tool.input_schema
        description = text if tool.description is None else tool.description
        return {"description": description, "input_schema": schema, "read_only": tool.read_only}

    def bound(self, sent: dict[str, Any]) -> Callable[[], Any]:
        """Raises `Refusal` for arguments that their annotations do not take."""
        args = dict(sent)
        if self._tool.input_schema is None and any(kind is not Any for kind in self._types.values()):
            from pydantic import ValidationError

            try:
                typed = self._model.model_validate(sent)
            except ValidationError as error:
                causes = (f"{'.'.join(map(str, found['loc']))}: {found['msg']}" for found in error.errors())
                raise Refusal("invalid_arguments", "; ".join(causes)) from None
            for index, (name, parameter) in enumerate(self._parameters.items()):
                # `Field(...)` as a default stands for another default, which only pydantic can tell.
                if name in sent or type(parameter.default).__name__ == "FieldInfo":
                    args[name] = getattr(typed, f"p{index}")
        listed = () if self._tool.input_schema is not None else self._parameters.values()
        leading = [args.pop(p.name, p.default) for p in listed if p.kind is p.POSITIONAL_ONLY]
        return lambda: self._tool.function(*leading, **args)

    @cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        fixed = getattr(self._tool.function, "keywords", {})
        parameters = inspect.signature(self._tool.function).parameters.values()
        return {
            p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in fixed
        }

    @cached_property
    def _types(self) -> dict[str, Any]:
        names = getattr(inspect.unwrap(self._inner), "__globals__", {})
        types: dict[str, Any] = dict.fromkeys(self._parameters, Any)
        for name, parameter in self._parameters.items():
            # One by one, as a name that is imported only for type checkers must not cost the others their types.
            with suppress(NameError):
                if parameter.annotation is not parameter.empty:
                    holder = type("Holder", (), {"__annotations__": {name: parameter.annotation}})
                    kind = typing.get_type_hints(holder, names, include_extras=True)[name]
                    types[name] = typing.Optional[kind] if parameter.default is None else kind  # noqa: UP045
        return types

    @cached_property
    def _model(self) -> Any:
        from pydantic import Field, create_model

        # Under other names, as a parameter may be called `schema`, `model_id` or `_from`.
        fields: dict[str, Any] = {}
        for index, (name, parameter) in enumerate(self._parameters.items()):
            kind = typing.Annotated[self._types[name], Field(alias=name)]  # type: ignore[name-defined]
            fields[f"p{index}"] = kind, ... if parameter.default is parameter.empty else parameter.default
        return create_model("Arguments", **fields)

    def _schema(self, documented: Mapping[str, str]) -> dict[str, Any]:
        from pydantic.json_schema import GenerateJsonSchema

        class Untitled(GenerateJsonSchema):
            def field_title_should_be_set(self, schema: Any) -> bool:
                return False

        schema: dict[str, Any] = self._model.model_json_schema(schema_generator=Untitled)
        del schema["title"]
        for name in documented.keys() & schema["properties"].keys():
            schema["properties"][name].setdefault("description", documented[name])
        parameters = inspect.signature(self._tool.function).parameters.values()
        return schema | {"additionalProperties": any(p.kind is p.VAR_KEYWORD for p in parameters)}


def tools_by_name(given: Any) -> dict[str, FunctionTool]:
    """From what a backend's `tools()` gave."""
    if not isinstance(given, Mapping | list | tuple):
        raise TypeError(f"tools() must give a list or a mapping of functions, and gave a {type(given).__name__}")
    tools = {}
    for key, item in given.items() if isinstance(given, Mapping) else ((None, item) for item in given):
        tool = item if isinstance(item, Tool) else Tool(item)
        if not callable(tool.function):
            raise TypeError(f"tools() gave a {type(tool.function).__name__}, which cannot be called")
        if not isinstance(name := key or tool.name or getattr(tool.function, "__name__", None), str):
            raise TypeError(f"tools() gave {tool.function!r}, which has no name; give it one with Tool(name=...)")
        if name in tools:
            raise TypeError(f"tools() gave two tools named {name}")
        tools[name] = FunctionTool(tool)
    return tools


def _split_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The text without its list of parameters, and what that says of each. In the style of Google, NumPy or Sphinx."""
    text += "\n"
    entries = _SPHINX_ENTRY.findall(text)
    for section, entry in ((_GOOGLE_SECTION, _GOOGLE_ENTRY), (_NUMPY_SECTION, _NUMPY_ENTRY)):
        if (found := section.search(text)) and (listed := entry.findall(found[1])):
            entries, text = entries + listed, text.replace(found[0], "")
    return _SPHINX_ENTRY.sub("", text).strip(), {name: " ".join(words.split()) for _, name, words in entries}
