"""The word lists in `words/`: one file a language, with each list as text that commas separate."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

# Scripts that put no space after a word, or none before its particles: Thai to Tibetan, Burmese, Khmer and CJK.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"


@cache
def _files() -> dict[str, dict[str, dict[str, str]]]:
    paths = sorted(Path(__file__).with_name("words").glob("*.toml"))
    return {path.stem: tomllib.loads(path.read_text(encoding="utf-8")) for path in paths}


def by_language(table: str, name: str) -> dict[str, list[str]]:
    return {code: _split(file[table][name]) for code, file in _files().items() if name in file.get(table, {})}


def listed(table: str, name: str) -> list[str]:
    """One list, of all languages."""
    return [entry for entries in by_language(table, name).values() for entry in entries]


def entries(table: str) -> list[tuple[str, str]]:
    """Each entry of a table in all languages, with the name of its list."""
    lists = [item for file in _files().values() for item in file.get(table, {}).items()]
    return [(entry, name) for name, text in lists for entry in _split(text)]


def any_of(texts: Iterable[str]) -> str:
    """A regular expression that prefers the longest."""
    return f"(?:{'|'.join(map(re.escape, sorted(set(texts), key=lambda text: (-len(text), text))))})"


def _split(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",") if entry.strip()]
