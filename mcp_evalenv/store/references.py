"""Ids, and finding a row by one: whole, by a unique prefix, or as `latest`."""

import secrets
from typing import Any

from evalenv_common.text import listing, show
from mcp_evalenv.errors import NotFound
from mcp_evalenv.store.connection import Store

# No letter that reads as a digit, and so no `l`: no id starts with "latest".
_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"
_LETTER_FOR_BYTE = _ALPHABET.encode() * (256 // len(_ALPHABET))
_ID_LENGTH = 12


def new_id() -> str:
    return secrets.token_bytes(_ID_LENGTH).translate(_LETTER_FOR_BYTE).decode()


def find_by_reference(store: Store, select: str, noun: str, reference: str, mend: str) -> Any:
    """`select` reads a table that has `number` and `id`, and gives them as its first two columns."""
    found = []
    if reference == "latest":
        found = store.existing_rows(f"{select} order by number desc limit 1")
    elif reference.isalnum():
        found = store.existing_rows(f"{select} where id >= ?1 and id < ?1 || '~' order by id limit 6", [reference])
    if len(found) > 1:
        ids = listing([row[1] for row in found[:5]]) + (", …" if len(found) > 5 else "")
        raise NotFound(f"{reference} is the start of several {noun}s: {ids}\n  Give more of the id.")
    if not found:
        which = "" if reference == "latest" else f" {show(reference)}"
        raise NotFound(f"there is no {noun}{which} in {store.path.parent}\n  {mend}")
    return found[0]
