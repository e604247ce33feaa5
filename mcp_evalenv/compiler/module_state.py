"""Tells whether a handler has changed its modules' variables, which makes the modules its attempt's own."""

import io
import pickle
from collections.abc import Iterable, Mapping
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any


def state_of(modules: Iterable[ModuleType], package: str) -> bytes | None:
    """Bytes that differ if any value differs that the modules can reach. None if one cannot be looked into."""
    file = io.BytesIO()
    try:
        _StatePickler(file, package).dump([_variables(vars(module)) for module in modules])
    except Exception:
        return None
    return file.getvalue()


def _variables(names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if not name.startswith(("__", "_abc_"))}


class _StatePickler(pickle.Pickler):
    """Writes functions and classes by what they hold, where pickle writes their names. Nothing reads it back."""

    def __init__(self, file: io.BytesIO, package: str) -> None:
        super().__init__(file)
        self._prefix = f"{package}."

    def reducer_override(self, value: Any) -> Any:
        held: Any = None
        if isinstance(value, FunctionType):
            if (value.__module__ or "").startswith(self._prefix):
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                held = value.__defaults__, value.__kwdefaults__, value.__dict__, cells
        elif isinstance(value, type):
            if value is int:
                return NotImplemented
            if value.__module__.startswith(self._prefix):
                held = _variables(vars(value)), value.__bases__
        elif isinstance(value, staticmethod | classmethod):
            held = value.__func__
        elif hasattr(type(value), "cache_info"):
            held = value.cache_info().currsize, value.__wrapped__
        elif not isinstance(value, ModuleType | property | MemberDescriptorType):
            return NotImplemented
        return int, (id(value),), held
