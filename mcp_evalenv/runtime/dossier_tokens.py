"""Keeps a token that an agent repeated away from the judge.

The store forgets a finished attempt's token, so one is known by its form, and by the agent having it first.
"""

import re
from collections.abc import Collection
from typing import Any

from evalenv_common.json import dump_json, load_json

_TOKEN = re.compile(r"evt_[A-Za-z0-9_-]{32}(?![A-Za-z0-9])")
_MASK = "[token]"


def repeated_tokens(document: dict[str, Any]) -> frozenset[str]:
    """A business's own id of that form reached the agent in the task or in a result, and is none."""
    given = _candidates([document["task"], document["policy"], document["tools"]])
    given |= _candidates([message for message in document["messages"] if message["role"] == "user"])
    tokens: set[str] = set()
    for call in document["calls"]:
        given |= _candidates([change["before"] for change in call["changes"]]) - tokens
        tokens |= _candidates([call["tool"], call["args"]]) - given
        given |= _candidates(call) - tokens
    return frozenset(tokens | (_candidates([document["messages"], document["outputs"]]) - given))


def masked(data: dict[str, Any], tokens: Collection[str]) -> dict[str, Any]:
    if not tokens:
        return data
    clean: dict[str, Any] = load_json(_TOKEN.sub(lambda m: _MASK if m[0] in tokens else m[0], dump_json(data)))
    return clean


def _candidates(value: Any) -> set[str]:
    # Ids in hexadecimal are common, and a token all in one case is not.
    return {found for found in _TOKEN.findall(dump_json(value)) if found != found.lower()}
