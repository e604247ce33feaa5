"""Rows from a JSON file: a list of objects."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from evalenv_audit.model import Written
from evalenv_audit.schema import Entity
from mcp_evalenv.errors import Problem, SpecError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.spec.sites import Place, Site
from mcp_evalenv.spec.text_files import read_text

_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(parse_float=Written, parse_constant=str)


def json_rows(path: Path, site: Site, entity: Entity) -> Iterator[Site]:
    text = read_text(path, 1024 * MEGABYTE)
    position, line, counted, index = _skip(text, 0), 1, 0, 0
    try:
        if not text.startswith("[", position):
            raise json.JSONDecodeError("expected a list of objects", text, position)
        position = _skip(text, position + 1)
        while not text.startswith("]", position):
            line, counted = line + text.count("\n", counted, position), position
            row, position = _DECODER.raw_decode(text, position)
            yield Site(row, Place(str(path), line), f"[{index}]", site.problems)
            index, position = index + 1, _skip(text, position)
            if text.startswith(",", position):
                position = _skip(text, position + 1)
            elif not text.startswith("]", position):
                raise json.JSONDecodeError("expected , or ]", text, position)
        if (end := _skip(text, position + 1)) < len(text):
            raise json.JSONDecodeError("text after the end of the list", text, end)
    except json.JSONDecodeError as error:
        raise SpecError([Problem(str(path), error.lineno, "", f"not valid JSON: {error.msg}")]) from None
    except (RecursionError, ValueError):
        raise SpecError([Problem(str(path), line, "", "a value is too large or too deeply nested")]) from None


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position
