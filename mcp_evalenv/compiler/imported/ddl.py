"""Edits the statements of a schema word by word, and leaves all else as its author wrote it."""

import re
from collections.abc import Iterator, Mapping, Sequence

import apsw

from evalenv_common.fields import Field
from mcp_evalenv.compiler.template import column_list, sql_type
from mcp_evalenv.engine.conformance import MENDING_FUNCTION, RESPELLED_FUNCTION
from mcp_evalenv.engine.sql_text import tokens

_AFTER_TYPE = re.compile("constraint|primary|not|null|unique|check|default|collate|references|generated|as|deferrable")
_STATEMENT_WORDS = ("select", "insert", "update", "delete", "replace", "with", "values")
_TIME_FUNCTIONS = ("date", "time", "datetime", "julianday", "unixepoch", "strftime")
_HOST_ZONE = re.compile("'(localtime|utc)'", re.IGNORECASE)


def folded(name: str) -> str:
    """As SQLite compares names: only ASCII has letter case."""
    return name.encode().lower().decode()


class Words:
    """A statement whose words can be replaced in `text`. Positions, and `plain`, stay those of the original."""

    def __init__(self, sql: str) -> None:
        found = list(tokens(sql))
        self.text = [word[0] for word in found]
        self.plain = [*map(folded, self.text), "", ""]
        ends = [0, *(word.end() for word in found)]
        self._gaps = [sql[end : word.start()] for end, word in zip(ends, found, strict=False)]

    def __str__(self) -> str:
        return "".join(gap + word for gap, word in zip(self._gaps, self.text, strict=True))

    def find(self, word: str) -> list[int]:
        return [at for at, plain in enumerate(self.plain) if plain == word]

    def name(self, at: int) -> str:
        word = self.plain[at]
        if word.startswith(tuple("\"'`")):
            return word[1:-1].replace(word[0] * 2, word[0])
        return word[1:-1] if word.startswith("[") else word

    def closing(self, opening: int) -> int:
        depth = 0
        for at in range(opening, len(self.text)):
            if not (depth := depth + (self.plain[at] == "(") - (self.plain[at] == ")")):
                return at
        return len(self.text) - 1

    def commas(self, opening: int) -> Iterator[int]:
        """Those directly inside a parenthesis, and then its end."""
        at, end = opening + 1, self.closing(opening)
        while at < end:
            if self.plain[at] == ",":
                yield at
            at = self.closing(at) + 1 if self.plain[at] == "(" else at + 1
        yield end

    def replace(self, start: int, end: int, text: str = "") -> None:
        self.text[start:end] = [text, *[""] * (end - start - 1)]


class TableText(Words):
    """A `create table`. Columns go by their position."""

    def __init__(self, sql: str) -> None:
        super().__init__(sql)
        opening = self.plain.index("(")
        self._bounds = [opening, *self.commas(opening)]

    def set_type(self, column: int, name: str) -> None:
        start = end = self._bounds[column] + 2
        while end < self._bounds[column + 1] and not _AFTER_TYPE.fullmatch(self.plain[end]):
            end += 1
        self.replace(start - 1, end, f"{self.text[start - 1]} {name} ")

    def add_to_column(self, column: int, constraint: str) -> None:
        self.text[self._bounds[column + 1] - 1] += f" {constraint}"

    def add(self, constraint: str) -> None:
        self.text[self._bounds[-1]] = f", {constraint}{self.text[self._bounds[-1]]}"

    def take_primary_key(self) -> tuple[str, str]:
        """Remove it, and give its columns as written and its conflict clause. The table then has a rowid."""
        start = self.plain.index("primary")
        if self.plain[end := start + 2] == "(":
            listed = range(end + 1, self.closing(end))
            columns = " ".join(self.text[at] for at in listed if self.plain[at] != "autoincrement")
            end, stand_in = listed.stop + 1, "check (1)"
        else:
            columns = self.text[max(bound for bound in self._bounds if bound < start) + 1]
            end, stand_in = end + (self.plain[end] in ("asc", "desc")), ""
        conflict = f" on conflict {self.plain[end + 2]}" if self.plain[end] == "on" else ""
        end += 3 * bool(conflict)
        self.replace(start, end + (self.plain[end] == "autoincrement"), stand_in)
        if (options := self._bounds[-1] + 1) < len(self.text):
            self.replace(options, len(self.text), " strict" * ("strict" in self.plain[options:]))
        return columns, conflict

    def name_referenced_columns(self, primary_keys: Mapping[str, Sequence[str]]) -> None:
        """A bare `references t` means t's primary key, which t may no longer have."""
        for at in self.find("references"):
            if self.plain[at + 2] != "(" and (key := primary_keys.get(self.name(at + 1))):
                self.text[at + 1] += f" ({column_list(key)})"

    def respell_in_checks(self, fields: Mapping[str, Field]) -> None:
        """Have each CHECK see these columns as they will be stored. The cast keeps the column's affinity."""
        for check in self.find("check"):
            for at in range(check + 2, self.closing(check + 1)):
                word, before, after = self.plain[at], self.plain[at - 1], self.plain[at + 1]
                is_name = word[0] != "'" and word.upper() not in apsw.keywords and before not in ("as", "collate")
                if is_name and after[0] not in "(.'" and (field := fields.get(self.name(at))):
                    value = f" cast({_respelled(field, self.text[at])} as {sql_type(field)})"
                    self.replace(at - 2 * (before == "."), at + 1, value)


def trigger_on_stored_values(sql: str, fields: Mapping[str, Field]) -> str:
    """The trigger fires as if these columns had been written in their stored form: once, and with that form."""
    words = Words(sql)
    for at in words.find("."):
        if words.name(at - 1) == "new" and (field := fields.get(words.name(at + 1))):
            words.replace(at - 1, at + 2, " " + _respelled(field, f"new.{words.text[at + 1]}"))
    on = words.find("on")[0]
    body = next(at for at in words.find("begin") if words.plain[at + 1] in _STATEMENT_WORDS and at > on)
    if "update" in words.plain[:body]:
        when = next((at for at in words.find("when") if at < body), None)
        if when is None:
            words.text[body] = f" when not {MENDING_FUNCTION}() begin"
        else:
            words.text[when], words.text[body] = f"when not {MENDING_FUNCTION}() and (", ") begin"
    return str(words)


def without_host_zone(sql: str) -> str:
    """Drops the modifiers of time functions that would follow the machine's time zone."""
    if not _HOST_ZONE.search(sql):
        return sql
    words, changed = Words(sql), False
    for opening in words.find("("):
        for comma in words.commas(opening) if words.plain[opening - 1] in _TIME_FUNCTIONS else ():
            is_modifier = words.plain[comma] == "," and _HOST_ZONE.fullmatch(words.plain[comma + 1])
            if is_modifier and words.plain[comma + 2] in (",", ")"):
                words.replace(comma, comma + 2)
                changed = True
    return str(words) if changed else sql


def _respelled(field: Field, value: str) -> str:
    return f"{RESPELLED_FUNCTION}('{field.type}', {field.scale}, {value})"
