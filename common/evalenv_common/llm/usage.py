"""Tokens used, and what they cost."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

import pydantic

from evalenv_common.model import Model

_MILLION = 1_000_000
_BELOW_EVERY_TIER = 1000


class Usage(pydantic.BaseModel):
    """The tokens that requests to a model used.

    `input_tokens` leaves out those read from a cache or written to one.
    """

    model_config = pydantic.ConfigDict(defer_build=True)

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    # Some prices rise with the size of a request, which a sum no longer tells.
    _requests: tuple[dict[str, int], ...] = ()

    @classmethod
    def of_request(cls, **tokens: int) -> "Usage":
        """For counts that are known to be one request's."""
        usage = cls.model_validate(tokens)
        usage._requests = (dict(usage),)
        return usage

    def __add__(self, other: "Usage") -> "Usage":
        total = Usage(**{name: count + getattr(other, name) for name, count in self})
        total._requests = self._requests + other._requests
        return total

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and dict(self) == dict(other)


class Price(Model):
    """A model's prices, in USD for a million tokens. Cached tokens without a price cost as much as other input."""

    input: float = pydantic.Field(ge=0)
    output: float = pydantic.Field(ge=0)
    cache_read: float | None = pydantic.Field(default=None, ge=0)
    cache_write: float | None = pydantic.Field(default=None, ge=0)


def estimate_cost(model: str, usage: Usage, prices: Mapping[str, Price]) -> float | None:
    """For `PROVIDER:NAME`: by the longest of the patterns such as `provider/*` that fits, else by the list price."""
    provider, _, name = model.partition(":")
    vendor = "openai" if provider.startswith("openai-") else provider
    spellings = (f"{provider}/{name}", model, f"{vendor}/{name}", f"{vendor}:{name}", name)
    fitting = [pattern for pattern in prices if any(fnmatchcase(spelling, pattern) for spelling in spellings)]
    if not fitting:
        return _list_price(vendor, name, usage)
    price = prices[max(fitting, key=len)]
    return (
        usage.input_tokens * price.input
        + usage.output_tokens * price.output
        + usage.cache_read_tokens * (price.input if price.cache_read is None else price.cache_read)
        + usage.cache_write_tokens * (price.input if price.cache_write is None else price.cache_write)
    ) / _MILLION


def _list_price(provider: str, name: str, usage: Usage) -> float | None:
    """Each known request is priced at its own tier, and the rest at the lowest."""
    import genai_prices

    def price(tokens: dict[str, int]) -> float:
        read = sum(count for kind, count in tokens.items() if kind != "output_tokens")
        counts = genai_prices.Usage(**tokens | {"input_tokens": read})
        return float(genai_prices.calc_price(counts, name, provider_id=provider).total_price)

    rest = {kind: count - sum(request[kind] for request in usage._requests) for kind, count in usage}
    try:
        lowest = sum(count * price({kind: _BELOW_EVERY_TIER}) / _BELOW_EVERY_TIER for kind, count in rest.items())
        return lowest + sum(map(price, usage._requests))
    except (LookupError, ValueError):
        return None
