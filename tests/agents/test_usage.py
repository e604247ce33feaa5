import genai_prices
import pytest

from evalenv_common.llm.usage import Price, Usage, estimate_cost

TIERED = ["anthropic:claude-sonnet-4-5", "openai:gpt-5.4"]


def listed(model, **tokens):
    provider, _, name = model.partition(":")
    return float(genai_prices.calc_price(genai_prices.Usage(**tokens), name, provider_id=provider).total_price)


@pytest.mark.parametrize("make", [Usage, Usage.of_request])
@pytest.mark.parametrize("model", [*TIERED, "openai:gpt-4o"])
def test_cached_tokens_are_charged_once_at_their_own_price(model, make):
    cached = {"cache_read_tokens": 7000, "cache_write_tokens": 2000, "output_tokens": 500}
    cost = estimate_cost(model, make(input_tokens=1000, **cached), {})
    assert cost == pytest.approx(listed(model, input_tokens=10_000, **cached))


@pytest.mark.parametrize("model", TIERED)
def test_each_request_is_priced_at_its_own_tier(model):
    short, long = ({"input_tokens": size, "output_tokens": 100} for size in (50_000, 500_000))
    assert listed(model, **long) > 15 * listed(model, **short)
    usage = sum([Usage.of_request(**short)] * 10, Usage.of_request(**long))
    assert estimate_cost(model, usage, {}) == pytest.approx(10 * listed(model, **short) + listed(model, **long))


@pytest.mark.parametrize("model", TIERED)
def test_a_total_of_unknown_requests_is_priced_at_the_lowest_tier(model):
    total = Usage(input_tokens=500_000, output_tokens=1000)
    assert estimate_cost(model, total, {}) == pytest.approx(10 * listed(model, input_tokens=50_000, output_tokens=100))


@pytest.mark.parametrize("model", ["openai:no-such-model", "acme:gpt-4o", "openai:", "gpt-4o"])
def test_an_unlisted_model_has_no_price(model):
    assert estimate_cost(model, Usage(input_tokens=5), {}) is None


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "openai-responses"])
def test_the_longest_fitting_pattern_wins_whichever_api_is_spoken(provider):
    prices = {"openai/*": Price(input=1, output=1), "openai/org/big:*": Price(input=2, output=8, cache_read=0.5)}
    usage = Usage(**dict.fromkeys(Usage.model_fields, 1_000_000))
    assert estimate_cost(f"{provider}:org/big:free", usage, prices) == 12.5
    assert estimate_cost(f"{provider}:gpt-4o", usage, prices) == 4


def test_usage_is_stored_and_compared_by_its_counts_alone():
    usage = Usage.of_request(input_tokens=3) + Usage.of_request(output_tokens=4)
    assert Usage.model_validate_json(usage.model_dump_json()) == usage != Usage(input_tokens=3)
