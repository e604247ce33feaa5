"""Strict, compact JSON text."""

from __future__ import annotations

import json
import math
from typing import Any


def dump_json(value: Any) -> str:
    return _ENCODER.encode(value)


def load_json(text: str | bytes) -> Any:
    """Read strict JSON: no NaN, no infinity."""
    text = text if isinstance(text, str) else text.decode()
    # What we wrote ourselves has no space around it, and looking for some doubles the cost of a small value.
    if text[:1] in ("{", "[", '"'):
        value, end = _DECODER.raw_decode(text)
        if end == len(text):
            return value
    return _DECODER.decode(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":"))
_DECODER = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)
