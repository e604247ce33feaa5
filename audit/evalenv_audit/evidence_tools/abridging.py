"""Makes JSON data fit a size. Each gap holds a marker with the jq path of what belongs there."""

from typing import Any

from evalenv_common.json import dump_json

GAP = "…"
# In less room than this, a part would be little but its marker.
_LEAST_USEFUL = 100


def size(value: Any) -> int:
    return len(dump_json(value))


def step(path: str, key: str | int) -> str:
    """The jq path of a part. The path of the whole is `.`."""
    if isinstance(key, str) and key.isascii() and key.isidentifier():
        return f"{path.removesuffix('.')}.{key}"
    return f"{path}[{dump_json(key)}]"


def abridge(value: Any, most: int, path: str) -> Any:
    """The value itself if its JSON has at most `most` characters, else as much as fits. `most` is at least 3."""
    if size(value) <= most:
        return value
    short: Any = None
    if isinstance(value, str):
        short = _text(value, most, path)
    elif isinstance(value, list):
        short = _list(value, most, path)
    elif isinstance(value, dict):
        short = _object(value, most, path)
    return next(form for form in (short, f"[{GAP} at {path}]", GAP) if form and (size(form) <= most or form == GAP))


def _marker(count: int, things: str, path: str) -> str:
    return f"[{GAP} {count} more {things} at {path}]"


def _text(text: str, most: int, path: str) -> str:
    def cut(kept: int) -> str:
        return text[:kept] + _marker(len(text) - kept, "characters", f"{path}[{kept}:]")

    # A search, as an escaped character takes up to six.
    low, high = 0, min(len(text), most)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if size(cut(middle)) <= most else (low, middle - 1)
    return cut(low)


def _list(items: list[Any], most: int, path: str) -> list[Any]:
    room = most - size([_marker(len(items), "items", f"{path}[{len(items)}:]")])
    kept: list[Any] = []
    for item in items:
        if (needed := size(item) + 1) > room:
            if room >= max(_LEAST_USEFUL, most // 2):
                kept.append(abridge(item, room - 1, step(path, len(kept))))
            break
        kept.append(item)
        room -= needed
    left = len(items) - len(kept)
    return [*kept, _marker(left, "items", f"{path}[{len(kept)}:]")] if left else kept


def _object(fields: dict[str, Any], most: int, path: str) -> dict[str, Any]:
    """Small fields stay whole, and the large ones share the rest."""
    room = most - size({GAP: _marker(len(fields), "fields", f"{path} | to_entries[{len(fields)}:]")})
    sizes: dict[str, int] = {}
    promised = 0
    for key, value in fields.items():
        label, whole = size(key) + 2, size(value)
        if promised + label + min(whole, _LEAST_USEFUL) > room:
            break
        sizes[key] = whole
        promised += min(whole, _LEAST_USEFUL)
        room -= label
    parts = {}
    for position, key in enumerate(sorted(sizes, key=sizes.__getitem__)):
        share = room // (len(sizes) - position)
        parts[key] = abridge(fields[key], share, step(path, key))
        room -= size(parts[key])
    kept = {key: parts[key] for key in sizes}
    if left := len(fields) - len(kept):
        kept[GAP] = _marker(left, "fields", f"{path} | to_entries[{len(kept)}:]")
    return kept
