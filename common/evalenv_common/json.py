"""Strict, compact JSON text."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.json import decode


def dump_json(value: Any) -> str:
    return "".join(_ENCODE(value, 0))


def text_or_json(value: Any) -> str:
    """Text as it is, nothing for None, and any other value as JSON."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def load_json(text: str | bytes) -> Any:
    """Read strict JSON: no NaN, no infinity."""
    try:
        return decode(text)
    except ValueError:
        # The standard library is slower, but its errors have a line, and it keeps half of a surrogate pair.
        return _DECODER.decode(text if isinstance(text, str) else text.decode())


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


def _encoder() -> Callable[[Any, int], Iterable[str]]:
    """`JSONEncoder.encode` builds its C encoder anew each time, which is most of its cost on a small value."""
    plain = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    try:
        make = vars(json.encoder)["c_make_encoder"]
        encode: Callable[[Any, int], Iterable[str]] = make(
            None, plain.default, json.encoder.encode_basestring, None, ":", ",", False, False, False
        )
    except (KeyError, TypeError):
        return lambda value, _: plain.iterencode(value)
    return encode


_ENCODE = _encoder()
_DECODER = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)
