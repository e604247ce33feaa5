"""Tokens used, and what they cost."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

import pydantic

from evalenv_audit.model import Model

_MILLION = 1_000_000


class Usage(pydantic.BaseModel):
    """`input_tokens` leaves out those read from a cache or written to one."""

    model_config = pydantic.ConfigDict(defer_build=True)

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: count + getattr(other, name) for name, count in self})


class Price(Model):
    """USD for a million tokens. Cached tokens cost as much as other input, unless they have a price of their own."""

    input: float = pydantic.Field(ge=0)
    output: float = pydantic.Field(ge=0)
    cache_read: float | None = pydantic.Field(default=None, ge=0)
    cache_write: float | None = pydantic.Field(default=None, ge=0)


def estimate_cost(model: str, usage: Usage, prices: Mapping[str, Price]) -> float | None:
    """For `PROVIDER:NAME`: by the longest of the patterns such as `provider/*` that fits, else by the list price."""
    provider, _, name = model.partition(":")
    spellings = (f"{provider}/{name}", model, name)
    fitting = [pattern for pattern in prices if any(fnmatchcase(spelling, pattern) for spelling in spellings)]
    if not fitting:
        return _list_price(provider, name, usage)
    price = prices[max(fitting, key=len)]
    return (
        usage.input_tokens * price.input
        + usage.output_tokens * price.output
        + usage.cache_read_tokens * (price.input if price.cache_read is None else price.cache_read)
        + usage.cache_write_tokens * (price.input if price.cache_write is None else price.cache_write)
    ) / _MILLION


def _list_price(provider: str, name: str, usage: Usage) -> float | None:
    import genai_prices

    counts = usage.model_dump() | {
        "input_tokens": usage.input_tokens + usage.cache_read_tokens + usage.cache_write_tokens
    }
    try:
        return float(genai_prices.calc_price(genai_prices.Usage(**counts), name, provider_id=provider).total_price)
    except (LookupError, ValueError):
        return None
