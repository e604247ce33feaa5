"""One page of a long list."""

from collections.abc import Sequence
from math import ceil
from typing import TypeVar

from mcp_evalenv.viewer.views import Visit

T = TypeVar("T")


def paged(visit: Visit, entries: Sequence[T], size: int) -> tuple[list[T], dict[str, int]]:
    """The page that the query asks for, or the last, and its `page` and `pages`."""
    pages = max(1, ceil(len(entries) / size))
    page = min(visit.number("page", 1, least=1), pages)
    return list(entries[(page - 1) * size : page * size]), {"page": page, "pages": pages}
