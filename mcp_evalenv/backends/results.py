"""What a call gives and changes, as the JSON text that the log keeps. What could not be kept is a fault."""

import json
import traceback
from collections.abc import Callable, Sequence
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalenv_common.json import dump_json
from evalenv_common.values import shown_moment
from mcp_evalenv.engine.failures import Fault, TooLarge
from mcp_evalenv.limits import RESULT_DEPTH

if TYPE_CHECKING:
    from evalenv_audit.evidence import RowChange


def changes_json(changes: "Sequence[RowChange]") -> str:
    if not changes:
        return "[]"
    return checked_json([(change.entity, change.key, change.before, change.after) for change in changes], dump_json)


def reply_text(reply: dict[str, Any]) -> str:
    """The text of an MCP result. A block that has none, such as an image, leaves its type in brackets."""
    blocks = reply.get("content") or ()
    if not blocks and "structuredContent" in reply:
        return handler_json(reply["structuredContent"])
    return "\n".join(block.get("resource", block).get("text", f"[{block['type']}]") for block in blocks)


def cause_of(error: BaseException, sources: Path, words: str | None = None) -> str:
    """A fault's cause, after the last line of the author's `sources` that it passed through."""
    cause = words or (str(error) if isinstance(error, Fault) else f"{type(error).__name__}: {error}")
    places = [(Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [f"{path.relative_to(sources)}:{line}: " for path, line in places if path.is_relative_to(sources)]
    return "".join(own[-1:]) + cause.replace(f"{sources}/", "")


def handler_json(value: Any, encode: Callable[[Any], str] | None = None) -> str:
    """JSON text of data that may hold decimals, dates or itself. For other data, `dump_json` is faster."""
    try:
        return (encode or _ENCODER.encode)(value)
    except ValueError as error:
        if "float values" in str(error):
            raise TooLarge("a number is not finite, so it is not JSON data") from None
        raise


def json_scalar(value: Any) -> Any:
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, date):
        return shown_moment(value) if isinstance(value, datetime) else value.isoformat()
    raise TypeError(f"a {type(value).__name__} is not JSON data")


def checked_json(value: Any, encode: Callable[[Any], str] | None = None) -> str:
    """JSON text that the log and the audit can hold."""
    text = handler_json(value, encode)
    if len(text) > 2 * RESULT_DEPTH and text.count("[") + text.count("{") > RESULT_DEPTH and _too_deep(value):
        raise Fault(f"a result or a row is nested deeper than the limit of {RESULT_DEPTH} levels")
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise Fault("a result or a row has half of a surrogate pair, which is not valid Unicode") from None
    return text


def _too_deep(value: Any) -> bool:
    """Past the limit, the audit document could no longer be written."""
    level = [value]
    for _ in range(RESULT_DEPTH):
        parts = (part for item in level for part in (item.values() if isinstance(item, dict) else item))
        if not (level := [part for part in parts if isinstance(part, dict | list | tuple)]):
            return False
    return True


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=json_scalar)
