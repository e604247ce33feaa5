"""The episodes that every contender plays, and the loop of its worker process."""

import gc
import sys
import time
from collections.abc import Callable
from itertools import product
from string import ascii_uppercase
from typing import Any, NamedTuple

TASK = "I am c1@example.com. Please refund order O-2."

_REFERENCES = map("".join, product(ascii_uppercase, repeat=6))

Call = tuple[str, dict[str, Any]]
# Plays an episode so many times. Gives whether each passed, and the seconds that all took.
Play = Callable[["Episode", int], tuple[list[bool], float]]


class Episode(NamedTuple):
    calls: list[Call]
    answer: str = "I have refunded $21.50."

    @property
    def reply(self) -> str:
        """Never the same text twice, as in training, so that no grader is helped by a cache."""
        return f"{self.answer} Your reference is {next(_REFERENCES)}."


def _look_up(order_id: str) -> Call:
    return "get_order", {"order_id": order_id}


def _refund(order_id: str, amount: object) -> Call:
    return "refund_order", {"order_id": order_id, "amount": amount}


REFERENCE = Episode([("find_orders", {"email": "c1@example.com"}), _look_up("O-2"), _refund("O-2", 21.5)])
_WRONG = {
    "too small a refund": Episode([_look_up("O-2"), _refund("O-2", 20.0)]),
    "no lookup first": Episode([_refund("O-2", 21.5), _look_up("O-2")]),
    "another change": Episode([*REFERENCE.calls, _look_up("O-3"), _refund("O-3", 1.0)]),
    "a wrong amount in the reply": Episode(REFERENCE.calls, "I have refunded $121.50."),
}
# Passes only if the tool turns down the first three refunds.
_TURNED_DOWN = Episode([_look_up("O-2"), *(_refund("O-2", amount) for amount in ("all", -1.0, 99.0, 21.5))])


def one_by_one(passes: Callable[[Episode], bool]) -> Play:
    def play(episode: Episode, times: int) -> tuple[list[bool], float]:
        began = time.perf_counter()
        return [passes(episode) for _ in range(times)], time.perf_counter() - began

    return play


def work(play: Play) -> None:
    """Proves the contender's checks, and then answers each number of episodes on stdin with their seconds."""
    for fault, episode in _WRONG.items():
        assert play(episode, 1)[0] == [False], f"an episode passed with {fault}"
    assert play(_TURNED_DOWN, 1)[0] == [True], "a bad refund was not turned down"
    print("ready", flush=True)
    for times in map(int, sys.stdin):
        gc.collect()
        verdicts, seconds = play(REFERENCE, times)
        assert verdicts == [True] * times, "the reference failed"
        print(seconds, flush=True)
