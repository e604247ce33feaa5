"""Matches a file's headings, or its keys, to an entity's fields."""

import re
import unicodedata
from collections.abc import Collection, Mapping

_JOINERS = re.compile(r"[\s_.\-–\ufeff\u200b]+")


class Headings:
    """Finds the field that a heading or a key names."""

    def __init__(self, fields: Collection[str], columns: Mapping[str, str | None]) -> None:
        self._exact = {name: name for name in fields} | dict(columns)
        self._loose = _by_loose_name({name: name for name in fields}) | _by_loose_name(columns)

    def knows(self, heading: str) -> bool:
        return heading in self._exact or _loose(heading) in self._loose

    def field(self, heading: str) -> str | None:
        """None for a column that is skipped. An unknown heading stays as it is."""
        return self._exact[heading] if heading in self._exact else self._loose.get(_loose(heading), heading)


def _loose(name: str) -> str:
    return _JOINERS.sub("", unicodedata.normalize("NFKC", name).casefold())


def _by_loose_name(targets: Mapping[str, str | None]) -> dict[str, str | None]:
    """Without the names that only their exact spelling tells apart."""
    names = [_loose(name) for name in targets]
    return {name: target for name, target in zip(names, targets.values(), strict=True) if names.count(name) == 1}
